// Figures and messages, as the page words them.

/** @param {number} value */
export const count = (value) => Math.round(value).toLocaleString("en");

/**
 * Files are in powers of ten, as the hub and most systems show them.
 * @param {number} bytes
 */
export function fileSize(bytes) {
  if (bytes >= 1e9) return `${(bytes / 1e9).toFixed(1)} GB`;
  return bytes >= 1e6 ? `${count(bytes / 1e6)} MB` : `${count(bytes / 1e3)} kB`;
}

/**
 * @param {number} bytes
 * @param {number} decimals Of a GiB.
 */
export function memorySize(bytes, decimals = 2) {
  const mebibytes = bytes / 2 ** 20;
  if (mebibytes >= 1024) return `${Number((mebibytes / 1024).toFixed(decimals))} GiB`;
  return `${mebibytes < 10 ? Number(mebibytes.toFixed(1)) : count(mebibytes)} MiB`;
}

/** @param {number} value */
export const rate = (value) => (value < 100 ? value.toFixed(1) : count(value));

/** @param {number} seconds */
export function timeLeft(seconds) {
  if (seconds < 90) return `${Math.ceil(seconds)} s left`;
  if (seconds < 90 * 60) return `${count(seconds / 60)} min left`;
  return `${(seconds / 3600).toFixed(1)} h left`;
}

/**
 * A model that runs where it lies is known by its path.
 * @param {string} [model]
 */
export const shortName = (model = "") => model.split(/[/\\]/).findLast(Boolean) ?? "";

/** The server's messages name flags, where the page has controls. */
const CONTROLS = /** @type {const} */ ([
  [/--gpu-memory (\d+)MiB/g, "$1 MiB of GPU memory"],
  [/--memory (\d+)MiB/g, "$1 MiB"],
  [/`([^`]*)`/g, "“$1”"],
  [/--device cpu/g, "the CPU"],
  [/--gpu-memory/g, "the GPU memory"],
  [/(a shorter|another) --(context|device)/g, "$1 $2"],
  [/--(memory|context|device)/g, "the $1"],
]);

/** @param {unknown} error */
export function sentence(error) {
  const message = error instanceof Error ? error.message : String(error);
  const text = CONTROLS.reduce((it, [flag, words]) => it.replace(flag, words), message);
  // An id or a file's name keeps its letters.
  return text.replace(/^[a-z](?=[a-z']*[ ,:])/, (letter) => letter.toUpperCase());
}

/** Names a conversation or an image. */
export function newId() {
  const bytes = crypto.getRandomValues(new Uint8Array(12));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}
