// What the server is doing. It is polled: a stream in each tab would use up a browser's six
// connections.

import { call } from "./api.js";
import { ask, find } from "./dom.js";
import { sentence } from "./format.js";

/**
 * @typedef {object} Parts
 * @property {number} dense_bytes
 * @property {number} expert_bytes
 * @property {number} kv_bytes
 * @property {number} scratch_bytes
 * @property {number} tokenizer_bytes
 * @property {number} program_bytes
 * @property {number} unused_bytes
 *
 * @typedef {object} Budget
 * @property {number} budget_bytes
 * @property {number} least_budget_bytes
 * @property {number} expert_slots
 * @property {Parts} parts
 *
 * @typedef {Budget & {
 *   device: string, passed_over: string[], context: number, experts: number,
 *   least_load_bytes: number, vision: "blind" | "not_installed" | "not_loaded" | "loaded",
 *   streamed_dense_bytes: number, gpu: Budget | null
 * }} Plan
 *
 * @typedef {Pick<Budget, "parts" | "expert_slots">} Usage
 *
 * @typedef {object} Activity
 * @property {boolean} busy
 * @property {number | null} tokens_per_second
 * @property {number | null} hit_rate
 * @property {number | null} read_bytes_per_second
 * @property {number} residents
 * @property {string[]} map A line for each layer, with a character for each expert.
 *
 * @typedef {object} Live
 * @property {"idle" | "loading" | "ready" | "failed"} phase
 * @property {string} [model]
 * @property {string} [error]
 * @property {boolean} [is_damaged]
 * @property {{plan: Plan, usage: Usage, sampling: Record<string, number | null>, activity: Activity}} [loaded]
 *
 * @typedef {object} Download
 * @property {"queued" | "starting" | "waiting" | "checking" | "fetching" | "retrying" | "paused" | "failed" | "refused"} stage
 * @property {number} done_bytes
 * @property {number} total_bytes
 * @property {boolean} is_vision It adds the image encoder to an installed model.
 * @property {string | null} error
 *
 * @typedef {object} Model
 * @property {string} name
 * @property {string | null} summary
 * @property {string | null} source
 * @property {number | null} download_bytes
 * @property {number | null} least_memory_bytes
 * @property {boolean} is_least_exact Otherwise it is the catalog's estimate.
 * @property {number | null} tokens_per_second An estimate for the CPU.
 * @property {number | null} bytes Once it is installed.
 * @property {boolean} is_file It runs where it lies.
 * @property {boolean} embeds It makes embeddings, and cannot chat.
 * @property {number | null} vision_bytes The download of its image encoder, if the catalog knows.
 * @property {string | null} program The other program that downloaded it.
 * @property {string | null} error Why its install cannot be read.
 * @property {Download | null} download
 *
 * @typedef {object} Catalog
 * @property {Model[]} models
 * @property {number} memory_bytes
 * @property {number} budget_bytes
 * @property {number | null} free_disk_bytes
 * @property {string} home
 * @property {string | null} settings_error
 */

export const server = {
  /** @type {Live} */
  live: { phase: "idle" },
  /** @type {Catalog | undefined} */
  catalog: undefined,
  /** Why the last poll failed, if it did. */
  failure: "",
};

/** @type {(() => void)[]} */
const watchers = [];
let catalogDue = 0;
let isHurried = false;
let wake = () => {};

/** @param {() => void} watcher Called after each poll. */
export function watch(watcher) {
  watchers.push(watcher);
}

/** Polls at once, because something has just been done. */
export function refresh() {
  isHurried = true;
  wake();
}

/** Whether the loaded model may go. If it is at work, for any tab or client, the user is asked. */
async function mayUnload() {
  /** @type {Live} */
  const { loaded } = await call("GET", "live");
  return !loaded?.activity.busy || (await ask(find("#interrupt", HTMLDialogElement))) === "yes";
}

/**
 * Gives the server a command about a model.
 * @param {"download" | "add-vision" | "repair" | "pause" | "remove" | "load" | "unload"} name
 * @param {string} [model]
 * @param {unknown} [choice]
 */
export async function command(name, model, choice) {
  const unloads =
    name === "repair" ? model === server.live.model : ["load", "unload"].includes(name);
  if (unloads && !(await mayUnload())) return undefined;
  return call("POST", name, { model, choice }).finally(refresh);
}

/** @param {Model} model */
export const isInstalled = (model) => model.bytes !== null || model.is_file;

/** Whether the model that did not load is an install that is damaged. */
export function needsRepair() {
  const model = server.catalog?.models.find(({ name }) => name === server.live.model);
  return Boolean(server.live.is_damaged) && model?.is_file === false;
}

/** @param {Model} model */
export const isDownloading = ({ download }) =>
  download !== null && !["paused", "failed", "refused"].includes(download.stage);

async function poll() {
  const [wasHurried, earlier] = [isHurried, server.live];
  isHurried = false;
  /** @type {Live} */
  const live = await call("GET", "live");
  if (wasHurried || live.phase !== earlier.phase || Date.now() >= catalogDue) {
    server.catalog = await call("GET", "models");
    catalogDue = Date.now() + (server.catalog?.models.some(isDownloading) ? 300 : 10_000);
  }
  server.live = live;
}

function pause() {
  if (isHurried) return 0;
  if (document.hidden || server.failure) return 2000;
  if (server.live.loaded?.activity.busy) return 200;
  return server.live.phase === "loading" || server.catalog?.models.some(isDownloading) ? 400 : 1000;
}

export async function keepPolling() {
  document.addEventListener("visibilitychange", refresh);
  for (;;) {
    server.failure = await poll().then(() => "", sentence);
    // One that throws must not end the polling.
    watchers.forEach((watcher) => queueMicrotask(watcher));
    await new Promise((resolve) => {
      wake = () => resolve(undefined);
      setTimeout(resolve, pause());
    });
  }
}
