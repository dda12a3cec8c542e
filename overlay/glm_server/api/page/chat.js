// A plain streaming chat. The conversation lives only in this tab.
import { byId, count, element, fromTemplate } from "./dom.js";
import { events, request } from "./server.js";

const turns = byId("turns");
let messages = [];
let running = null;

async function stream(view, reply, timing) {
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const body = JSON.stringify({ messages, stream: true, stream_options });
  const response = await request("v1/chat/completions", { method: "POST", body, signal: running.signal });
  if (!response.ok) throw new Error((await response.json()).error.message);
  let ending = null;
  for await (const { choices, usage, error } of events(response)) {
    if (error) throw new Error(error.message);
    const { content, reasoning_content } = choices[0]?.delta ?? {};
    const isAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
    if (content || reasoning_content) timing.first ??= performance.now();
    if (reasoning_content) {
      view.querySelector("details").hidden = false;
      view.querySelector("details p").append(reasoning_content);
      reply.reasoning_content += reasoning_content;
    }
    if (content) {
      view.querySelector(".answer").append(content);
      reply.content += content;
    }
    if (isAtEnd) turns.scrollTop = turns.scrollHeight;
    timing.tokens = usage?.completion_tokens ?? timing.tokens;
    ending = choices[0]?.finish_reason ?? ending;
  }
  if (!ending) throw new Error("The reply was cut off.");
  return ending === "length" ? "The context is full. " : "";
}

function speedOf({ start, first, tokens }) {
  if (!first) return "";
  const rate = (1000 * (tokens - 1)) / Math.max(performance.now() - first, 1);
  return `${count(tokens)} tokens, ${count(rate)} a second, the first after ${((first - start) / 1000).toFixed(1)} s`;
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

async function ask(question) {
  const [view, conversation] = [fromTemplate("reply"), messages];
  const note = view.querySelector(".note");
  const reply = { role: "assistant", content: "", reasoning_content: "" };
  const timing = { start: performance.now(), first: null, tokens: 0 };
  conversation.push({ role: "user", content: question });
  turns.append(element("p", question, "asked"), view);
  turns.scrollTop = turns.scrollHeight;
  setRunning(new AbortController());
  try {
    note.textContent = (await stream(view, reply, timing)) + speedOf(timing);
  } catch (error) {
    const isStopped = running.signal.aborted;
    const cause = error instanceof TypeError ? "The server is away." : error.message;
    note.textContent = isStopped ? `Stopped. ${speedOf(timing)}` : cause;
    note.classList.toggle("failed", !isStopped);
  }
  if (timing.first) {
    conversation.push(reply);
  } else if (conversation === messages) { // unanswered, so it can be sent again
    conversation.pop();
    byId("question").value ||= question;
  }
  setRunning(null);
}

function clear() {
  running?.abort();
  messages = [];
  turns.replaceChildren();
}

// The next person to sign in on this tab must find nothing.
export function forgetChat() {
  clear();
  byId("question").value = "";
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const question = byId("question").value;
  if (running || !question.trim()) return;
  byId("question").value = "";
  ask(question);
});
byId("question").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("ask").requestSubmit();
});
byId("stop").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", clear);
