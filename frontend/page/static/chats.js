// The chats, and their copies in the browser's store.
//
// Each chat is an entry of its own, so that tabs with different chats never overwrite each other.
// Each save gets a new stamp, by which a tab knows that another has changed a chat meanwhile.
//
// A chat is {id, model, settings, turns, updated}. A turn is {id, text, images, answers, shown},
// with an answer for each try. An image is a data URL, or null if it was too large to keep.

import { lasting } from "./storage.js";

const VERSION = 1; // an entry of any other is left as it is
const ENTRY = "chat:";
const MAX_KEPT_IMAGE_CHARACTERS = 1_000_000; // in one chat, of a store's five million

const chats = new Map();
const unsaved = new Set();
const held = new Set();
const listeners = [];

export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
const tell = () => listeners.forEach((listener) => listener());

export const findChat = (id) => chats.get(id);
export const allChats = () => [...chats.values()].sort((a, b) => b.updated - a.updated);
export const unsavedChats = () => [...unsaved];
export const watchChats = (listener) => listeners.push(listener);

export function titleOf(chat) {
  const text = chat.turns[0].text.trim().slice(0, 80).split("\n")[0] || "An image";
  return chat.isCopy ? `Copy: ${text}` : text;
}

/** Makes a chat, which is listed and stored once it has a turn. */
export function newChat() {
  const settings = readVersioned("settings")?.settings ?? {};
  return { id: newId(), model: "", settings, turns: [], updated: 0 };
}

export const preferredModel = () => readVersioned("model")?.model;

/** Stores the `model` or the `settings` with which new chats start. */
export function prefer(name, value) {
  lasting.write(name, { version: VERSION, [name]: value });
}

/** Keeps other tabs' changes out of a chat while `work` writes to it. */
export async function holding(chat, work) {
  held.add(chat);
  try {
    await work();
  } finally {
    held.delete(chat);
  }
}

/** Stores a chat. If another tab has changed it meanwhile, this one goes on as a copy. */
export function saveChat(chat) {
  if (chat.isDeleted) return;
  if (!chat.turns.length) return forget(chat);
  const stored = lasting.read(ENTRY + chat.id);
  if (stored && stored.stamp !== chat.stamp) {
    chats.delete(chat.id);
    Object.assign(chat, { id: newId(), isCopy: true });
    readStore();
  }
  chats.set(chat.id, chat);
  write(chat);
  tell();
}

export function deleteChat(chat) {
  chat.isDeleted = true;
  forget(chat);
  unsavedChats().forEach(saveChat); // there may be room for them now
}

function forget(chat) {
  chats.delete(chat.id);
  unsaved.delete(chat);
  lasting.write(ENTRY + chat.id, null);
  tell();
}

function write(chat) {
  const stamp = newId();
  const isWritten = [MAX_KEPT_IMAGE_CHARACTERS, 0].some((room) => {
    const turns = withImagesIn(room, chat.turns);
    return lasting.write(ENTRY + chat.id, { ...chat, version: VERSION, stamp, turns });
  });
  if (isWritten) {
    chat.stamp = stamp;
    unsaved.delete(chat);
  } else {
    unsaved.add(chat);
  }
}

function withImagesIn(room, turns) {
  const keep = (image) => {
    if (!image || image.length > room) return null;
    room -= image.length;
    return image;
  };
  return turns.map((turn) => ({ ...turn, images: turn.images.map(keep) }));
}

function readVersioned(name) {
  const entry = lasting.read(name);
  return entry?.version === VERSION ? entry : null;
}

function isChat(entry) {
  const isAnswer = (answer) => typeof answer?.text === "string" && Array.isArray(answer.workers);
  const isTurn = (turn) =>
    typeof turn?.text === "string" &&
    Array.isArray(turn.images) &&
    Array.isArray(turn.answers) &&
    turn.answers[turn.shown] &&
    turn.answers.every(isAnswer);
  const { settings, turns } = entry ?? {};
  return settings && Array.isArray(turns) && turns.length > 0 && turns.every(isTurn);
}

/** Takes in what other tabs have added, changed and deleted. */
function readStore() {
  const names = lasting.names().filter((name) => name.startsWith(ENTRY));
  for (const id of new Set([...chats.keys(), ...names.map((name) => name.slice(ENTRY.length))])) {
    const [own, entry] = [chats.get(id), readVersioned(ENTRY + id)];
    if (held.has(own) || unsaved.has(own)) continue;
    if (!isChat(entry)) {
      if (own) own.isDeleted = true;
      chats.delete(id);
    } else if (!own || own.stamp !== entry.stamp) {
      chats.set(id, Object.assign(own ?? {}, entry, { id }));
    }
  }
}

addEventListener("storage", () => {
  readStore();
  tell();
});
readStore();
