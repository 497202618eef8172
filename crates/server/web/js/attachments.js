// Text files and images that go with a message.

import { MAX_BYTES } from "./conversations.js";
import { icon, make, tool } from "./dom.js";
import { isImage, readPicture, thumbnail } from "./pictures.js";
import { report } from "./shell.js";

/**
 * @import { Picture } from "./pictures.js"
 *
 * @typedef {{name: string, text: string}} TextFile
 * @typedef {TextFile | Picture} Attachment
 */

/**
 * @param {Attachment} attachment
 * @returns {attachment is Picture}
 */
export const isPicture = (attachment) => "file" in attachment;

/**
 * A message's keys for them.
 * @param {Attachment[]} all
 */
export function sorted(all) {
  const [images, files] = [all.filter(isPicture), all.flatMap((it) => (isPicture(it) ? [] : it))];
  return { ...(images.length > 0 && { images }), ...(files.length > 0 && { files }) };
}

/**
 * A `FileReader` follows a byte order mark, which `File.text` does not.
 * @param {File} file
 * @returns {Promise<string>}
 */
const decode = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result));
    reader.onerror = () => reject(new Error("it cannot be read. Choose a file, not a folder."));
    reader.readAsText(file);
  });

/** @param {File} file */
async function read(file) {
  if (isImage(file)) return readPicture(file);
  if (file.size > MAX_BYTES) throw new Error("a conversation holds 3 MiB. Attach a part of it.");
  const text = await decode(file);
  if (text.includes("\0") || text.includes("\uFFFD")) {
    throw new Error("it is not text in UTF-8. Attach an image, or text that is saved so.");
  }
  return { name: file.name, text: text.replaceAll("\r\n", "\n") };
}

/**
 * Those that can be attached. The others are reported.
 * @param {File[]} files
 * @returns {Promise<Attachment[]>}
 */
export async function readAttachments(files) {
  const outcomes = await Promise.allSettled(files.map(read));
  const faults = outcomes.flatMap((it, at) =>
    it.status === "rejected" ? `“${files[at].name}” was not attached: ${it.reason.message}` : [],
  );
  if (faults.length > 0) report(faults.slice(0, 3).join(" "));
  return outcomes.flatMap((it) => (it.status === "fulfilled" ? it.value : []));
}

/**
 * The files of a message that is being written.
 * @param {Attachment[]} files
 * @param {string} id Its conversation's.
 * @param {(rest: Attachment[]) => void} onRemove
 */
export const chips = (files, id, onRemove) =>
  files.map((file, at) => {
    const { name } = file;
    const remove = tool("close", `Remove ${name}`, () => onRemove(files.toSpliced(at, 1)));
    remove.type = "button";
    return make(
      "li",
      {},
      isPicture(file) ? thumbnail(file, id) : icon("clip"),
      make("span", { title: name }, name),
      remove,
    );
  });

/**
 * A file of a message that has been sent.
 * @param {TextFile} file
 */
export const fold = ({ name, text }) =>
  make(
    "details",
    { className: "file" },
    make("summary", {}, icon("clip"), make("span", {}, name)),
    make("pre", { tabIndex: 0 }, text),
  );
