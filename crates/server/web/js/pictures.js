// Images that go with a message. The server keeps them beside their conversation.

import { fetchFile } from "./api.js";
import { make } from "./dom.js";
import { newId } from "./format.js";

/**
 * @typedef {object} Picture
 * @property {string} name
 * @property {string} file Names it among its conversation's images.
 */

/** The formats that the server reads. */
const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
/** A larger image is scaled down, since every turn sends it again. */
const MAX_SIDE = 2048;
const MAX_BYTES = 2 ** 21;
const JPEG_QUALITY = 0.9;

/**
 * Each lasts for as long as the page holds its message or its draft.
 * @type {WeakMap<Picture, Promise<Blob | undefined>>}
 */
const blobs = new WeakMap();

/**
 * An SVG file is source code.
 * @param {File} file
 */
export const isImage = ({ type }) => type.startsWith("image/") && type !== "image/svg+xml";

/**
 * @param {ImageBitmap} bitmap
 * @param {string} type
 */
async function scaled(bitmap, type) {
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  const side = (/** @type {number} */ pixels) => Math.max(1, Math.round(pixels * scale));
  const [width, height] = [side(bitmap.width), side(bitmap.height)];
  const canvas = new OffscreenCanvas(width, height);
  const context = canvas.getContext("2d");
  if (!context) throw new Error("the browser has no memory for it. Scale it down.");
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  // A screenshot's text stays sharp as a PNG.
  const png = type === "image/png" && (await canvas.convertToBlob());
  if (png && png.size <= MAX_BYTES) return png;
  return canvas.convertToBlob({ type: "image/jpeg", quality: JPEG_QUALITY });
}

/**
 * @param {File} file
 * @returns {Promise<Picture>}
 */
export async function readPicture(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error("it is damaged, or no image that this browser reads. Use a PNG or a JPEG.");
  });
  const fits = file.size <= MAX_BYTES && Math.max(bitmap.width, bitmap.height) <= MAX_SIDE;
  // A copy, since the file may be changed or removed before it is sent.
  const copy = async () => new Blob([await file.arrayBuffer()], { type: file.type });
  const blob = fits && TYPES.includes(file.type) ? copy() : scaled(bitmap, file.type);
  await blob.finally(() => bitmap.close());
  const picture = { name: file.name, file: newId() };
  blobs.set(picture, blob);
  return picture;
}

/**
 * Its bytes, unless its file is gone.
 * @param {Picture} picture
 * @param {string} id Its conversation's.
 */
export function blobOf(picture, id) {
  const blob = blobs.get(picture) ?? fetchFile(`conversations/${id}/images/${picture.file}`);
  blobs.set(picture, blob);
  // A server that did not answer is asked again the next time.
  blob.catch(() => blobs.delete(picture));
  return blob;
}

/**
 * @param {Picture} picture
 * @param {string} id
 * @returns {Promise<string | undefined>}
 */
export async function dataUrlOf(picture, id) {
  const blob = await blobOf(picture, id);
  if (!blob) return undefined;
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

/**
 * One that is gone shows its name.
 * @param {Picture} picture
 * @param {string} id
 */
export function thumbnail(picture, id) {
  const image = make("img", { className: "thumbnail", alt: picture.name, title: picture.name });
  image.onload = image.onerror = () => URL.revokeObjectURL(image.src);
  blobOf(picture, id).then(
    (blob) => blob && (image.src = URL.createObjectURL(blob)),
    () => {},
  );
  return image;
}
