// What the model is shown of a conversation, and the versions of an answer.

import { dataUrlOf } from "./pictures.js";

/** @import { Message } from "./conversations.js" */

/** Answers that say the message before them cannot be sent. */
const REFUSALS = ["too_long", "system_too_long", "refused"];
const MISSING_IMAGE = "[An image is missing here.]";

/** @param {Message | undefined} message */
export const isRefusal = (message) => REFUSALS.includes(message?.finish ?? "");

/**
 * The places of the messages that go to the model. A message that got no answer still does, unless
 * it was refused.
 * @param {Message[]} messages
 */
export const spoken = (messages) =>
  [...messages.keys()].filter((at) =>
    messages[at].role === "user" ? !isRefusal(messages[at + 1]) : messages[at].content !== "",
  );

/**
 * A message's text, after each of its files in a fence that the file cannot close.
 * @param {Pick<Message, "content" | "files">} message
 */
export function textOf({ content, files = [] }) {
  const parts = files.map(({ name, text }) => {
    const longest = (text.match(/`+/g) ?? []).reduce((most, it) => Math.max(most, it.length), 2);
    const fence = "`".repeat(longest + 1);
    return `File: ${name}\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
  });
  return [...parts, content].filter(Boolean).join("\n\n");
}

/**
 * A message's content as a chat completion has it: its images, and then its text.
 * @param {Message} message
 * @param {string} id Its conversation's.
 */
export async function contentOf(message, id) {
  const text = textOf(message);
  if (!message.images) return text;
  const urls = await Promise.all(message.images.map((it) => dataUrlOf(it, id)));
  const images = urls.map((url) =>
    url ? { type: "image_url", image_url: { url } } : { type: "text", text: MISSING_IMAGE },
  );
  return [...images, ...(text ? [{ type: "text", text }] : [])];
}

/**
 * What the latest answer that the model began had to do without. It belongs to that answer, so an
 * edit that removes the cause brings the messages back.
 * @param {Message[]} messages
 */
export const lastForgotten = (messages) =>
  messages.findLast((message) => message.forgotten !== undefined)?.forgotten ?? undefined;

/**
 * All the answers that were given in this one's place, the oldest first.
 * @param {Message} answer
 */
export function versionsOf({ earlier = [], later = [], ...answer }) {
  return [...earlier, answer, ...later];
}

/**
 * One of an answer's versions, which holds the others.
 * @param {Message[]} versions
 * @param {number} at
 * @returns {Message}
 */
export function chooseVersion(versions, at) {
  const [earlier, later] = [versions.slice(0, at), versions.slice(at + 1)];
  return { ...versions[at], ...(at > 0 && { earlier }), ...(later.length > 0 && { later }) };
}
