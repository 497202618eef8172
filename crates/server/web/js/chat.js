// The chat: the conversation that is open, and the composer.

import { Answer, answerIn, answers } from "./answer.js";
import { Refusal } from "./api.js";
import { sorted } from "./attachments.js";
import { editSettings } from "./chat-settings.js";
import { drawComposer, focusComposer, startComposer } from "./composer.js";
import { conversations, create, forget, hasRoom, read, save, setUp } from "./conversations.js";
import { announce, arrange, ask, find, hint, redraw } from "./dom.js";
import { dropDraft, dropEdits, editName } from "./drafts.js";
import { emptyChat, unreadableChat, unreadyNotice } from "./empty.js";
import { download } from "./export.js";
import { server, watch } from "./live.js";
import { Question } from "./question.js";
import { Reply } from "./reply.js";
import { report } from "./shell.js";
import { chooseVersion, lastForgotten, spoken, versionsOf } from "./turns.js";

/**
 * @import { Conversation, Message } from "./conversations.js"
 * @import { Draft } from "./drafts.js"
 */

const [scroller, log, empty] = [find("#scroller"), find("#messages"), find("#empty")];
const divider = hint("The context is full, so the model no longer sees the messages above.");
divider.classList.add("divider");

/** @type {WeakMap<Message, Question | Reply>} */
const views = new WeakMap();
/** @type {Conversation | undefined} */
let current;
/** Counts the calls of `openChat`, so that a slow one does not replace a later one. */
let openings = 0;
/** Whether the view follows the end of the conversation. */
let follows = true;

const canSend = () =>
  current !== undefined &&
  !answers.has(current) &&
  server.live.phase === "ready" &&
  !server.failure;

/** @param {string} [id] Without one, a new conversation. */
export async function openChat(id) {
  const opening = ++openings;
  try {
    const opened = id ? (answerIn(id)?.conversation ?? (await read(id))) : await create();
    if (opening !== openings) return;
    current = opened;
  } catch (error) {
    if (opening !== openings) return;
    current = undefined;
    redraw(empty, String(error), () => unreadableChat(error));
  }
  follows = true;
  draw();
  // The user may have begun a search meanwhile.
  if (document.activeElement !== find("#search")) focusComposer();
}

/**
 * @param {string} id
 * @param {string} title An empty one is taken from the first message again.
 */
export async function renameChat(id, title) {
  const held = current?.id === id ? current : answerIn(id)?.conversation;
  await save(Object.assign(held ?? (await read(id)), { title, renamed: title !== "" }));
}

/**
 * Keeps the first messages, and then has the user's new one answered, or else the last one again.
 * @param {number} kept
 * @param {Draft} [draft]
 */
async function continueFrom(kept, draft) {
  if (!current || !canSend()) return;
  const { id, messages } = current;
  const replaced = draft ? undefined : messages[kept];
  if (!hasRoom(messages.slice(0, kept), draft ?? replaced)) return;
  messages.length = kept;
  dropEdits(id, kept);
  if (draft) messages.push({ role: "user", content: draft.content, ...sorted(draft.files) });
  const answer = new Answer(current, replaced);
  follows = true;
  draw();
  focusComposer();
  await answer.run(draw);
  announce(answer.message.error ?? answer.message.content);
}

/** @param {Draft} draft */
const say = (draft) => continueFrom(current?.messages.length ?? 0, draft);

/**
 * Puts another version of an answer in its place, where the model will see it too.
 * @param {number} at
 * @param {number} version
 */
async function choose(at, version) {
  if (!current) return;
  const { messages } = current;
  const isForward = version > (messages[at].earlier?.length ?? 0);
  messages[at] = chooseVersion(versionsOf(messages[at]), version);
  draw();
  const view = views.get(messages[at]);
  if (view instanceof Reply) view.focusStepper(isForward);
  await save(current);
}

/**
 * @param {Message} message
 * @param {number} at
 */
function viewOf(message, at) {
  const conversation = current;
  const id = () => conversation?.id ?? "";
  const view =
    views.get(message) ??
    (message.role === "user"
      ? new Question(
          message,
          id,
          () => editName(id(), at),
          (draft) => continueFrom(at, draft),
        )
      : new Reply(message, {
          regenerate: () => continueFrom(at),
          choose: (version) => choose(at, version),
          openSettings,
        }));
  views.set(message, view);
  return view;
}

