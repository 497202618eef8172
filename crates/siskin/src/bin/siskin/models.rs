//! `pull`, `list`, `verify`, `rm` and `clear-cache`, and finding the model that another command names.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};

use indicatif::{DecimalBytes, ProgressBar, ProgressStyle};
use siskin::{
    CatalogModel, InstalledModel, LoadOptions, Model, PartSource, Plan, PullOptions, Resources,
    Store,
};

use crate::arguments::Pull;
use crate::progress::PullDisplay;
use crate::{Result, note};

pub fn pull(arguments: Pull) -> Result {
    let mut options = PullOptions::default();
    options.name = arguments.name;
    options.quantize = arguments.quantize.unwrap_or_default();
    [options.drafter, options.vision] = [arguments.drafter, arguments.vision]
        .map(|flag| flag.map(|source| source.map_or(PartSource::Usual, PartSource::Given)));
    let store = Store::open()?;
    let InstalledModel { name, bytes, path, .. } =
        fetch(&store, &arguments.source, &options, false)?;
    let command = if store.abilities(&path)?.embeds { "serve" } else { "run" };
    note(format_args!(
        "{name} ({}) is in {}. Try: siskin {command} {name}",
        DecimalBytes(bytes),
        path.display()
    ));
    Ok(())
}

pub fn verify(model: &str) -> Result {
    let mut display = PullDisplay::new(model, false);
    let damage = store_for(model)?.verify(model, move |progress| display.show(progress))?;
    if damage.is_empty() {
        note(format_args!("{model} is intact."));
        return Ok(());
    }
    damage.iter().try_for_each(|each| writeln!(stdout(), "{each}"))?;
    Err(format!("{model} is damaged. Repair it with `siskin pull` and the model's name.").into())
}

pub fn remove(model: &str) -> Result {
    Store::open()?.remove(model)?;
    note(format_args!("Removed {model}."));
    Ok(())
}

pub fn clear_cache() -> Result {
    let store = Store::open()?;
    let bytes = store.prompt_cache_bytes();
    store.clear_prompt_cache()?;
    note(format_args!("Cleared the prompt cache, which took {} on disk.", size(bytes)));
    Ok(())
}

/// Loads a model, pulling it first if it has to.
pub fn load(model: &str, options: &LoadOptions, quiet: bool) -> Result<Model> {
    load_at(&find(model, quiet)?, options, quiet)
}

pub fn load_at(path: &Path, options: &LoadOptions, quiet: bool) -> Result<Model> {
    let model = Model::load(path, options)?;
    if !quiet {
        note_passed_over(model.plan());
    }
    Ok(model)
}

pub fn note_passed_over(Plan { passed_over, device, .. }: &Plan) {
    passed_over.iter().for_each(|reason| note(format_args!("Using {device}, and not {reason}")));
}

pub fn find(model: &str, quiet: bool) -> Result<PathBuf> {
    match store_for(model)?.find(model)? {
        Some(path) => Ok(path),
        None => Ok(fetch(&Store::open()?, model, &PullOptions::default(), quiet)?.path),
    }
}

/// The same for one that is to answer. An embedding model of the catalog is refused before its pull.
pub fn find_for_answers(model: &str, quiet: bool) -> Result<PathBuf> {
    let store = store_for(model)?;
    let is_listed = Store::catalog().iter().any(|it| it.embeds && it.name == model);
    if !is_listed || store.find(model)?.is_some() {
        let path = find(model, quiet)?;
        if !store.abilities(&path)?.embeds {
            return Ok(path);
        }
    }
    Err(format!(
        "{model} makes embeddings, and no answers. Start `siskin serve {model}`, and send texts to \
         /v1/embeddings."
    )
    .into())
}

/// A model that is given by its path needs no data folder.
pub fn store_for(model: &str) -> Result<Store> {
    Store::open().or_else(|error| {
        if Path::new(model).exists() { Ok(Store::at(model)) } else { Err(error.into()) }
    })
}

fn fetch(
    store: &Store,
    source: &str,
    options: &PullOptions,
    quiet: bool,
) -> Result<InstalledModel> {
    let mut display = PullDisplay::new(source, quiet);
    Ok(store.pull(source, options, move |progress| display.show(progress))?)
}

