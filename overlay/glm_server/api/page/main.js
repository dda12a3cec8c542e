// Signs in, and asks the server for its figures once a second.
import { forgetChat } from "./chat.js";
import { byId, count, element, setText } from "./dom.js";
import { plot } from "./plots.js";
import { key, request } from "./server.js";

const COLUMNS = ["requests", "prompt_tokens", "cached_tokens", "generated_tokens"];
const address = new URL(".", location).href.replace(/\/$/, "");
let agents = null;
let isAsking = false;

function askForKey(error = "") {
  isAsking = true;
  key.set("");
  forgetChat();
  byId("usage").replaceChildren();
  byId("key-error").textContent = error;
  byId("model").textContent = "";
  byId("sign-in").hidden = false;
  document.querySelector("main").hidden = byId("change-key").hidden = true;
  byId("key").focus();
}

function describe({ model, file, context, tp, pp, cache_shards, mtp, expert_slots }) {
  const parts = [
    `${model} (${file})`,
    `${count(context)} tokens of context`,
    `TP ${tp}, PP ${pp}`,
    cache_shards > 1 && `${cache_shards} cache shards`,
    mtp && "MTP",
    expert_slots && `experts in RAM, ${expert_slots} slots`,
  ];
  return parts.filter(Boolean).join(" · ");
}

function showAgent() {
  const { advice, settings } = agents[byId("agent").value];
  const where = settings.includes("GLM_SERVER_API_KEY") ? " Keep your key in GLM_SERVER_API_KEY." : "";
  setText(byId("advice"), advice + where);
  setText(byId("settings"), settings);
}

function show(status) {
  document.querySelector("main").hidden = byId("change-key").hidden = false;
  setText(byId("model"), describe(status));
  setText(byId("change-key"), `${status.caller}: change key`);
  const rows = Object.entries(status.usage).map(([name, used]) => {
    const row = document.createElement("tr");
    row.append(...[name, ...COLUMNS.map((column) => count(used[column]))].map((it) => element("td", it)));
    return row;
  });
  byId("usage").replaceChildren(...rows);
  agents = status.agents;
  showAgent();
  plot(status);
}

async function refresh() {
  try {
    const sent = key.get();
    const path = `status?url=${encodeURIComponent(address)}`;
    const response = await request(path, { signal: AbortSignal.timeout(10_000) });
    const status = await response.json();
    byId("away").hidden = response.status < 500;
    if (isAsking || sent !== key.get()) return;
    if (response.ok) show(status);
    else if (response.status === 401) askForKey(sent && "The server does not know this key.");
    else if (response.status === 403) askForKey(status.error.message);
  } catch {
    byId("away").hidden = false;
  }
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const typed = byId("key").value.trim();
  byId("key").value = "";
  if (!/^[!-~]+$/.test(typed)) return askForKey("A key is one word of ASCII characters.");
  key.set(typed);
  byId("sign-in").hidden = true;
  isAsking = false;
  refresh();
});
byId("change-key").addEventListener("click", () => askForKey());
byId("agent").addEventListener("change", showAgent);
// The clipboard API is not offered over plain HTTP.
byId("copy").addEventListener("click", () => {
  getSelection().selectAllChildren(byId("settings"));
  document.execCommand("copy");
});

for (;;) {
  if (!isAsking) await refresh();
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
