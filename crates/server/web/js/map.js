// The map of experts: a row for each layer, and a cell for each expert.

import { find, write } from "./dom.js";
import { count } from "./format.js";

/** By the server's character, the swatch of the legend that has its colour. */
const TONES = { H: "hit", R: "read", o: "resident", b: "backed", ".": "absent" };

const canvas = find("#map", HTMLCanvasElement);
let drawn = "";

/** @param {import("./live.js").Activity} activity */
export function drawMap({ map: layers, residents }) {
  const all = layers.join("");
  find("#map-figure").hidden = !all;
  find("#map-backed").hidden = !all.includes("b");
  const summary = all
    ? `${count(residents)} of ${count(all.length)} resident`
    : "This model is dense, and has none";
  write(find("#map-summary"), summary);
  canvas.ariaLabel = `Map of experts: ${summary}`;

  const colours = Object.entries(TONES).map(([symbol, tone]) => {
    return [symbol, getComputedStyle(find(`#map-figure .${tone}`)).backgroundColor];
  });
  const width = Math.round(canvas.clientWidth * devicePixelRatio);
  const facts = String([all, colours, width]);
  if (!all || width === 0 || facts === drawn) return;
  drawn = facts;

  const columns = Math.max(...layers.map((layer) => layer.length));
  const across = width / columns;
  const down = Math.round(Math.min(Math.max(across, 6 * devicePixelRatio), 12 * devicePixelRatio));
  const gap = Math.round(devicePixelRatio);
  // Cells of a few pixels have none to spare for a gap.
  const sideGap = across >= 4 * gap ? gap : 0;
  Object.assign(canvas, { width, height: down * layers.length });
  write(find("#map-axes"), `${layers.length} layers down, ${columns} experts across`);

  const context = canvas.getContext("2d");
  if (!context) return;
  const colourOf = Object.fromEntries(colours);
  layers.forEach((layer, row) => {
    [...layer].forEach((symbol, column) => {
      const [left, right] = [column, column + 1].map((edge) => Math.round(edge * across));
      context.fillStyle = colourOf[symbol];
      context.fillRect(left, row * down, right - left - sideGap, down - gap);
    });
  });
}