/// Shows on standard error, and only if that is a terminal.
pub fn progress_bar(template: &str, quiet: bool) -> ProgressBar {
    let bar = if quiet { ProgressBar::hidden() } else { ProgressBar::no_length() };
    bar.with_style(ProgressStyle::with_template(template).expect("the template is valid"))
}

pub fn list() -> Result {
    let store = Store::open()?;
    let mut installed = Vec::new();
    for entry in store.list() {
        match entry {
            Ok(InstalledModel { name, bytes, source, parts, .. }) => {
                let parts = String::from_iter(parts.iter().map(|part| format!(" + {part}")));
                installed.push([name, size(bytes), source + &parts]);
            }
            Err(error) => note(format_args!("warning: {}", error.command_message())),
        }
    }
    let mut catalog = Store::catalog();
    catalog.retain(|model| installed.iter().all(|row| row[0] != model.name));
    let resources = store.resources();
    let catalog = Vec::from_iter(catalog.iter().map(|model| {
        let memory = format!("{} MiB", model.least_memory_bytes >> 20);
        let outlook = outlook(model, &resources);
        let vision = model.vision_bytes.map(|it| format!(". Sees images with {} more", size(it)));
        let summary = format!("{}{}", model.summary, vision.unwrap_or_default());
        [model.name.into(), size(model.download_bytes), memory, outlook, summary]
    }));

    let mut out = stdout().lock();
    if installed.is_empty() {
        writeln!(out, "No model is installed.")?;
    } else {
        write!(out, "{}", table(["NAME", "SIZE", "SOURCE"], &installed))?;
    }
    let found = store.found().into_iter().map(|it| [it.name, size(it.bytes), it.program.into()]);
    if let found @ [_, ..] = &Vec::from_iter(found)[..] {
        write!(out, "\n{}", table(["RUNS IN PLACE", "SIZE", "FROM"], found))?;
    }
    if let names @ [_, ..] = &store.unfinished()[..] {
        writeln!(out, "\nUnfinished, for `siskin pull` or `siskin rm`: {}", names.join(", "))?;
    }
    if let bytes @ 1.. = store.prompt_cache_bytes() {
        writeln!(out, "\nCached prompts, for `siskin clear-cache`: {}", size(bytes))?;
    }
    if !catalog.is_empty() {
        let headings = ["TO PULL", "DOWNLOAD", "LEAST MEMORY", "ESTIMATE HERE", "MODEL"];
        write!(out, "\n{}", table(headings, &catalog))?;
    }
    Ok(())
}

fn outlook(model: &CatalogModel, resources: &Resources) -> String {
    if model.least_memory_bytes > resources.memory_bytes {
        return "short of memory".into();
    }
    if resources.free_disk_bytes.is_some_and(|free| free < model.download_bytes) {
        return "short of disk".into();
    }
    match model.tokens_per_second(resources) {
        Some(speed @ ..2.0) => format!("{speed:.1} tokens/s"),
        Some(speed) => format!("{speed:.0} tokens/s"),
        None => "fits".into(),
    }
}

pub fn size(bytes: u64) -> String {
    match bytes {
        ..100_000_000 => DecimalBytes(bytes).to_string(),
        100_000_000..1_000_000_000 => format!("{} MB", bytes / 1_000_000),
        _ => format!("{:.1} GB", bytes as f64 / 1e9),
    }
}

/// Rows of a name, figures, and free text.
pub fn table<const N: usize>(headings: [&str; N], rows: &[[String; N]]) -> String {
    let headings = headings.map(String::from);
    let rows = || [&headings].into_iter().chain(rows);
    let cell = |(column, text): (usize, &String)| {
        let width = rows().map(|row| row[column].len()).max().unwrap_or(0);
        match column {
            0 => format!("{text:width$}  "),
            _ if column == N - 1 => format!("{text}\n"),
            _ => format!("{text:>width$}  "),
        }
    };
    rows().flat_map(|row| row.iter().enumerate().map(cell)).collect()
}
