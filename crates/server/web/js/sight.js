// What stands between images and a model that cannot see them yet.

import { find, make, problem, redraw, write } from "./dom.js";
import { fileSize, sentence, shortName } from "./format.js";
import { command, isDownloading, server } from "./live.js";

const element = find("#sight");
const progress = make("progress", { ariaLabel: "Download of the image encoder" });
const stage = make("span");

/** @param {import("./dom.js").Child[]} children */
const notice = (...children) => make("div", { className: "notice" }, ...children);

/**
 * Tells whether the message can be sent, and if not, shows why.
 * @param {{inDraft: boolean, inMessages: boolean}} images
 */
export function drawSight({ inDraft, inMessages }) {
  const { model: name = "", loaded } = server.live;
  const sight = loaded?.plan.vision;
  const model = server.catalog?.models.find((it) => it.name === name);
  const download = model?.download?.is_vision ? model.download : undefined;
  const isFetching = Boolean(model && download && isDownloading(model));
  // A model that reads only text is told that an earlier image was left out.
  const isBlocked =
    (sight === "blind" && inDraft) || (sight === "not_installed" && (inDraft || inMessages));

  const { done_bytes: done = 0, total_bytes: total = 0, error } = download ?? {};
  const amount = total > 0 ? `: ${fileSize(done)} of ${fileSize(total)}` : "";
  write(stage, `Downloading the image encoder${amount}`);
  Object.assign(progress, { max: total || 1, value: done });
  redraw(element, [isBlocked, isFetching, sight, name, error, model?.is_file], () => {
    const fetcher = (/** @type {string} */ label) =>
      make("button", { onclick: () => command("add-vision", name) }, label);
    if (isFetching) {
      const cancel = make("button", { onclick: () => command("pause", name) }, "Cancel");
      return [notice(stage, cancel, progress)];
    }
    if (!isBlocked) return [];
    if (sight === "blind") {
      return [
        problem(`${shortName(name)} reads only text. Remove the image, or load another model.`),
      ];
    }
    if (error) return [problem(sentence(error), fetcher("Try again"))];
    const lack = `${shortName(name)} needs its image encoder to see images.`;
    if (model?.is_file)
      return [problem(`${lack} Put its mmproj file beside it, and load it again.`)];
    const size = model?.vision_bytes ? ` That is ${fileSize(model.vision_bytes)}.` : "";
    return [notice(make("span", {}, lack + size), fetcher("Download it"))];
  });
  return !isBlocked;
}
