// A message of the user's, and its editor.

import { chips, fold } from "./attachments.js";
import { isBlank, sends } from "./composer.js";
import { copier, fill, hint, make, tool } from "./dom.js";
import { dropDraft, keepDraft, readDraft } from "./drafts.js";
import { thumbnail } from "./pictures.js";
import { textOf } from "./turns.js";

/**
 * @import { Attachment } from "./attachments.js"
 * @import { Message } from "./conversations.js"
 * @import { Draft } from "./drafts.js"
 */

export class Question {
  element = make("article", { className: "message user", ariaLabel: "You" });
  #field = make("textarea", { ariaLabel: "Your message", rows: 4 });
  #chips = make("ul", { className: "chips" });
  #submit = make("button", { className: "primary" }, "Send");
  #edit = tool("edit", "Edit", () => this.#beginEdit());
  #editor = make(
    "form",
    { className: "editor" },
    this.#chips,
    this.#field,
    hint("Sending replaces what follows."),
    make("button", { type: "button", onclick: () => this.#cancel() }, "Cancel"),
    this.#submit,
  );
  /** @type {Attachment[]} */
  #files = [];

  /**
   * @param {Message} message
   * @param {() => string} id Its conversation's.
   * @param {() => string} draftName
   * @param {(draft: Draft) => void} resend
   */
  constructor(message, id, draftName, resend) {
    this.id = id;
    this.message = message;
    this.draftName = draftName;
    this.#editor.onsubmit = (event) => {
      event.preventDefault();
      if (!isBlank(this.#draft)) resend(this.#draft);
    };
    this.#editor.onkeydown = ({ key, isComposing }) => {
      if (key === "Escape" && !isComposing) this.#cancel();
    };
    this.#field.oninput = () => keepDraft(draftName(), this.#draft);
    this.#field.onkeydown = (event) => {
      if (!sends(event)) return;
      event.preventDefault();
      this.#submit.click();
    };
    const unfinished = readDraft(draftName());
    if (unfinished) this.#showEditor(unfinished);
    else this.#showText();
  }

  /** @param {{canSend: boolean}} situation */
  update({ canSend }) {
    this.#edit.disabled = this.#submit.disabled = !canSend;
  }

  /** @returns {Draft} */
  get #draft() {
    return { content: this.#field.value, files: this.#files };
  }

  #showText() {
    const { content, files = [], images = [] } = this.message;
    const thumbnails = images.map((it) => thumbnail(it, this.id()));
    const copy = copier("Copy", () => textOf(this.message));
    fill(
      this.element,
      images.length > 0 && make("div", { className: "pictures" }, ...thumbnails),
      ...files.map(fold),
      content && make("div", { className: "bubble", dir: "auto" }, content),
      make("div", { className: "tools" }, copy, this.#edit),
    );
  }

  /** @param {Draft} draft */
  #showEditor({ content, files }) {
    [this.#field.value, this.#files] = [content, files];
    const remove = (/** @type {Attachment[]} */ rest) => {
      this.#showEditor({ ...this.#draft, files: rest });
      keepDraft(this.draftName(), this.#draft);
      this.#field.focus();
    };
    fill(this.#chips, ...chips(files, this.id(), remove));
    fill(this.element, this.#editor);
  }

  #beginEdit() {
    const { content, files = [], images = [] } = this.message;
    this.#showEditor({ content, files: [...images, ...files] });
    this.#field.focus();
  }

  #cancel() {
    dropDraft(this.draftName());
    this.#showText();
    this.#edit.focus();
  }
}
