// Requests to the server. Each failure becomes an Error whose message gives the cause.

export const SAMPLE = new URL("static/sample.jpg", location.href);
export const access = { key: "", needsKey: false, onRefusal() {} };

export class Unreachable extends Error {}
export class Refused extends Error {}

// A picture cannot go in a query, so background_image is left for the body.
export const urlOf = (route, { background_image, ...query }) => new URL(`${route}?${new URLSearchParams(query)}`, location.href);

// A header holds bytes, and the server compares them with its key's UTF-8.
const keyBytes = () => String.fromCharCode(...new TextEncoder().encode(access.key));

// The error for one of the server's problem objects.
export function errorOf({ status, detail }) {
  if (status !== 401) return new (status === 422 ? Refused : Error)(detail ?? `The server answered ${status}.`);
  access.needsKey = true;
  access.onRefusal();
  if (!access.key) return new Error("This server needs an API key.");
  const odd = access.key.match(/[^ -~]|^["']/u);
  return new Error(`That API key is wrong.${odd ? ` It holds ${odd[0]}, which may not be part of it.` : ""}`);
}

export async function call(url, init = {}) {
  const headers = { ...init.headers, ...(access.key && { "X-API-Key": keyBytes() }) };
  const reply = await fetch(url, { ...init, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Unreachable("The server cannot be reached.");
  });
  if (reply.ok) return reply;
  const problem = await reply.json().catch(() => ({}));
  init.signal?.throwIfAborted();
  throw errorOf({ ...problem, status: reply.status });
}

// A file that cannot be read would make fetch fail just as a dead server does.
async function checkReadable(file) {
  const reader = file.stream().getReader();
  await reader.read().catch(() => {
    throw new Error(`${file.name} cannot be read. It may have been moved or changed; choose it again.`);
  });
  reader.cancel().catch(() => {});
}

export async function post(file, query, signal) {
  const url = urlOf("segment", query), backdrop = query.background_image;
  await checkReadable(file);
  if (!backdrop) return call(url, { method: "POST", body: file, headers: { "Content-Type": "application/octet-stream" }, signal });
  await checkReadable(backdrop);
  const body = new FormData();
  body.append("image", file);
  body.append("background_image", backdrop);
  return call(url, { method: "POST", body, signal });
}

// A browser cannot set a WebSocket's headers, so the key goes as a subprotocol, in base64url.
export function openStream(query) {
  const key = btoa(keyBytes()).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
  const url = urlOf("stream", query).href.replace(/^http/, "ws");
  return new WebSocket(url, key ? ["segserve", `key.${key}`] : ["segserve"]);
}
