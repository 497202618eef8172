// Shows Markdown. The server parses it into steps, and only the tags below are ever made of them.

import { call } from "./api.js";
import { copier, make } from "./dom.js";

/** @typedef {string | [tag: string, detail?: string] | null} Step */

const TAGS = /^(p|h[1-6]|blockquote|ul|ol|li|table|tr|th|td|em|strong|del|code|br|hr)$/;
/** Between two redraws of an answer that is growing. */
const PAUSE_MILLISECONDS = 80;

/**
 * @param {string} tag
 * @param {string} detail
 * @returns {[outer: HTMLElement, inner: HTMLElement]}
 */
function open(tag, detail) {
  if (tag === "pre") {
    const code = make("pre", { tabIndex: 0 });
    const copy = copier("Copy code", () => code.textContent.replace(/\n$/, ""));
    const caption = make("figcaption", {}, make("span", {}, detail.slice(0, 30)), copy);
    return [make("figure", {}, caption, code), code];
  }
  let element = document.createElement(TAGS.test(tag) ? tag : "span");
  if (tag === "a" && /^https?:\/\//.test(detail)) {
    element = make("a", { href: detail, title: detail, target: "_blank", rel: "noreferrer" });
  } else if (tag === "ol") {
    element.setAttribute("start", detail);
  } else if (detail) {
    element.className = detail;
  }
  return [element, element];
}

/** @param {Step[]} steps */
function build(steps) {
  const root = make("div");
  /** @type {HTMLElement[]} */
  const stack = [root];
  for (const step of steps) {
    const parent = stack[stack.length - 1];
    if (step === null) {
      stack.pop();
    } else if (typeof step === "string") {
      parent.append(step);
    } else {
      const [outer, inner] = open(step[0], step[1] ?? "");
      parent.append(outer);
      stack.push(inner);
    }
  }
  return root.children[0];
}

export class Markdown {
  element = make("div", { className: "markdown" });
  #wanted = "";
  #isDrawing = false;
  /** @type {string[]} */
  #blocks = [];

  /** @param {string} text */
  async show(text) {
    const isNew = text !== this.#wanted;
    this.#wanted = text;
    if (!isNew || this.#isDrawing) return;
    this.#isDrawing = true;
    for (let shown; shown !== this.#wanted;) {
      shown = this.#wanted;
      const plain = [[["p", "plain"], shown, null]];
      this.#draw(await call("POST", "markdown", { text: shown }).catch(() => plain));
      await new Promise((resolve) => setTimeout(resolve, PAUSE_MILLISECONDS));
    }
    this.#isDrawing = false;
  }

  /**
   * Keeps the blocks that have not changed, and so any selection in them.
   * @param {Step[][]} blocks
   */
  #draw(blocks) {
    const keys = blocks.map((steps) => JSON.stringify(steps));
    const changed = keys.findIndex((key, at) => key !== this.#blocks[at]);
    const kept = changed < 0 ? keys.length : changed;
    [...this.element.children].slice(kept).forEach((block) => block.remove());
    this.element.append(...blocks.slice(kept).map(build));
    this.#blocks = keys;
  }
}
