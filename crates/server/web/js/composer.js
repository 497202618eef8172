// The field in which a message is written, and its files. Each conversation has its own draft.

import { chips, isPicture, readAttachments } from "./attachments.js";
import { fill, find, hasKeyboard } from "./dom.js";
import { keepDraft, readDraft } from "./drafts.js";
import { drawSight } from "./sight.js";

/**
 * @import { Attachment } from "./attachments.js"
 * @import { Draft } from "./drafts.js"
 */

const field = find("#draft", HTMLTextAreaElement);
const [sendButton, stopButton] = [find("#send", HTMLButtonElement), find("#stop")];
/** @type {Attachment[]} */
let files = [];
/** The name of the draft that is shown. */
let shown = "";
let chat = { isReady: false, hasImages: false };
let canSend = false;

/**
 * Whether a key in a text field sends it. Enter may also be choosing a character in an input method.
 * @param {KeyboardEvent} event
 */
export const sends = ({ key, shiftKey, isComposing }) =>
  key === "Enter" && !shiftKey && !isComposing && hasKeyboard();

/** @param {Draft} draft */
export const isBlank = (draft) => !draft.content.trim() && draft.files.length === 0;

export function focusComposer() {
  if (hasKeyboard()) field.focus();
}

const draft = () => ({ content: field.value, files });

function drawSendButton() {
  const canSee = drawSight({ inDraft: files.some(isPicture), inMessages: chat.hasImages });
  canSend = chat.isReady && canSee;
  sendButton.disabled = !canSend || isBlank(draft());
}

function changed() {
  field.style.height = "auto";
  field.style.height = `${field.scrollHeight}px`;
  drawSendButton();
  if (shown) keepDraft(shown, draft());
}

/** @param {Draft} [next] */
function showDraft(next = { content: "", files: [] }) {
  [field.value, files] = [next.content, next.files];
  const remove = (/** @type {Attachment[]} */ rest) => {
    showDraft({ ...draft(), files: rest });
    focusComposer();
  };
  fill(find("#files"), ...chips(files, shown, remove));
  changed();
}

/**
 * @param {string} name Whose draft to show. What is typed while there is none goes to the next.
 * @param {{isReady: boolean, isAnswering: boolean, hasImages: boolean}} state
 */
export function drawComposer(name, { isReady, isAnswering, hasImages }) {
  chat = { isReady, hasImages };
  sendButton.hidden = isAnswering;
  stopButton.hidden = !isAnswering;
  drawSendButton();
  if (name === shown) return;
  const next = !shown && !isBlank(draft()) ? draft() : readDraft(name);
  shown = name;
  showDraft(next);
}

/** @param {FileList | null | undefined} chosen */
async function attach(chosen) {
  const added = await readAttachments([...(chosen ?? [])]);
  showDraft({ ...draft(), files: [...files, ...added] });
  focusComposer();
}

/** Files can be chosen, dropped or pasted. */
function takeFiles() {
  const chooser = find("#chooser", HTMLInputElement);
  find("#attach").onclick = () => chooser.click();
  chooser.onchange = () => attach(chooser.files).finally(() => (chooser.value = ""));
  const hasFiles = (/** @type {DragEvent} */ event) => event.dataTransfer?.types.includes("Files");
  // A file that is dropped beside the chat must not replace the page.
  addEventListener("dragover", (event) => hasFiles(event) && event.preventDefault());
  addEventListener("drop", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    if (!find("#chat").hidden) attach(event.dataTransfer?.files);
  });
  field.onpaste = (event) => {
    // An office program adds a picture of the text that was copied. A browser adds only HTML to an image.
    const { files: pasted, types = [] } = event.clipboardData ?? {};
    if (!pasted?.length || (types.includes("text/html") && types.includes("text/plain"))) return;
    event.preventDefault();
    attach(pasted);
  };
}

/**
 * @param {(draft: Draft) => boolean} accepts
 * @param {(draft: Draft) => void} send
 * @param {() => void} stop
 */
export function startComposer(accepts, send, stop) {
  /** @param {Event} event */
  function submit(event) {
    event.preventDefault();
    const written = draft();
    if (!canSend || isBlank(written) || !accepts(written)) return;
    showDraft();
    send(written);
  }
  field.oninput = changed;
  field.onkeydown = (event) => {
    if (sends(event)) submit(event);
  };
  find("#composer").onsubmit = submit;
  stopButton.onclick = () => {
    stop();
    focusComposer();
  };
  takeFiles();
}
