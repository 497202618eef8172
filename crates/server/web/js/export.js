// A conversation as a file.

import { parse } from "./dialect.js";
import { make } from "./dom.js";
import { shortName } from "./format.js";
import { dataUrlOf } from "./pictures.js";
import { contentOf, spoken, textOf } from "./turns.js";

/** @import { Conversation, Message } from "./conversations.js" */

/**
 * Closes a block of code that was cut off, which would swallow all that follows.
 * @param {string} text
 */
function closed(text) {
  const last = parse(`${text}\n\nend`).at(-1);
  return last?.type === "fence" ? `${text.replace(/\n$/, "")}\n${last.markup}` : text;
}

/**
 * @param {Message} message
 * @param {string} id
 */
async function section(message, id) {
  const { role, model, reasoning, images = [] } = message;
  const pictures = images.map(
    async (it) =>
      `![${it.name.replace(/[[\]\\]/g, "\\$&")}](${(await dataUrlOf(it, id)) ?? ""})\n\n`,
  );
  const shown = (await Promise.all(pictures)).join("");
  const speaker = role === "user" ? "You" : shortName(model) || "Model";
  const quoted = reasoning ? `${reasoning.trim().replace(/^/gm, "> ")}\n\n` : "";
  return `## ${speaker}\n\n${quoted}${shown}${closed(textOf(message))}\n`;
}

/** @param {Conversation} conversation */
async function asMarkdown({ id, title, settings: { system }, messages }) {
  const shown = messages.filter((it) => textOf(it) || it.reasoning || it.images);
  const sections = await Promise.all(shown.map((it) => section(it, id)));
  const opening = system ? [`## System\n\n${closed(system)}\n`] : [];
  return [`# ${title}\n`, ...opening, ...sections].join("\n");
}

/**
 * It has what a model can go on from, and so no message that was refused.
 * @param {Conversation} conversation
 */
async function asJson({ id, title, settings: { system }, messages }) {
  const pending = spoken(messages).map(async (at) => {
    const { role, model, reasoning, finish, tokens, seconds } = messages[at];
    const facts = { model: model && shortName(model), reasoning, finish, tokens, seconds };
    return { role, content: await contentOf(messages[at], id), ...facts };
  });
  const turns = await Promise.all(pending);
  const all = system ? [{ role: "system", content: system }, ...turns] : turns;
  return JSON.stringify({ format_version: 1, title, messages: all }, null, 2);
}

/**
 * Has the browser save it.
 * @param {Conversation} conversation
 * @param {string} format `md` or `json`
 */
export async function download(conversation, format) {
  const text = await (format === "json" ? asJson : asMarkdown)(conversation);
  const words = conversation.title.replace(/[^\p{L}\p{N}]+/gu, " ").trim();
  const href = URL.createObjectURL(new Blob([text]));
  make("a", { href, download: `${words.slice(0, 50) || "conversation"}.${format}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
