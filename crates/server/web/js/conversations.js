// Conversations, which the server keeps. `docs/app.md` has their format.

import { Refusal, call } from "./api.js";
import { newId } from "./format.js";
import { server, watch } from "./live.js";
import { blobOf } from "./pictures.js";
import { report } from "./shell.js";

/**
 * @import { TextFile } from "./attachments.js"
 * @import { Picture } from "./pictures.js"
 *
 * @typedef {object} Forgotten What an answer had no room for.
 * @property {number} count The oldest messages.
 * @property {boolean} [shortened] A part of the exchange before it.
 * @property {number} context
 * @property {number} system_length
 *
 * @typedef {object} Message
 * @property {"user" | "assistant"} role
 * @property {string} content
 * @property {TextFile[]} [files]
 * @property {Picture[]} [images]
 * @property {string} [reasoning]
 * @property {string} [model]
 * @property {"end" | "length" | "context" | "stopped" | "too_long" | "system_too_long" | "refused" | "error"} [finish]
 * @property {string} [error]
 * @property {number} [tokens]
 * @property {number} [seconds] For the tokens after the first.
 * @property {Forgotten | null} [forgotten] It is absent until the model has begun.
 * @property {Message[]} [earlier] Other answers to the same message.
 * @property {Message[]} [later]
 *
 * @typedef {object} Settings
 * @property {string} system
 * @property {Record<string, number>} sampling
 * @property {boolean} [think]
 *
 * @typedef {object} Conversation
 * @property {string} id
 * @property {string} title
 * @property {boolean} [renamed] Whether the user gave the title.
 * @property {number} revision
 * @property {Settings} settings
 * @property {Message[]} messages
 *
 * @typedef {{id: string, title: string, updated: number}} Heading
 */

/** The server takes 4 MiB, which leaves room for an answer. */
export const MAX_BYTES = 3 * 2 ** 20;

/** Fires `change` when the list may have changed, and `delete` with the id of one that is gone. */
export const conversations = new EventTarget();

/** @type {Promise<unknown>} */
let writes = Promise.resolve();
/** @type {Set<string>} */
const removed = new Set();
/**
 * Those that were written while the server did not answer.
 * @type {Set<Conversation>}
 */
const unsaved = new Set();
watch(() => server.failure || [...unsaved].forEach(save));

/**
 * @param {string[]} [words] Only those that have them all.
 * @returns {Promise<Heading[]>}
 */
export const list = (words = []) =>
  words.length > 0 ? call("POST", "conversations/search", { words }) : call("GET", "conversations");

/**
 * @param {string} id
 * @returns {Promise<Conversation>}
 */
export async function read(id) {
  await writes;
  const { forgotten, ...stored } = await call("GET", `conversations/${encodeURIComponent(id)}`);
  // Earlier releases kept this with the conversation, and not with the answer.
  const last = forgotten && stored.messages.at(-1);
  if (last) last.forgotten = { ...forgotten, system_length: stored.settings.system.length };
  return { ...stored, id };
}

/**
 * An empty conversation, which is stored only once it has a message. It has the settings that were
 * last saved in any, or else those of the latest.
 * @returns {Promise<Conversation>}
 */
export async function create() {
  const latest = async () => (await read((await list())[0].id)).settings;
  await writes;
  const saved = await call("GET", "chat-settings").catch(
    (error) => server.failure || report(error),
  );
  const settings = saved?.settings ?? (await latest().catch(() => ({ system: "", sampling: {} })));
  return { id: newId(), title: "", revision: 0, settings, messages: [] };
}

/**
 * @param {Conversation} conversation
 * @param {Settings} settings
 */
export async function setUp(conversation, settings) {
  conversation.settings = settings;
  const body = { conversation: conversation.id, settings };
  await Promise.all([save(conversation), inTurn(() => call("PUT", "chat-settings", body))]);
}

/**
 * Whether a conversation could be stored with another message and its answer. If not, it says so.
 * @param {Message[]} messages
 * @param {unknown} added
 */
export function hasRoom(messages, added) {
  if (new Blob([JSON.stringify([messages, added])]).size <= MAX_BYTES) return true;
  report("A conversation holds 3 MiB. Shorten the message, or begin a new chat.");
  return false;
}

/**
 * Runs after the earlier writes, so that each knows the revision before it.
 * @param {() => Promise<unknown>} write
 */
function inTurn(write) {
  const done = writes.then(write);
  writes = done.catch(() => {});
  return done.finally(() => conversations.dispatchEvent(new Event("change")));
}

/** @param {Message} first */
function titleOf({ content, files = [], images = [] }) {
  const opening = content.trim() || [...images, ...files].map(({ name }) => name).join(", ");
  return [...opening.slice(0, 200).replace(/\s+/g, " ")].slice(0, 80).join("");
}

/**
 * If another tab has changed it, both are kept, and this one takes a new id.
 * @param {Conversation} conversation
 */
export function save(conversation) {
  const pictures = () => conversation.messages.flatMap(({ images = [] }) => images);
  const put = async () => {
    const { id, ...contents } = conversation;
    const { revision, missing } = await call("PUT", `conversations/${id}`, contents);
    conversation.revision = revision;
    for (const picture of pictures().filter(({ file }) => missing.includes(file))) {
      const blob = await blobOf(picture, id);
      if (blob) await call("PUT", `conversations/${id}/images/${picture.file}`, blob);
    }
  };
  unsaved.delete(conversation);
  return inTurn(async () => {
    if (conversation.messages.length === 0 || removed.has(conversation.id)) return;
    if (!conversation.renamed) conversation.title = titleOf(conversation.messages[0]);
    await put().catch(async (error) => {
      const status = error instanceof Refusal && error.status;
      if (status === 0) return unsaved.add(conversation);
      if (status === 410) {
        forget(conversation.id);
        return report("This conversation has been deleted in another tab.");
      }
      if (status !== 409) throw error;
      await Promise.all(pictures().map((it) => blobOf(it, conversation.id)));
      Object.assign(conversation, { id: newId(), revision: 0 });
      await put();
      report("This conversation was changed in another tab, so both versions are kept.");
    });
  });
}

/**
 * Has the page drop all that it holds of a conversation that is deleted, here or elsewhere.
 * @param {string} id
 */
export function forget(id) {
  removed.add(id);
  conversations.dispatchEvent(new CustomEvent("delete", { detail: id }));
}

/**
 * It is forgotten only once the server has deleted it.
 * @param {string} id
 */
export const remove = (id) =>
  inTurn(() => call("DELETE", `conversations/${id}`).then(() => forget(id)));
