// Requests to the server. The key lasts as long as the tab, and travels only in a header.
export const key = {
  get: () => sessionStorage.getItem("key") ?? "",
  set: (value) => sessionStorage.setItem("key", value),
};

export function request(path, options = {}) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${key.get()}` };
  return fetch(path, { ...options, headers });
}

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice(6)));
  }
}
