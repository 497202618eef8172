// The list of models, which is also the first thing that a new user sees.

import { Card } from "./card.js";
import { arrange, find, make, redraw, write } from "./dom.js";
import { fileSize, memorySize } from "./format.js";
import { command, isInstalled, server, watch } from "./live.js";

/** @type {Map<string, Card>} */
const cards = new Map();

function draw() {
  const { catalog } = server;
  if (!catalog) return;
  const isFirstRun = !catalog.models.some(isInstalled);
  write(find("#models-title"), isFirstRun ? "Choose a model to begin" : "Models");
  const free = catalog.free_disk_bytes;
  const figures = [
    ["memory in this machine", memorySize(catalog.memory_bytes, 1)],
    ["of it for a model", memorySize(catalog.budget_bytes, 1)],
    ["free on the disk", free === null ? "–" : fileSize(free), catalog.home],
  ];
  redraw(find("#machine"), figures, () =>
    figures.map(([name, value, title = ""]) =>
      make("div", { title }, make("dt", {}, name), make("dd", {}, value)),
    ),
  );

  const models = catalog.models.toSorted(
    (a, b) =>
      Number(isInstalled(b)) - Number(isInstalled(a)) ||
      (a.download_bytes ?? 0) - (b.download_bytes ?? 0),
  );
  const suggested = isFirstRun && models.find((model) => model.download_bytes);
  const elements = models.map((model) => {
    const card = cards.get(model.name) ?? new Card();
    cards.set(model.name, card);
    card.update(model, catalog, model === suggested);
    return card.element;
  });
  arrange(find("#cards"), elements);
}

export function startModels() {
  watch(draw);
  const source = find("#source", HTMLInputElement);
  find("#other").onsubmit = async (event) => {
    event.preventDefault();
    await command("download", source.value.trim());
    source.value = "";
    find("#models").scrollTo(0, 0);
  };
}
