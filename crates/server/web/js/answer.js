// Asks for an answer, and writes it into its conversation as it comes.

import { Refusal, events } from "./api.js";
import { save } from "./conversations.js";
import { sentence } from "./format.js";
import { refresh, server } from "./live.js";
import { contentOf, lastForgotten, spoken, textOf, versionsOf } from "./turns.js";

/** @import { Conversation, Message } from "./conversations.js" */

/** How much of an answer a closed tab can lose. */
const SAVE_MILLISECONDS = 3000;

/**
 * The answers that are under way. They go on while another conversation is shown.
 * @type {Map<Conversation, Answer>}
 */
export const answers = new Map();

// Leaving the page breaks the stream before any later event, and that is no error to store.
addEventListener("beforeunload", () => answers.forEach((answer) => answer.stop()));

/** @param {string} id A conversation's. */
export const answerIn = (id) => [...answers.values()].find((it) => it.conversation.id === id);

export class Answer {
  /**
   * Once the request has its turn, and until its first token.
   * @type {{done: number, total: number, secondsLeft?: number} | undefined}
   */
  prefill;
  #begun = 0;
  #controller = new AbortController();
  /** What decides how much of a conversation has room. */
  #limits;
  /** The number of messages that were forgotten before. */
  #skipped;
  /** The places of the messages that are sent. */
  #sent;
  #replaced;

  /**
   * Answers the conversation's last message.
   * @param {Conversation} conversation
   * @param {Message} [replaced] The answer that it had. It comes back if this one gives nothing.
   */
  constructor(conversation, replaced) {
    const { messages, settings } = conversation;
    this.conversation = conversation;
    this.#replaced = replaced;
    const context = server.live.loaded?.plan.context ?? 0;
    this.#limits = { context, system_length: settings.system.length };
    // Within other limits, the model may have room for what it had to forget.
    const forgotten = lastForgotten(messages);
    const holds =
      forgotten?.context === context && forgotten.system_length === settings.system.length;
    this.#skipped = holds ? forgotten.count : 0;
    this.#sent = spoken(messages).filter((at) => at >= this.#skipped);
    /**
     * It counts as stopped until it has ended, in case the tab is closed first.
     * @type {Message}
     */
    this.message = { role: "assistant", content: "", model: server.live.model, finish: "stopped" };
    const earlier = replaced ? versionsOf(replaced).filter((it) => it.content || it.reasoning) : [];
    if (earlier.length > 0) this.message.earlier = earlier;
    messages.push(this.message);
    answers.set(conversation, this);
  }

  stop() {
    this.#controller.abort();
  }

  /** @param {() => void} onProgress */
  async run(onProgress) {
    const { conversation, message } = this;
    const { signal } = this.#controller;
    // Only the last of these writes reports a failure.
    const keep = () => save(conversation).catch(() => {});
    const saving = setInterval(keep, SAVE_MILLISECONDS);
    // This write tells if another tab has deleted it, and then its text must not be sent.
    await keep();
    try {
      for await (const event of events("answer", await this.#request(), signal)) {
        this.#take(event);
        if (event.type === "end") break;
        onProgress();
      }
    } catch (error) {
      if (!signal.aborted) Object.assign(message, this.#failure(error));
    }
    if (this.#replaced && message.finish === "stopped" && !message.content) {
      conversation.messages.splice(-1, 1, this.#replaced);
    }
    clearInterval(saving);
    answers.delete(conversation);
    onProgress();
    await save(conversation);
  }

  /**
   * @param {unknown} error
   * @returns {Pick<Message, "finish" | "error">}
   */
  #failure(error) {
    if (!(error instanceof Refusal)) return { finish: "error", error: sentence(error) };
    if (error.code === "context_length_exceeded") {
      // Earlier turns would have been forgotten, so the longer of these two is to blame.
      const { settings, messages } = this.conversation;
      const texts = [settings.system, textOf(messages[messages.length - 2])];
      const [system, question] = texts.map((text) => new Blob([text]).size);
      return { finish: system > question ? "system_too_long" : "too_long" };
    }
    // An image that cannot be read would fail every later turn too.
    const isRefused = error.status === 413 || error.code === "invalid_image";
    return { finish: isRefused ? "refused" : "error", error: sentence(error) };
  }

  async #request() {
    const { id, settings, messages } = this.conversation;
    const system = settings.system ? [{ role: "system", content: settings.system }] : [];
    const turns = this.#sent.map(async (at) => ({
      role: messages[at].role,
      content: await contentOf(messages[at], id),
    }));
    return {
      model: this.message.model,
      ...settings.sampling,
      chat_template_kwargs: { enable_thinking: settings.think },
      messages: [...system, ...(await Promise.all(turns))],
      stream: true,
    };
  }

  /** @param {any} event */
  #take(event) {
    const { message } = this;
    this.prefill = undefined;
    if (event.type === "begun") {
      const count = event.forgotten > 0 ? this.#sent[event.forgotten] : this.#skipped;
      const shortened = event.shortened || undefined;
      message.forgotten = count > 0 || shortened ? { count, shortened, ...this.#limits } : null;
      this.prefill = { done: 0, total: event.total };
      this.#begun = performance.now();
      refresh();
    } else if (event.type === "prefill") {
      const { done, total } = event;
      const seconds = (performance.now() - this.#begun) / 1000;
      const secondsLeft = done > 0 && seconds > 1 ? (seconds * (total - done)) / done : undefined;
      this.prefill = { done, total, secondsLeft };
    } else if (event.type === "reasoning") {
      message.reasoning = (message.reasoning ?? "") + event.text;
    } else if (event.type === "text") {
      message.content += event.text;
    } else {
      Object.assign(message, {
        finish: event.finish,
        tokens: event.tokens,
        seconds: event.seconds,
      });
    }
  }
}
