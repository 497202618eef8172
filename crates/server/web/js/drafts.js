// What has been written and not sent. It outlasts a change of conversation, and a reload.

/** @import { Attachment } from "./attachments.js" */

/** @typedef {{content: string, files: Attachment[]}} Draft */

const PREFIX = "siskin.2.draft.";
/** A browser has room for only a few million characters. */
const MAX_STORED = 200_000;

/** @type {Map<string, Draft>} */
const drafts = new Map(
  Object.entries(sessionStorage)
    .filter(([key]) => key.startsWith(PREFIX))
    .map(([key, json]) => [key.slice(PREFIX.length), JSON.parse(json)]),
);

/**
 * The name of the draft that edits a message.
 * @param {string} id The conversation's, which also names the draft of its next message.
 * @param {number} at
 */
export const editName = (id, at) => `${id}.${at}`;

/** @param {string} name */
export const readDraft = (name) => drafts.get(name);

/** @param {string} name */
export function dropDraft(name) {
  drafts.delete(name);
  sessionStorage.removeItem(PREFIX + name);
}

/**
 * @param {string} name
 * @param {Draft} draft
 */
export function keepDraft(name, draft) {
  dropDraft(name);
  if (!draft.content && draft.files.length === 0) return;
  drafts.set(name, draft);
  // The images of a message that is edited are on the server, and a new one's only in memory.
  const files = draft.files.filter((it) => name.includes(".") || "text" in it);
  const json = JSON.stringify({ ...draft, files });
  if (json.length < MAX_STORED) sessionStorage.setItem(PREFIX + name, json);
}

/**
 * Drops the edits of a conversation's messages from one on.
 * @param {string} id
 * @param {number} first
 */
export function dropEdits(id, first) {
  for (const name of drafts.keys()) {
    const [owner, at] = name.split(".");
    if (owner === id && Number(at) >= first) dropDraft(name);
  }
}
