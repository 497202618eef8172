// One model in the list: what it is, whether it fits, and what can be done with it.

import {
  confirmDeletion,
  fill,
  hint,
  icon,
  make,
  problem,
  redraw,
  spinner,
  tool,
  write,
} from "./dom.js";
import { fileSize, memorySize, sentence, shortName, timeLeft } from "./format.js";
import { command, isDownloading, isInstalled, needsRepair, server } from "./live.js";
import { openPlanner } from "./planner.js";

/** @import { Catalog, Download, Model } from "./live.js" */

/** The stretch over which a download's speed is taken. */
const SPEED_MILLISECONDS = 8000;
const STAGES = {
  queued: "Waiting for the download before it",
  starting: "Starting",
  waiting: "Waiting for another program that is downloading it",
  checking: "Checking what is already here",
  fetching: "Downloading",
  retrying: "The connection failed. Trying again",
  paused: "Paused",
  failed: "Stopped",
  refused: "Refused",
};

/**
 * @param {Model} model
 * @param {Catalog} catalog
 * @returns {[text: string, tone?: string][]}
 */
function factsOf(model, { budget_bytes: budget, free_disk_bytes: free }) {
  const { bytes, download_bytes: download, least_memory_bytes: least } = model;
  const size = bytes ?? download ?? 0;
  /** @type {[string, string?][]} */
  const facts = size ? [[`${fileSize(size)} ${bytes ? "on disk" : "download"}`]] : [];
  if (model.embeds) facts.push(["Makes embeddings for other programs, and cannot chat"]);
  const about = model.is_least_exact ? "" : "about ";
  if (least && least > budget) {
    facts.push([`Does not fit: it needs ${about}${memorySize(least)} of memory`, "short"]);
  } else if (least) {
    const fit = size + least <= budget ? "Fits in memory whole" : "Fits, streaming from disk";
    facts.push([`Runs from ${about}${memorySize(least)}`], [fit, "good"]);
    const speed = model.tokens_per_second;
    if (speed) facts.push([`Estimated ${speed.toFixed(speed < 2 ? 1 : 0)} tokens a second`]);
  }
  if (!bytes && !model.download && free !== null && size > free) {
    facts.push([`${fileSize(size - free)} more than the disk has free`, "short"]);
  }
  return facts;
}

export class Card {
  #about = make("div", { className: "about" });
  #actions = make("div", { className: "actions" });
  #status = make("div", { className: "status" });
  #progress = make("progress", { ariaLabel: "Download" });
  #stage = hint();
  /** @type {{time: number, bytes: number}[]} */
  #samples = [];
  element = make("li", { className: "card" }, this.#about, this.#actions, this.#status);

  /**
   * @param {Model} model
   * @param {Catalog} catalog
   * @param {boolean} isSuggested
   */
  update(model, catalog, isSuggested) {
    const { name } = model;
    // A repair that is paused leaves nothing to show.
    const download =
      isInstalled(model) && model.download?.stage === "paused" ? null : model.download;
    const phase = server.live.model === name ? server.live.phase : "idle";
    const badge = phase === "ready" ? "Loaded" : isSuggested && "Quickest to try";
    const [facts, summary] = [
      factsOf(model, catalog),
      model.program
        ? `${name}, in the folder of ${model.program}`
        : model.is_file
          ? name
          : (model.summary ?? model.source),
    ];
    this.element.ariaLabel = name;
    this.element.classList.toggle("loaded", phase === "ready");
    redraw(this.#about, [badge, facts, summary], () => [
      make("h2", {}, shortName(name), badge && make("span", { className: "badge" }, badge)),
      summary && make("p", { className: "summary" }, summary),
      make(
        "p",
        { className: "facts" },
        ...facts.map(([text, tone = ""]) => make("span", { className: tone }, text)),
      ),
    ]);

    const state = [
      phase,
      isInstalled(model),
      isDownloading(model),
      download?.stage === "refused",
      Boolean(download),
      server.live.is_damaged,
      model.error,
      isSuggested,
    ];
    redraw(this.#actions, state, () => actionsOf(model, phase, isSuggested));
    const error = download?.error ?? model.error ?? (phase === "failed" && server.live.error);
    redraw(this.#status, [error, Boolean(download), phase], () => [
      ...(download && !download.error ? [this.#progress, this.#stage] : []),
      error && problem(sentence(error)),
      phase === "loading" && make("div", { className: "notice" }, spinner(), "Loading"),
    ]);
    if (download) this.#showProgress(download);
  }

  /** @param {Download} download */
  #showProgress({ stage, done_bytes: bytes, total_bytes: total }) {
    const time = performance.now();
    const recent = this.#samples.filter((sample) => time - sample.time < SPEED_MILLISECONDS);
    this.#samples = stage === "fetching" ? [...recent, { time, bytes }] : [];
    const [first = { time, bytes }] = this.#samples;
    const speed =
      time - first.time > 1000 ? (1000 * (bytes - first.bytes)) / (time - first.time) : 0;
    const words = [
      STAGES[stage],
      total > 0 && `${fileSize(bytes)} of ${fileSize(total)}`,
      speed > 0 && `${fileSize(speed)}/s · ${timeLeft((total - bytes) / speed)}`,
    ];
    write(this.#stage, words.filter(Boolean).join(" · "));
    Object.assign(this.#progress, { max: total || 1, value: bytes });
  }
}

/**
 * @param {Model} model
 * @param {string} phase
 * @param {boolean} isSuggested
 */
function actionsOf(model, phase, isSuggested) {
  const { name } = model;
  /**
   * @param {Parameters<typeof command>[0]} what
   * @param {string} className
   * @param {import("./dom.js").Child[]} label
   */
  const button = (what, className, ...label) =>
    make("button", { className, onclick: () => command(what, name) }, ...label);
  const discard = tool("trash", "Delete", async () => {
    const text = "Its files are removed from the disk. Your conversations stay.";
    if (!(await confirmDeletion(`Delete ${name}?`, text))) return;
    // It may have to wait for the model to unload, or for a silent hub.
    fill(Object.assign(discard, { disabled: true }), spinner());
    await command("remove", name).finally(() => {
      fill(Object.assign(discard, { disabled: false }), icon("trash"));
    });
  });

  if (isDownloading(model)) return [button("pause", "", icon("pause"), "Pause"), discard];
  if (model.error) return [discard];
  if (!isInstalled(model)) {
    if (model.download?.stage === "refused") return [button("remove", "", "Dismiss")];
    const [style, label] = [
      isSuggested || model.download ? "primary" : "",
      model.download ? "Resume" : "Download",
    ];
    return [button("download", style, icon("download"), label), model.download && discard];
  }
  if (phase === "failed" && needsRepair()) {
    return [button("repair", "primary", icon("again"), "Repair"), discard];
  }
  return [
    phase === "ready" && make("a", { className: "button primary", href: "#new" }, "Chat"),
    phase === "ready" || phase === "loading"
      ? button("unload", "", "Unload")
      : !model.embeds && button("load", "primary", "Load"),
    !model.embeds && tool("sliders", "Memory, context and device", () => openPlanner(name)),
    !model.is_file && tool("check", "Check and repair", () => command("repair", name)),
    !model.is_file && discard,
  ];
}
