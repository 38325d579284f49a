// The chat view: which chat is open, and what the reader's actions do to it.

import { fillAnswer, newAnswer, PAGE_CLOSED } from "./answer.js";
import * as store from "./chats.js";
import { complain, drawComposer, focusComposer, restoreDraft, startComposer } from "./composer.js";
import { $, announce, setText } from "./dom.js";
import { drawModels, findModel, firstModel } from "./models.js";
import { editSettings } from "./settings.js";
import { drawSidebar, fold } from "./sidebar.js";
import { server, watchServer } from "./status.js";
import { drawTranscript, followLatest } from "./transcript.js";
import { endingOf } from "./turn.js";

const SAVE_MS = 2000; // between saves of an answer that is being written

const running = new Map(); // from a chat to what stops its answer
let chat = store.newChat();
let address = null;
let frame = null;

const chatAddress = () => (chat.turns.length ? `#chat/${chat.id}` : "#chat");

/** Opens the chat with this id, or else an empty one. */
export function openChat(id) {
  const wanted = store.findChat(id) ?? (chat.turns.length ? store.newChat() : chat);
  if (wanted !== chat) {
    chat = wanted;
    followLatest();
  }
  address = null;
  draw();
}

function draw() {
  if (chat.isDeleted) chat = store.newChat();
  chat.model ||= firstModel(store.preferredModel());
  const isRunning = running.has(chat);
  drawModels(chat.model);
  drawSidebar(chat, remove);
  drawTranscript(chat, isRunning, actions);
  const takesImages = Boolean(findModel(chat.model)?.takes_images);
  drawComposer(chat.turns.length ? chat.id : "new", isRunning, takesImages);
  $("show-settings").classList.toggle("changed", Object.keys(chat.settings).length > 0);
  setText($("store-notice"), storeNotice());
  $("to-chat").href = chatAddress();
  // Only on a change, or this could undo a step back whose event has not come yet.
  if (address !== chatAddress() && location.hash !== "#cluster") {
    history.replaceState(null, "", chatAddress());
  }
  address = chatAddress();
}

function drawSoon() {
  frame ??= requestAnimationFrame(() => {
    frame = null;
    drawTranscript(chat, running.has(chat), actions);
  });
}

function storeNotice() {
  const unsaved = store.unsavedChats();
  if (!unsaved.length) return "";
  const which = unsaved.includes(chat) ? "This chat" : `“${store.titleOf(unsaved[0])}”`;
  const reason = "because the browser's store is full or switched off";
  return `${which} is not saved, ${reason}. Deleting other chats makes room.`;
}

/** Says whether the chat's model can be asked. Another could answer to a name that is gone. */
function canAsk() {
  if (chat.model && (server.link !== "live" || findModel(chat.model))) return true;
  complain("Nothing was sent. Pick a model that is offered first.");
  return false;
}

function send(text, images) {
  if (!canAsk()) return false;
  chat.turns.push({ id: store.newId(), text, images, answers: [], shown: 0 });
  ask(chat);
  return true;
}

/** Adds an answer to a chat's last turn. It goes on while another chat is open. */
async function ask(asked) {
  const [turn, answer, stop] = [asked.turns.at(-1), newAnswer(asked.model), new AbortController()];
  turn.answers = [...turn.answers.filter((earlier) => earlier.text), answer];
  turn.shown = turn.answers.length - 1;
  asked.updated = Date.now();
  running.set(asked, stop);
  store.saveChat(asked);
  followLatest();
  const saving = setInterval(() => store.saveChat(asked), SAVE_MS);
  await store.holding(asked, () => fillAnswer(asked, answer, stop.signal, drawSoon));
  clearInterval(saving);
  running.delete(asked);
  store.saveChat(asked);
  if (asked === chat) announce(`${answer.text} ${endingOf(answer)}`);
}

function change(fields) {
  Object.assign(chat, fields);
  store.saveChat(chat);
}

function remove(unwanted) {
  running.get(unwanted)?.abort();
  store.deleteChat(unwanted);
  ($("chats").querySelector("a") ?? $("new-chat")).focus();
}

const stop = () => running.get(chat)?.abort();

const actions = {
  retry() {
    if (!canAsk()) return;
    ask(chat);
    focusComposer();
  },
  edit() {
    const turn = chat.turns.at(-1);
    change({ turns: chat.turns.slice(0, -1) });
    restoreDraft(turn);
  },
  showAnswer(index) {
    chat.turns.at(-1).shown = index;
    store.saveChat(chat);
  },
};

$("model").onchange = () => {
  complain("");
  store.prefer("model", $("model").value);
  change({ model: $("model").value });
};

$("show-settings").onclick = () =>
  editSettings(chat.settings, findModel(chat.model), (settings) => {
    store.prefer("settings", settings);
    change({ settings });
  });

$("new-chat").onclick = () => {
  if (chat.turns.length) history.pushState(null, "", "#chat");
  openChat(null);
  fold();
  focusComposer();
};

$("conversation").onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) stop();
};

// The browser breaks the streams as the page goes, which must not look like the server's failure.
for (const name of ["beforeunload", "pagehide"]) {
  addEventListener(name, () => {
    for (const [asked, stopper] of running) {
      stopper.abort(PAGE_CLOSED);
      store.saveChat(asked);
    }
  });
}

startComposer(send, stop);
store.watchChats(draw);
watchServer(draw);
