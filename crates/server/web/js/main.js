// Starts the parts, and shows the view that the address names: #models, #new or #chat/ID.

import { closeChat, openChat, startChat } from "./chat.js";
import { find } from "./dom.js";
import { startEngine } from "./engine.js";
import { keepPolling, server, watch } from "./live.js";
import { startModels } from "./models.js";
import { closeDrawers, startShell } from "./shell.js";
import { markCurrent, startSidebar } from "./sidebar.js";

/** The chat to go back to once a model is on its way. */
let lastChat = "#new";
/** What the last poll found loaded or loading. It is undefined before the first. */
let lastModel = /** @type {string | undefined} */ (undefined);

function route() {
  const showsModels = location.hash === "#models";
  find("#models").hidden = !showsModels;
  find("#chat").hidden = showsModels;
  closeDrawers();
  closeChat();
  markCurrent();
  if (showsModels) find("#models-title").focus();
  else openChat(location.hash.match(/^#chat\/(.+)/)?.[1]);
}

/** Leads to the models when there is none, and from there to the chat when one comes. */
function lead() {
  const { live, catalog } = server;
  if (!catalog) return;
  const model = live.phase === "loading" || live.phase === "ready" ? (live.model ?? "") : "";
  if (lastModel === undefined) {
    if (!location.hash) history.replaceState(null, "", live.phase === "idle" ? "#models" : "#new");
    route();
  } else if (model && model !== lastModel && location.hash === "#models") {
    const isListed = [...find("#sidebar").querySelectorAll("a")].some((it) => it.hash === lastChat);
    location.hash = isListed ? lastChat : "#new";
  }
  lastModel = model;
}

addEventListener("hashchange", ({ oldURL }) => {
  const { hash } = new URL(oldURL);
  if (hash !== "#models") lastChat = hash;
  route();
});
// A link to the view that is already shown changes no address.
find("#sidebar").onclick = ({ target }) => {
  if (target instanceof Element && target.closest("a")?.hash === location.hash) route();
};
function beginChat() {
  find("#search").blur();
  if (location.hash === "#new") route();
  else location.hash = "#new";
}
find("#begin").onclick = beginChat;
addEventListener("keydown", (event) => {
  const isChord = (event.ctrlKey || event.metaKey) && event.shiftKey && event.code === "KeyO";
  if (!isChord || document.querySelector("dialog[open]")) return;
  event.preventDefault();
  beginChat();
});
watch(lead);
startShell();
startSidebar();
startChat();
startModels();
startEngine();
keepPolling();
