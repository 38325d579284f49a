// Polls the cluster's status, and knows whether the latest one is still current.

import { call, Refusal } from "./api.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 10_000; // long enough for a frontend to say that its router is absent
export const STALE_MS = 4000;

/** `link` is connecting, live, silent, unreachable or locked. Only when live is `status` true. */
export const server = { link: "connecting", status: null, heardAt: 0, problem: "" };

const listeners = [];
let polling = null;
let timer = null;
let waitingSince = 0;

/** Calls `listener` after each poll, and each second in any case. */
export function watchServer(listener) {
  listeners.push(listener);
}

/** Forgets what is known and asks again, as is needed with another key. */
export function reconnect() {
  Object.assign(server, { link: "connecting", status: null, problem: "" });
  waitingSince = Date.now();
  tell();
  poll();
}

export function startPolling() {
  setInterval(tell, POLL_MS);
  document.addEventListener("visibilitychange", () => {
    if (document.hidden) return;
    tell(); // a hidden tab's timers may have slept for minutes
    poll();
  });
  reconnect();
}

async function poll() {
  clearTimeout(timer);
  polling?.abort();
  const own = (polling = new AbortController());
  const deadline = setTimeout(() => own.abort(), TIMEOUT_MS);
  const news = await ask(own.signal);
  clearTimeout(deadline);
  if (polling !== own) return;
  if (news.link !== "locked") timer = setTimeout(poll, POLL_MS);
  if (news.link === "live") waitingSince = news.heardAt;
  Object.assign(server, news);
  tell();
}

async function ask(signal) {
  try {
    const status = await (await call("status", { signal })).json();
    return { link: "live", status: completed(status), heardAt: Date.now(), problem: "" };
  } catch (error) {
    if (signal.aborted) return { link: "silent", problem: "the server is not answering" };
    if (error.status === 401) return { link: "locked", status: null, problem: "" };
    const problem = error instanceof Refusal ? error.message : "the server cannot be reached";
    return { link: "unreachable", problem };
  }
}

/** Fills in what an older router leaves out. */
function completed(status) {
  const models = status.models.map((model) => ({
    ...{ task: "generate", adapters: [], aliases: [], sampling_defaults: {} },
    ...model,
    state: model.state || (model.ready ? "ready" : "down"),
    open_calls: model.state ? model.open_calls : null,
  }));
  return { tenants: [], is_operator: true, ...status, models };
}

function tell() {
  const isWaiting = server.link === "live" || server.link === "connecting";
  if (isWaiting && Math.abs(Date.now() - waitingSince) > STALE_MS) {
    Object.assign(server, { link: "silent", problem: "the server is not answering" });
  }
  for (const listener of listeners) listener();
}
