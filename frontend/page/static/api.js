// Requests to the server. Paths are relative, because the app may be mounted under a prefix.

import { perTab } from "./storage.js";

let key = perTab.read("key");

export const hasKey = () => Boolean(key);

export function setKey(value) {
  key = value;
  perTab.write("key", value);
}

/** A reply with an error's status. */
export class Refusal extends Error {
  constructor(response, body) {
    super(body?.error?.message ?? `the server answered with HTTP status ${response.status}`);
    this.status = response.status;
    this.requestId = response.headers.get("x-request-id");
    this.retryAfter = Number(response.headers.get("retry-after"));
  }
}

/** Gets a path, or posts a body to it. Throws a `Refusal`, or what `fetch` throws. */
export async function call(path, { body, signal }) {
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) },
    body: body && JSON.stringify(body),
    cache: "no-store",
    signal,
  });
  if (response.ok) return response;
  throw new Refusal(response, await response.json().catch(() => null));
}

/** Yields a stream's events, and calls `onHeard` for anything that arrives, keep-alives too. */
export async function* events(response, onHeard) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    onHeard();
    const blocks = (rest + read.value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks.filter((each) => each.startsWith("data: "))) {
      const data = block.slice("data: ".length);
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("the connection closed before the answer ended");
}
