// Builds elements. Strings only ever become text.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<Omit<HTMLElementTagNameMap[Tag], "style">>} [properties]
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  fill(element, ...children);
  return element;
}

/**
 * Replaces an element's children with those that are there.
 * @param {Element} element
 * @param {Child[]} children
 */
export function fill(element, ...children) {
  element.replaceChildren(...children.flatMap((child) => child || []));
}

/**
 * @template {Element} [Kind=HTMLElement]
 * @param {string} selector
 * @param {new () => Kind} [kind]
 * @returns {Kind}
 */
export function find(selector, kind) {
  const element = document.querySelector(selector);
  if (!(element instanceof (kind ?? HTMLElement))) throw new Error(`The page has no ${selector}.`);
  return /** @type {Kind} */ (element);
}

/** @type {WeakMap<Element, string>} */
const drawn = new WeakMap();

/**
 * Redraws an element only when what it shows has changed, so that clicks, selections and the focus
 * outlast a poll.
 * @param {Element} element
 * @param {unknown} facts
 * @param {() => Child[]} draw
 */
export function redraw(element, facts, draw) {
  const key = JSON.stringify(facts);
  if (drawn.get(element) === key) return;
  drawn.set(element, key);
  const hadFocus = element.contains(document.activeElement);
  fill(element, ...draw());
  const control = hadFocus && element.querySelector("button:enabled, a");
  if (control instanceof HTMLElement) control.focus();
}

/**
 * Gives an element these children. Those that keep their order are not moved, which would take
 * their focus.
 * @param {Element} parent
 * @param {Element[]} children
 */
export function arrange(parent, children) {
  const wanted = new Set(children);
  [...parent.children].filter((child) => !wanted.has(child)).forEach((child) => child.remove());
  children.forEach((child, at) => {
    if (parent.children[at] !== child) parent.insertBefore(child, parent.children[at] ?? null);
  });
}

/** A phone's keyboard covers half the page, and has no Shift-Enter. */
export const hasKeyboard = () => !matchMedia("(pointer: coarse)").matches;

/**
 * @param {Element} element
 * @param {string} text
 */
export function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** @param {string} name */
export function icon(name) {
  const [svg, use] = ["svg", "use"].map((tag) =>
    document.createElementNS("http://www.w3.org/2000/svg", tag),
  );
  svg.classList.add("icon");
  svg.ariaHidden = "true";
  use.setAttribute("href", `#icon-${name}`);
  svg.append(use);
  return svg;
}

export const spinner = () => make("i", { className: "spinner" });

/** @param {Child[]} children */
export const hint = (...children) => make("p", { className: "hint" }, ...children);

/**
 * @param {string} text
 * @param {Child[]} actions
 */
export const problem = (text, ...actions) =>
  make("div", { className: "notice bad" }, icon("alert"), make("span", {}, text), ...actions);

/**
 * A button that shows only an icon.
 * @param {string} name
 * @param {string} label
 * @param {() => unknown} onclick
 */
export const tool = (name, label, onclick) =>
  make("button", { className: "plain", title: label, ariaLabel: label, onclick }, icon(name));

/**
 * @param {string} label
 * @param {() => string} text
 */
export function copier(label, text) {
  const button = tool("copy", label, async () => {
    await copy(text());
    fill(button, icon("check"));
    announce("Copied.");
    setTimeout(() => fill(button, icon("copy")), 1500);
  });
  return button;
}

/** @param {string} text */
async function copy(text) {
  if (window.isSecureContext) return navigator.clipboard.writeText(text);
  // A server on another machine, over plain HTTP, has only the old way.
  const focused = document.activeElement;
  const field = document.body.appendChild(make("textarea", { className: "unseen", value: text }));
  field.select();
  document.execCommand("copy");
  field.remove();
  if (focused instanceof HTMLElement) focused.focus();
}

/**
 * Tells a screen reader.
 * @param {string} text
 */
export function announce(text) {
  find("#spoken").textContent = text;
}

/**
 * Shows a dialog, and returns the value of the button that closed it.
 * @param {HTMLDialogElement} dialog
 * @returns {Promise<string>}
 */
export function ask(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true });
  });
}

/**
 * @param {string} title
 * @param {string} text
 */
export async function confirmDeletion(title, text) {
  write(find("#confirm-title"), title);
  write(find("#confirm-text"), text);
  return (await ask(find("#confirm", HTMLDialogElement))) === "yes";
}
