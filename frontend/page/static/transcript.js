// Shows a chat's turns, and follows their end unless the reader has scrolled away from it.

import { $, setChildren, setText } from "./dom.js";
import { turnView } from "./turn.js";

const NEAR_PIXELS = 8;

const scroller = $("transcript");
let isFollowing = true;
let lastTop = 0;

export function drawTranscript(chat, isRunning, actions) {
  const { turns } = chat;
  $("welcome").hidden = turns.length > 0;
  setText($("welcome").firstChild, chat.model ? `Chat with ${chat.model}` : "Chat");
  const { system } = chat.settings;
  const hint = "Settings has the system prompt and sampling.";
  setText($("welcome").lastChild, system ? `System prompt: ${system}` : hint);
  setChildren(
    $("turns"),
    turns,
    (turn) => turn.id,
    (turn) => turnView(turn, actions),
    (view, turn) => view.draw(turn, turn === turns.at(-1), isRunning && turn === turns.at(-1)),
  );
}

export function followLatest() {
  setFollowing(true);
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

function setFollowing(value) {
  isFollowing = value;
  $("to-latest").hidden = value;
}

// The direction decides, since the text may grow between a scroll and its event.
function noteScroll() {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  const left = scrollHeight - scrollTop - clientHeight;
  if (scrollTop < lastTop && left > 1) setFollowing(false);
  else if (left < NEAR_PIXELS) setFollowing(true);
  lastTop = scrollTop;
}

const sizes = new ResizeObserver(() => {
  noteScroll();
  if (isFollowing) followLatest();
});
sizes.observe(scroller);
sizes.observe($("turns"));
scroller.onscroll = noteScroll;

// Unfolded reasoning is to be read from its start.
scroller.addEventListener("click", ({ target }) => {
  if (target.matches("details:not([open]) > summary")) setFollowing(false);
});

$("to-latest").onclick = () => {
  followLatest();
  scroller.focus();
};
