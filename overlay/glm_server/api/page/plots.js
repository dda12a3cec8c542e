// Four figures of the whole server, each with its last two minutes.
import { byId, count, fromTemplate } from "./dom.js";

const SECONDS = 120;
const percent = (share) => `${count(100 * share)}%`;
const grown = (now, before, name) => (now.totals[name] ?? 0) - (before.totals[name] ?? 0);
let samples = [];

const plots = [
  {
    title: "Tokens a second",
    value: (now, lately) => grown(now, lately, "generated_tokens") / (now.at - lately.at) || 0,
  },
  { title: "Requests waiting", value: (now) => now.waiting, more: (now) => `, ${now.running} running` },
  { title: "KV cache in use", value: (now) => now.cache_use, show: percent },
  {
    title: "Prefix cache hits",
    value: (now, _, first) => grown(now, first, "cached_tokens") / grown(now, first, "prompt_tokens"),
    show: percent,
  },
].map((plot) => ({ show: count, ...plot, figure: byId("plots").appendChild(fromTemplate("plot")) }));

export function plot(status) {
  const now = { ...status, at: performance.now() / 1000 };
  const hasRestarted = samples.length && grown(now, samples.at(-1), "generated_tokens") < 0;
  samples = hasRestarted ? [] : samples.filter((sample) => now.at - sample.at < SECONDS);
  now.values = plots.map(({ value }) => value(now, samples.at(-5) ?? samples[0] ?? now, samples[0] ?? now));
  samples.push(now);
  plots.forEach(({ title, more, show, figure }, index) => {
    const known = samples.filter((sample) => Number.isFinite(sample.values[index]));
    const top = Math.max(1, ...known.map((sample) => sample.values[index]));
    const points = known.map(({ at, values }) => `${SECONDS - now.at + at} ${40 - (40 * values[index]) / top}`);
    const value = now.values[index];
    figure.querySelector("figcaption").textContent = title + (more?.(now) ?? "");
    figure.querySelector("output").textContent = Number.isFinite(value) ? show(value) : "–";
    figure.querySelector("path").setAttribute("d", points.length ? `M${points.join("L")}` : "");
  });
}
