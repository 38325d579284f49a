// Asks a model for one answer, and fills the answer in as it streams.

import { call, events, Refusal } from "./api.js";
import { count, sentence } from "./format.js";
import { findModel } from "./models.js";
import { samplingOf } from "./settings.js";
import { reconnect } from "./status.js";

const SILENCE_SECONDS = 60; // a server that is alive sends a keep-alive far more often
export const PAGE_CLOSED = "closed"; // as the reason for a stop, it leaves the answer unfinished

/** `ending` becomes done, limit, context, stopped or failed. It is empty until then. */
export function newAnswer(model) {
  return { model, text: "", reasoning: "", workers: [], ending: "" };
}

/** Streams the answer to a chat's last turn into `answer`. It never throws. */
export async function fillAnswer(chat, answer, stop, onChange) {
  const model = findModel(answer.model);
  const body = {
    ...samplingOf(chat.settings, model),
    model: answer.model,
    messages: messagesOf(chat),
    stream: true,
    stream_options: { include_usage: true },
  };
  const silence = new AbortController();
  let timer = null;
  const onHeard = () => {
    clearTimeout(timer);
    timer = setTimeout(() => silence.abort(), 1000 * SILENCE_SECONDS);
  };
  try {
    onHeard();
    const signal = AbortSignal.any([stop, silence.signal]);
    const response = await call("v1/chat/completions", { body, signal });
    answer.requestId = response.headers.get("x-request-id");
    let reason = null;
    for await (const event of events(response, onHeard)) {
      add(event, answer);
      reason = event.choices[0]?.finish_reason ?? reason;
      onChange();
    }
    answer.ending = reason === "length" ? whatCut(answer, body, model) : "done";
  } catch (error) {
    if (stop.reason === PAGE_CLOSED) return;
    answer.requestId ??= error.requestId;
    answer.ending = stop.aborted ? "stopped" : "failed";
    if (silence.signal.aborted) answer.error = `The server was silent for ${SILENCE_SECONDS} s.`;
    else if (!stop.aborted) answer.error = explain(error);
    if (error.status === 401) reconnect();
  } finally {
    clearTimeout(timer);
  }
}

/** Leaves out earlier turns that got no answer, as many templates need roles to alternate. */
function messagesOf({ settings, turns }) {
  const earlier = turns.slice(0, -1).flatMap((turn) => {
    const { text } = turn.answers[turn.shown];
    return text ? [questionOf(turn), { role: "assistant", content: text }] : [];
  });
  const system = settings.system ? [{ role: "system", content: settings.system }] : [];
  return [...system, ...earlier, questionOf(turns.at(-1))];
}

function questionOf({ text, images }) {
  const parts = images.filter(Boolean).map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
}

function add({ worker, choices, usage, timings }, answer) {
  if (worker) answer.workers.push(worker);
  answer.reasoning += choices[0]?.delta.reasoning_content ?? "";
  answer.text += choices[0]?.delta.content ?? "";
  if (timings) answer.speed = timings.predicted_per_second;
  if (usage) {
    answer.tokens = usage.completion_tokens;
    answer.promptTokens = usage.prompt_tokens;
    answer.cachedTokens = usage.prompt_tokens_details?.cached_tokens ?? 0;
  }
}

function whatCut(answer, body, model) {
  const limit = body.max_tokens ?? model?.sampling_defaults.max_new_tokens;
  return answer.tokens >= limit ? "limit" : "context";
}

function explain(error) {
  if (error instanceof TypeError) return "The connection to the server failed.";
  if (!(error instanceof Refusal)) return sentence(error.message);
  if (error.status === 401) return "The server refused the API key.";
  const isWaitUnsaid = error.retryAfter && !/retry in \d/.test(error.message);
  const wait = isWaitUnsaid ? ` You can retry after ${count(error.retryAfter, "second")}.` : "";
  return sentence(error.message) + wait;
}