/** @param {Element | null} element */
const canHaveFocus = (element) => element?.checkVisibility() && !element.matches(":disabled");

function draw() {
  const { live } = server;
  const hadFocus = find("#chat").contains(document.activeElement);
  const messages = current?.messages ?? [];
  const answer = current && answers.get(current);
  const [isAnswering, firstSeen] = [answer !== undefined, lastForgotten(messages)?.count];
  const elements = messages.flatMap((message, at) => {
    const [view, isLast] = [viewOf(message, at), at === messages.length - 1];
    view.update({ canSend: canSend(), isLast, isAnswering, answer: isLast ? answer : undefined });
    return at > 0 && at === firstSeen ? [divider, view.element] : [view.element];
  });
  arrange(log, elements);

  const state = [live.phase, live.model, live.error, messages.length > 0];
  empty.hidden = messages.length > 0;
  if (current)
    redraw(empty, state, () => emptyChat(live, (content) => say({ content, files: [] })));
  redraw(find("#unready"), state, () => [messages.length > 0 && unreadyNotice(live)]);
  const draft = current && (messages.length > 0 ? current.id : "new");
  const hasImages = spoken(messages).some((at) => messages[at].images);
  drawComposer(draft ?? "", { isReady: canSend(), isAnswering, hasImages });
  find("#export-open").hidden = find("#chat").hidden || messages.length === 0;
  find("#settings-open").hidden = find("#chat").hidden || !current;
  // The control may be gone, as Stop is when the answer ends.
  const now = document.activeElement;
  if (hadFocus && (now === document.body || !canHaveFocus(now))) focusComposer();
}

function stop() {
  if (current) answers.get(current)?.stop();
}

/** @param {string} id Of a conversation that has been deleted. */
function drop(id) {
  answerIn(id)?.stop();
  if (current?.id === id) closeChat();
  dropDraft(id);
  dropEdits(id, 0);
  if (location.hash === `#chat/${id}`) location.hash = "#new";
}

/** Takes up what another tab has added or deleted. */
async function catchUp() {
  const shown = current;
  if (!shown?.revision) return;
  const stored = await read(shown.id).catch((error) => {
    if (error instanceof Refusal && error.status === 404) forget(shown.id);
  });
  if (shown !== current || answers.has(shown)) return;
  if (stored && stored.revision > shown.revision) current = stored;
  draw();
}

function followTheEnd() {
  let top = 0;
  scroller.onscroll = () => {
    const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
    follows = isAtEnd || (follows && scroller.scrollTop >= top);
    top = scroller.scrollTop;
  };
  const observer = new ResizeObserver(() => follows && scroller.scrollTo(0, scroller.scrollHeight));
  [log, scroller].forEach((element) => observer.observe(element));
  // Unfolding the reasoning is no reason to leave it.
  log.addEventListener("toggle", () => (follows = false), true);
}

async function openSettings() {
  const conversation = current;
  const settings = conversation && (await editSettings(conversation.settings));
  if (settings) await setUp(conversation, settings).catch(report);
}

/**
 * It is heard first, while a dialog, a drawer or an edit that Esc closes is still there.
 * @param {KeyboardEvent} event
 */
function stopOnEscape({ key, target, isComposing }) {
  const isInField = target instanceof Element && target.closest(".editor, #search");
  const isCovered = document.querySelector("dialog[open], .drawer:not([hidden])");
  if (key === "Escape" && !isComposing && !isInField && !isCovered) stop();
}

export function startChat() {
  watch(draw);
  followTheEnd();
  startComposer((draft) => hasRoom(current?.messages ?? [], draft), say, stop);
  addEventListener("focus", catchUp);
  find("#settings-open").onclick = openSettings;
  addEventListener("keydown", stopOnEscape, true);
  find("#export-open").onclick = async () => {
    const format = await ask(find("#export", HTMLDialogElement));
    if (format && current) await download(current, format);
  };
  conversations.addEventListener("delete", (event) => {
    if (event instanceof CustomEvent) drop(event.detail);
  });
  // A conversation gets its address with its first write, and another if it is forked.
  conversations.addEventListener("change", () => {
    if (current?.revision && !find("#chat").hidden)
      history.replaceState(null, "", `#chat/${current.id}`);
  });
}

/** Until the next is opened, nothing is shown or sent. */
export function closeChat() {
  current = undefined;
  openings += 1;
  redraw(empty, null, () => []);
  draw();
}
