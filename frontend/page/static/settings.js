// A chat's system prompt and sampling settings, and the dialog in which they are edited.

import { $ } from "./dom.js";

// The API's own defaults sample from every token, on which small models ramble.
const FOR_CHATS = { temperature: 0.7, top_p: 0.9 };
const WHEN_UNSET = { top_k: "off", min_p: "off", max_tokens: "no limit", seed: "random" };

const fields = [...$("settings-form").elements].filter((field) => field.name);

/** Returns the fields of a request for these settings. A model's own defaults are left to it. */
export function samplingOf(settings, model) {
  const { system, ...chosen } = settings;
  const ours = Object.entries(FOR_CHATS).filter(([name]) => !(name in defaultsOf(model)));
  return { ...Object.fromEntries(ours), ...chosen };
}

function defaultsOf(model) {
  const { max_new_tokens, ...rest } = model?.sampling_defaults ?? {};
  return max_new_tokens ? { ...rest, max_tokens: max_new_tokens } : rest;
}

/** Opens the dialog, and calls `onSave` with the new settings unless it is cancelled. */
export function editSettings(settings, model, onSave) {
  const defaults = { ...WHEN_UNSET, ...FOR_CHATS, ...defaultsOf(model) };
  for (const field of fields) {
    field.value = settings[field.name] ?? "";
    field.placeholder = defaults[field.name] ?? "";
  }
  $("settings-form").onsubmit = (event) => {
    event.preventDefault();
    const given = fields.filter((field) => field.value.trim());
    const valueOf = (field) => (field.type === "number" ? field.valueAsNumber : field.value);
    onSave(Object.fromEntries(given.map((field) => [field.name, valueOf(field)])));
    $("settings").close();
  };
  $("settings").showModal();
}

$("clear-settings").onclick = () => $("settings-form").reset();
$("cancel-settings").onclick = () => $("settings").close();
