// One message of a conversation, as it is shown.

import { sends } from "./composer.js";
import { copier, fill, hint, make, problem, redraw, spinner, tool, write } from "./dom.js";
import { count, rate, shortName, timeLeft } from "./format.js";
import { server } from "./live.js";
import { Markdown } from "./markdown.js";
import { openPlanner } from "./planner.js";

/**
 * @import { Answer } from "./answer.js"
 * @import { Message } from "./conversations.js"
 *
 * @typedef {object} Situation
 * @property {boolean} canSend
 * @property {boolean} isLast
 * @property {Answer} [answer] If it is writing this message.
 */

export class Question {
  element = make("article", { className: "message user", ariaLabel: "You" });

  /**
   * @param {Message} message
   * @param {(text: string) => void} resend
   */
  constructor(message, resend) {
    this.message = message;
    this.field = make("textarea", { ariaLabel: "Your message", rows: 4, required: true });
    this.submit = make("button", { className: "primary" }, "Send");
    this.edit = tool("edit", "Edit", () => this.#showEditor());
    const warning = hint("Sending replaces what follows.");
    const cancel = make("button", { type: "button", onclick: () => this.#cancel() }, "Cancel");
    this.editor = make("form", { className: "editor" }, this.field, warning, cancel, this.submit);
    this.editor.onsubmit = (event) => {
      event.preventDefault();
      if (this.field.value.trim()) resend(this.field.value);
    };
    this.field.onkeydown = (event) => {
      if (event.key === "Escape") this.#cancel();
      if (!sends(event)) return;
      event.preventDefault();
      this.submit.click();
    };
    this.#showText();
  }

  /** @param {Situation} situation */
  update({ canSend }) {
    this.edit.disabled = this.submit.disabled = !canSend;
  }

  #showText() {
    const { content } = this.message;
    const tools = make(
      "div",
      { className: "tools" },
      copier("Copy", () => content),
      this.edit,
    );
    fill(this.element, make("div", { className: "bubble", dir: "auto" }, content), tools);
  }

  #showEditor() {
    this.field.value = this.message.content;
    fill(this.element, this.editor);
    this.field.focus();
  }

  #cancel() {
    this.#showText();
    this.edit.focus();
  }
}

export class Reply {
  #markdown = new Markdown();
  #summary = make("summary");
  #thought = make("div", { dir: "auto" });
  #reasoning = make("details", {}, this.#summary, this.#thought);
  #status = make("span");
  #progress = make("progress", { ariaLabel: "Reading the prompt" });
  #waiting = make("div", { className: "waiting" }, hint(spinner(), this.#status), this.#progress);
  #trouble = make("div");
  #tools = make("div", { className: "tools" });

  /**
   * @param {Message} message
   * @param {() => void} regenerate
   */
  constructor(message, regenerate) {
    this.message = message;
    this.regenerate = regenerate;
    this.#markdown.element.dir = "auto";
    const parts = [
      this.#waiting,
      this.#reasoning,
      this.#markdown.element,
      this.#trouble,
      this.#tools,
    ];
    this.element = make("article", { className: "message reply", ariaLabel: "Answer" }, ...parts);
  }

  /** @param {Situation} situation */
  update({ canSend, isLast, answer }) {
    const { content, reasoning = "" } = this.message;
    const isThinking = answer !== undefined && !content;
    this.element.ariaBusy = String(answer !== undefined);
    this.#waiting.hidden = !isThinking || reasoning !== "";
    if (answer && !this.#waiting.hidden) this.#showWait(answer);

    this.#reasoning.hidden = !reasoning;
    this.#reasoning.classList.toggle("thinking", isThinking);
    write(this.#summary, isThinking ? "Thinking" : "Reasoning");
    write(this.#thought, reasoning.trim());
    this.#markdown.show(content);

    const canRepeat = canSend && isLast;
    this.#tools.hidden = answer !== undefined;
    if (!answer) {
      redraw(this.#trouble, canRepeat, () => [this.#describeTrouble(canRepeat)]);
      redraw(this.#tools, canRepeat, () => [
        content && copier("Copy", () => content),
        canRepeat && tool("again", "Regenerate", this.regenerate),
        hint(this.#describe()),
      ]);
    }
    this.#trouble.hidden = !this.#trouble.firstChild;
  }

  /** @param {Answer} answer */
  #showWait({ prefill }) {
    const { done = 0, total = 1, secondsLeft = 0 } = prefill ?? {};
    const left = secondsLeft > 0 ? `, about ${timeLeft(secondsLeft)}` : "";
    const reading = `Reading the prompt: ${count(done)} of ${count(total)} tokens${left}`;
    write(this.#status, prefill ? reading : "Waiting for the model");
    Object.assign(this.#progress, { max: total, value: done });
  }

  #describe() {
    const { model, finish, tokens = 0, seconds = 0 } = this.message;
    const facts = [
      shortName(model),
      tokens > 0 && `${count(tokens)} tokens`,
      seconds > 0 && `${rate((tokens - 1) / seconds)} tokens/s`,
      finish === "stopped" && "Stopped",
      finish === "length" && "Cut at the longest answer that the settings allow",
    ];
    return facts.filter(Boolean).join(" · ");
  }

  /** @param {boolean} canRepeat */
  #describeTrouble(canRepeat) {
    const { finish, error = "" } = this.message;
    const onclick = () => openPlanner(server.live.model ?? "");
    const raise = canRepeat && make("button", { onclick }, "Raise the context");
    if (finish === "too_long") return problem("That message is too long for the context.", raise);
    if (finish === "context") return problem("The answer filled the context.", raise);
    const retry = canRepeat && make("button", { onclick: this.regenerate }, "Try again");
    return finish === "error" && problem(error, retry);
  }
}
