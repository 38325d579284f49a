// Starts the page, keeps its header, and shows the view that the address names.

import { isLocked } from "./unlock.js";
import { openChat } from "./chat.js";
import { drawCluster } from "./cluster.js";
import { focusComposer } from "./composer.js";
import { $, setText } from "./dom.js";
import { server, startPolling, watchServer } from "./status.js";

const LINKS = {
  connecting: ["connecting", ""],
  silent: ["not answering", "bad"],
  unreachable: ["unreachable", "bad"],
  locked: ["locked", "warn"],
};

function stateOf({ link, status }) {
  if (link !== "live") return LINKS[link];
  const some = (state) => status.models.some((model) => model.state === state);
  if (some("ready")) return ["ready", "good"];
  if (some("loading")) return ["loading", "warn"];
  return some("cold") ? ["idle", ""] : ["not ready", "bad"];
}

function drawHeader() {
  const [text, tone] = stateOf(server);
  setText($("state"), text);
  $("state").className = `badge ${tone}`;
  setText($("viewer"), server.status?.viewer ?? "");
}

function showView() {
  const wanted = location.hash === "#cluster" ? "cluster" : "chat";
  const wasChatHidden = $("chat-view").hidden;
  for (const name of ["chat", "cluster"]) {
    $(`${name}-view`).hidden = isLocked() || name !== wanted;
    $(`to-${name}`).ariaCurrent = name === wanted ? "page" : null;
  }
  if (!$("cluster-view").hidden) drawCluster();
  if (wasChatHidden && !$("chat-view").hidden) focusComposer();
}

function navigate() {
  if (location.hash !== "#cluster") openChat(location.hash.split("/")[1]);
  showView();
}

addEventListener("hashchange", navigate);
addEventListener("resize", showView);
watchServer(drawHeader);
watchServer(showView);
navigate();
startPolling();
