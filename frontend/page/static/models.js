// The models that one can chat with, and the list from which one is picked.

import { $, setChildren, setText } from "./dom.js";
import { sentence } from "./format.js";
import { server } from "./status.js";

/** Returns the models that generate, and each of their adapters as a model of its own. */
function choices() {
  const models = (server.status?.models ?? []).filter((model) => model.task === "generate");
  return models.flatMap((model) => [
    model,
    ...model.adapters.map(({ name, workers }) => {
      const state = model.state === "ready" && !workers ? "down" : model.state;
      return { ...model, name, state };
    }),
  ]);
}

export const findModel = (name) => choices().find((model) => model.name === name);

/** Returns the name of the model for a new chat, or "" while there is none. */
export function firstModel(preferred) {
  const usable = ["ready", "loading", "cold"].flatMap((state) =>
    choices().filter((model) => model.state === state),
  );
  return (usable.find((model) => model.name === preferred) ?? usable[0])?.name ?? "";
}

/** Shows the list with `picked` selected, which stays so whatever becomes of that model. */
export function drawModels(picked) {
  const listed = findModel(picked) ? choices() : [{ name: picked, state: "gone" }, ...choices()];
  const label = ({ name, state }) => {
    if (!name) return "No model";
    return state === "ready" || server.link !== "live" ? name : `${name} (${state})`;
  };
  setChildren(
    $("model"),
    listed,
    (model) => model.name,
    (model) => new Option("", model.name),
    (option, model) => setText(option, label(model)),
  );
  if ($("model").value !== picked) $("model").value = picked;
  setText($("model-notice"), noticeFor(picked));
}

function noticeFor(name) {
  if (server.link !== "live") return server.problem && sentence(server.problem);
  if (!name) return "No model that can chat is running. The Cluster view shows what there is.";
  const model = findModel(name);
  const advice = "Wait for it, or pick another model.";
  switch (model?.state) {
    case undefined:
      return `${name} is no longer offered by this server. ${advice}`;
    case "cold":
      return `${name} is not loaded. Your first message will wait while it loads.`;
    case "loading":
      return `${name} is loading. A message will wait until it is ready.`;
    case "failed":
      return sentence(`The model ${name} failed to load${model.problem && `: ${model.problem}`}`);
    case "down":
      return `${name} has no worker that can answer. ${advice}`;
    default:
      return "";
  }
}
