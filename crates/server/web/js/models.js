// The list of models, which is also the first thing that a new user sees.

import { Card } from "./card.js";
import { arrange, find, make, problem, redraw, write } from "./dom.js";
import { fileSize, memorySize, sentence } from "./format.js";
import { command, isInstalled, server, watch } from "./live.js";
import { report } from "./shell.js";

/** @type {Map<string, Card>} */
const cards = new Map();
const source = find("#source", HTMLInputElement);
/** What was typed there, until it proves to be a model. */
let asked = { text: "", model: "" };

function draw() {
  const { catalog } = server;
  if (!catalog) return;
  const isFirstRun = !catalog.models.some((model) => isInstalled(model) && !model.embeds);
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
      Number(a.embeds) - Number(b.embeds) ||
      (a.download_bytes ?? 0) - (b.download_bytes ?? 0),
  );
  const suggested = isFirstRun && models.find((model) => model.download_bytes && !model.embeds);
  const elements = models.map((model) => {
    const card = cards.get(model.name) ?? new Card();
    cards.set(model.name, card);
    card.update(model, catalog, model === suggested);
    return card.element;
  });
  arrange(find("#cards"), elements);

  const error = catalog.settings_error;
  redraw(find("#settings-problem"), error, () => [error && problem(sentence(error))]);
  const model = models.find(({ name }) => name === asked.model);
  if (model && (isInstalled(model) || model.download?.total_bytes)) {
    if (source.value === asked.text) source.value = "";
    asked = { text: "", model: "" };
  }
}

export function startModels() {
  watch(draw);
  find("#other").onsubmit = async (event) => {
    event.preventDefault();
    const text = source.value;
    const started = await command("download", text.trim()).catch(report);
    if (!started) return;
    asked = { text, model: started.model };
    find("#models").scrollTo(0, 0);
  };
}
