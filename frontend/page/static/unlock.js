// The form that asks for an API key, and the button that forgets it.

import { hasKey, setKey } from "./api.js";
import { $, setText } from "./dom.js";
import { reconnect, server, watchServer } from "./status.js";

let link = server.link;

/** Says whether the form is shown, which it still is while a key is being tried. */
export const isLocked = () => !$("unlock").hidden;

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  const key = $("key").value.trim();
  if (!/^[ -~]+$/.test(key)) return complain("A key has only ASCII letters, digits and signs.");
  complain("");
  setKey(key);
  reconnect();
};

$("forget").onclick = () => {
  setKey(null);
  reconnect();
};

function complain(text) {
  setText($("key-problem"), text);
  $("key").ariaInvalid = String(Boolean(text));
}

watchServer(() => {
  if (server.link === link) return;
  link = server.link;
  if (link !== "connecting") $("unlock").hidden = link !== "locked";
  $("forget").hidden = !hasKey() || isLocked();
  if (link === "locked") {
    complain(hasKey() ? "The server refused this key. Check it and try again." : "");
    $("key").focus();
    $("key").select();
  } else if (!isLocked()) {
    $("key").value = "";
  }
});
