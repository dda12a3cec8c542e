// Text reaches the page only as textContent, so nothing that anyone wrote can become markup.
export const byId = (id) => document.getElementById(id);
export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);
export const count = (value) => Math.round(value ?? 0).toLocaleString("en-US");

export function element(tag, textContent, className = "") {
  return Object.assign(document.createElement(tag), { textContent, className });
}

// Rewriting equal text would drop the reader's selection.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}
