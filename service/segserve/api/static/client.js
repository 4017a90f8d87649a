// Requests to the server. Each failure becomes an Error whose message gives the cause.

export const SAMPLE = new URL("static/sample.jpg", location.href);
export const segmentUrl = (query) => new URL(`segment?${new URLSearchParams(query)}`, location.href);
export const access = { key: "", needsKey: false, onRefusal() {} };

export class Unreachable extends Error {}

export async function call(url, init = {}) {
  // A header holds bytes, and the server compares them with its key's UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(access.key));
  const headers = { ...init.headers, ...(key && { "X-API-Key": key }) };
  const reply = await fetch(url, { ...init, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Unreachable("The server cannot be reached.");
  });
  if (reply.ok) return reply;
  if (reply.status === 401) {
    access.needsKey = true;
    access.onRefusal();
    if (!key) throw new Error("This server needs an API key.");
    const odd = access.key.match(/[^ -~]|^["']/u);
    throw new Error(`That API key is wrong.${odd ? ` It holds ${odd[0]}, which may not be part of it.` : ""}`);
  }
  const problem = await reply.json().catch(() => ({}));
  throw new Error(problem.detail ?? `The server answered ${reply.status}.`);
}

export async function post(photo, query, signal) {
  // A file that cannot be read would make fetch fail just as a dead server does.
  const reader = photo.stream().getReader();
  await reader.read().catch(() => {
    throw new Error(`${photo.name} cannot be read. It may have been moved or changed; choose it again.`);
  });
  reader.cancel().catch(() => {});
  const headers = { "Content-Type": "application/octet-stream" };
  return call(segmentUrl(query), { method: "POST", body: photo, headers, signal });
}
