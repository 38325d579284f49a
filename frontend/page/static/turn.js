// Shows one turn of a chat: a message, its answer, and what can be done with them.

import { copyButton } from "./copy.js";
import { button, element, setText } from "./dom.js";
import { count, number } from "./format.js";
import { Markdown } from "./markdown.js";
import { findModel } from "./models.js";

const ENDINGS = {
  "": "This answer is unfinished. Its page was closed, or another tab is still writing it.",
  limit: "This answer was cut off at its limit of tokens, which Settings can raise.",
  context: "This answer was cut off because the model's context is full. Start a new chat.",
  stopped: "You stopped this answer.",
};

/** Says what is wrong with an answer that is not being written, or "" if it is whole. */
export function endingOf(answer) {
  if (answer.ending === "done") return answer.text.trim() ? "" : "The model gave an empty answer.";
  return answer.error ?? ENDINGS[answer.ending] ?? "";
}

/** Makes a turn's element, with a method `draw`. `actions` has retry, edit and showAnswer. */
export function turnView(first, actions) {
  let turn = first;
  let body = null;
  const answerOf = () => turn.answers[turn.shown];
  const slot = element("div");
  const progress = element("p", { className: "progress faint" });
  const ending = element("p", { className: "ending" });
  const details = element("small", { className: "faint" });
  const copy = copyButton("Copy answer", () => answerOf().text);
  const retry = button("Retry", actions.retry);
  const edit = button("Edit", actions.edit);
  const other = button("", () => actions.showAnswer((turn.shown + 1) % turn.answers.length));
  const foot = element("div", { className: "row actions" }, copy, retry, edit, other, details);
  const reply = element("div", { className: "assistant" }, slot, progress, ending, foot);
  const node = element("article", { className: "turn" }, question(turn), reply);

  node.draw = (latest, isLast, isRunning) => {
    turn = latest;
    const answer = answerOf();
    if (!body?.canShow(answer)) {
      body = answerBody();
      slot.replaceChildren(...body.nodes);
    }
    body.show(answer, isRunning);
    setText(progress, isRunning && !answer.text && !answer.reasoning ? waitingFor(answer) : "");
    setText(ending, isRunning ? "" : endingOf(answer));
    ending.className = `ending notice ${answer.ending === "failed" ? "bad" : "warn"}`;
    setText(details, detailsOf(answer));
    setText(other, `Answer ${turn.shown + 1} of ${turn.answers.length}`);
    copy.hidden = isRunning || !answer.text;
    retry.hidden = isRunning || !isLast;
    edit.hidden = retry.hidden || turn.answers.some((each) => each.text);
    other.hidden = retry.hidden || turn.answers.length < 2;
    reply.ariaBusy = String(isRunning);
  };
  return node;
}

function question({ text, images }) {
  const shown = images.map((src) =>
    src
      ? element("img", { src, alt: "Your image" })
      : element("p", { className: "faint" }, "An image was too large to keep, and is not sent."),
  );
  const speaker = element("h2", { className: "unseen" }, "You said");
  return element("div", { className: "user" }, speaker, ...shown, element("div", {}, text));
}

function answerBody() {
  let shown = { text: "", reasoning: "" };
  const [summary, thought, markdown] = [element("summary"), element("div"), new Markdown()];
  const reasoning = element("details", { className: "reasoning" }, summary, thought);
  return {
    nodes: [element("h2", { className: "unseen" }, "The model said"), reasoning, markdown.node],
    canShow: (answer) => answer.text.startsWith(shown.text),
    show(answer, isRunning) {
      shown = { ...answer };
      reasoning.hidden = !answer.reasoning?.trim();
      setText(summary, isRunning && !answer.text ? "Reasoning…" : "Reasoning");
      setText(thought, answer.reasoning?.trim() ?? "");
      markdown.show(answer.text);
    },
  };
}

function waitingFor({ model }) {
  const isLoading = ["cold", "loading"].includes(findModel(model)?.state);
  return isLoading ? `Waiting while ${model} loads…` : "Waiting for the first token…";
}

function detailsOf({ model, workers, tokens, speed, promptTokens, cachedTokens, requestId }) {
  const parts = [
    workers.length ? `${model} on ${workers.join(", then ")}` : model,
    tokens && count(tokens, "token"),
    tokens > 1 && speed && `${number(speed)} tokens/s`,
    promptTokens && `${number(cachedTokens)} of ${number(promptTokens)} prompt tokens cached`,
    requestId && `request\u00a0${requestId}`,
  ];
  return parts.filter(Boolean).join(" · ");
}
