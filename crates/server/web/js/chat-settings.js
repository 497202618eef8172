// The dialog for a conversation's system prompt and sampling.

import { ask, find } from "./dom.js";
import { server } from "./live.js";

/** @import { Settings } from "./conversations.js" */

/**
 * @param {Settings} settings
 * @returns {Promise<Settings | undefined>} Nothing if it was cancelled.
 */
export async function editSettings(settings) {
  const dialog = find("#settings", HTMLDialogElement);
  const system = find("#settings [name=system]", HTMLTextAreaElement);
  const think = find("#settings [name=think]", HTMLSelectElement);
  const numbers = [...dialog.querySelectorAll("input")];
  const defaults = server.live.loaded?.sampling ?? {};

  system.value = settings.system;
  think.value = String(settings.think ?? "");
  for (const field of numbers) {
    field.value = String(settings.sampling[field.name] ?? "");
    field.placeholder = String(Number(defaults[field.name]?.toPrecision(4)) || "");
  }
  if ((await ask(dialog)) !== "save") return undefined;

  const given = numbers.filter((field) => field.value !== "");
  return {
    system: system.value.trim(),
    sampling: Object.fromEntries(given.map((field) => [field.name, field.valueAsNumber])),
    think: think.value === "" ? undefined : think.value === "true",
  };
}
