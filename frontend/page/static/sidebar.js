// The list of saved chats, which on a narrow screen is folded away behind a button.

import { allChats, titleOf } from "./chats.js";
import { $, button, element, setChildren, setText } from "./dom.js";

export function drawSidebar(current, onDelete) {
  const make = (chat) => {
    const remove = () => confirm(`Delete the chat “${titleOf(chat)}”?`) && onDelete(chat);
    return element("li", {}, element("a", { onclick: fold }), button("×", remove));
  };
  const update = ({ children: [link, remove] }, chat) => {
    setText(link, titleOf(chat));
    link.href = `#chat/${chat.id}`;
    link.ariaCurrent = chat === current ? "true" : null;
    remove.ariaLabel = `Delete ${titleOf(chat)}`;
  };
  setChildren($("chats"), allChats(), (chat) => chat, make, update);
}

function setUnfolded(isUnfolded) {
  $("chat-view").classList.toggle("listing", isUnfolded);
  $("show-chats").ariaExpanded = String(isUnfolded);
}

export function fold() {
  const hadFocus = $("sidebar").contains(document.activeElement);
  setUnfolded(false);
  if (hadFocus) $("show-chats").focus();
}

$("show-chats").onclick = () => {
  setUnfolded($("show-chats").ariaExpanded !== "true");
  $("chats").querySelector("a")?.focus();
};

$("sidebar").onkeydown = ({ key }) => {
  if (key === "Escape") fold();
};
