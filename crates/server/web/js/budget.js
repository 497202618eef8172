// A plan, as a bar of where the memory goes.

import { hint, make } from "./dom.js";
import { count, memorySize } from "./format.js";

/** @import { Budget, Plan } from "./live.js" */

/**
 * @param {Plan} plan
 * @param {Budget} budget
 */
function partsOf(plan, { parts, expert_slots }) {
  const rest = parts.scratch_bytes + parts.tokenizer_bytes + parts.program_bytes;
  const experts = `${count(expert_slots)} of ${count(plan.experts)}`;
  return [
    { tone: "dense", name: "Shared weights", bytes: parts.dense_bytes },
    { tone: "experts", name: "Expert cache", bytes: parts.expert_bytes, detail: experts },
    {
      tone: "kv",
      name: "KV cache",
      bytes: parts.kv_bytes,
      detail: `${count(plan.context)} tokens`,
    },
    { tone: "rest", name: "Scratch and program", bytes: rest },
    { tone: "unused", name: "Unused", bytes: parts.unused_bytes },
  ];
}

/**
 * @param {string} title
 * @param {ReturnType<typeof partsOf>} parts
 * @param {ReturnType<typeof partsOf>} [before]
 */
function figure(title, parts, before) {
  /** @param {typeof parts} all */
  const total = (all) => memorySize(all.reduce((sum, part) => sum + part.bytes, 0));
  const segments = parts
    .filter((part) => part.bytes > 0)
    .map(({ tone, name, bytes }) => {
      const segment = make("i", { className: tone, title: name });
      segment.style.flexGrow = String(bytes);
      return segment;
    });
  const rows = parts.map(({ tone, name, bytes, detail }, at) => {
    const swatch = make("i", { className: `swatch ${tone}` });
    const label = make("th", { scope: "row" }, swatch, name, detail && make("small", {}, detail));
    const earlier = before && make("td", { className: "before" }, memorySize(before[at].bytes));
    const row = make("tr", {}, label, earlier, make("td", {}, memorySize(bytes)));
    return bytes + (before?.[at].bytes ?? 0) > 0 && row;
  });
  const columns = ["", "Now", "New"].map((name) => make("th", { scope: "col" }, name));
  const size =
    before && total(before) !== total(parts) ? `${total(before)} → ${total(parts)}` : total(parts);
  return make(
    "div",
    { className: "budget" },
    make("div", { className: "heading" }, make("h3", {}, title), make("span", {}, size)),
    make("div", { className: "bar", ariaHidden: "true" }, ...segments),
    make(
      "table",
      {},
      before && make("thead", {}, make("tr", {}, ...columns)),
      make("tbody", {}, ...rows),
    ),
  );
}

/**
 * @param {Plan} plan
 * @param {Plan} [before] One to compare it with.
 */
export function budgets(plan, before) {
  const { gpu, streamed_dense_bytes: streamed } = plan;
  const earlierGpu = before?.gpu ? partsOf(before, before.gpu) : undefined;
  return [
    gpu && figure("GPU memory", partsOf(plan, gpu), earlierGpu),
    figure("Memory", partsOf(plan, plan), before && partsOf(before, before)),
    streamed > 0 &&
      hint(
        `${memorySize(streamed)} of shared weights do not fit, and are fetched for every token.`,
      ),
  ];
}
