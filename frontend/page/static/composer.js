// The box in which a message is written, with its images and the buttons to send and stop.

import { $, button, element, setText } from "./dom.js";
import { perTab } from "./storage.js";

const MAX_IMAGE_MB = 20; // as the server has it

const box = $("prompt");
const onTouchScreen = matchMedia("(pointer: coarse)");
let draftName = null;
let state = { isRunning: false, takesImages: false };

const attached = () => [...$("attached").querySelectorAll("img")].map((image) => image.src);

export const complain = (text) => setText($("draft-notice"), text);

export function focusComposer() {
  if (!onTouchScreen.matches) box.focus(); // there it would bring up the keyboard
}

/** Sets the handlers. `onSend` gets the text and the images, and returns whether it took them. */
export function startComposer(onSend, onStop) {
  $("stop").onclick = (event) => {
    if (event.detail < 2) onStop(); // the second half of a double click on Send lands here
  };
  $("composer").onsubmit = (event) => {
    event.preventDefault();
    const [text, images] = [box.value.replace(/^\s*\n/, "").trimEnd(), attached()];
    if (!text && !images.length) return;
    if (state.isRunning) return complain("Wait for this answer to end, or stop it.");
    if (images.length && !state.takesImages) {
      return complain("This model takes no images. Remove them, or pick another model.");
    }
    const name = draftName;
    if (!onSend(text, images)) return;
    perTab.write(name, null);
    $("attached").replaceChildren();
    setDraft("");
  };
}

/** Shows the box for a chat. Each chat has its own unsent text, which outlasts a reload. */
export function drawComposer(chatId, isRunning, takesImages) {
  if (draftName !== `draft:${chatId}`) {
    draftName = `draft:${chatId}`;
    setDraft(perTab.read(draftName) ?? "");
  }
  if (state.isRunning && !isRunning) complain("");
  state = { isRunning, takesImages };
  const [shown, gone] = isRunning ? [$("stop"), $("send")] : [$("send"), $("stop")];
  const hadFocus = document.activeElement === gone;
  [shown.hidden, gone.hidden] = [false, true];
  if (hadFocus) focusComposer();
  $("attach").hidden = !takesImages;
}

/** Puts a message back into the box, before anything that has been written since. */
export function restoreDraft({ text, images }) {
  setDraft([text, box.value].filter(Boolean).join("\n\n"));
  for (const image of images.filter(Boolean)) showImage(image, "image");
  box.focus();
}

function setDraft(text) {
  box.value = text;
  noteDraft();
}

function noteDraft() {
  perTab.write(draftName, box.value || null);
  complain("");
  if (CSS.supports("field-sizing", "content")) return;
  box.rows = box.value.split("\n").length;
}

function attach(files) {
  for (const file of files) {
    if (!$("files").accept.split(",").includes(file.type)) {
      complain(`${file.name} is not a JPEG, PNG, WebP, GIF or BMP image.`);
    } else if (file.size > MAX_IMAGE_MB << 20) {
      complain(`${file.name} is over the limit of ${MAX_IMAGE_MB} MB.`);
    } else {
      const reader = new FileReader();
      reader.onload = () => showImage(reader.result, file.name);
      reader.onerror = () => complain(`${file.name} could not be read.`);
      reader.readAsDataURL(file);
    }
  }
}

function showImage(src, name) {
  const remove = () => {
    holder.remove();
    complain("");
    focusComposer();
  };
  const image = element("img", { src, alt: `Remove ${name}` });
  const holder = button(image, remove, { title: "Remove" });
  $("attached").append(holder);
}

box.oninput = noteDraft;

box.onkeydown = (event) => {
  // Safari ends a composition before its Enter arrives, which then has only this code to show it.
  if (event.key !== "Enter" || event.isComposing || event.keyCode === 229) return;
  // A touch keyboard has no Shift+Enter, so there Enter starts a line.
  const isForced = event.ctrlKey || event.metaKey;
  if (event.shiftKey || (onTouchScreen.matches && !isForced)) return;
  event.preventDefault();
  $("composer").requestSubmit();
};

box.onpaste = ({ clipboardData }) => {
  if (state.takesImages) attach(clipboardData.files);
};

$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  attach($("files").files);
  $("files").value = "";
};
