//! `pull` and `list`, and finding the model that another command names.

use std::io::{Write, stdout};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use indicatif::{DecimalBytes, ProgressBar, ProgressStyle};
use siskin::{InstalledModel, Model, PullOptions, Store};

use crate::arguments::{Load, Pull};
use crate::{Result, note};

pub fn pull(arguments: Pull) -> Result {
    let mut options = PullOptions::default();
    options.name = arguments.name;
    options.quantize = arguments.quantize.unwrap_or_default();
    let InstalledModel { name, bytes, path, .. } =
        fetch(&Store::open()?, &arguments.source, &options, false)?;
    note(format_args!(
        "{name} ({}) is in {}. Try: siskin run {name}",
        DecimalBytes(bytes),
        path.display()
    ));
    Ok(())
}

/// Loads a model, pulling it first if it has to.
pub fn load(load: &Load, quiet: bool) -> Result<Model> {
    Ok(Model::load(find(&load.model, quiet)?, &load.options())?)
}

pub fn find(model: &str, quiet: bool) -> Result<PathBuf> {
    match store_for(model)?.find(model)? {
        Some(path) => Ok(path),
        None => Ok(fetch(&Store::open()?, model, &PullOptions::default(), quiet)?.path),
    }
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
    let bar = progress_bar(
        "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec} {eta}",
        quiet,
    );
    bar.set_message(format!("Pulling {source}"));
    let mut tenths = None;
    let installed = store.pull(source, options, |progress| {
        bar.set_length(progress.total_bytes);
        bar.set_position(progress.done_bytes);
        // A log gets a few plain lines in place of the bar.
        let reached = 10 * progress.done_bytes / progress.total_bytes;
        if !quiet && bar.is_hidden() && tenths.replace(reached) != Some(reached) {
            note(format_args!(
                "Pulling {source}: {}% of {}",
                10 * reached,
                DecimalBytes(progress.total_bytes)
            ));
        }
        ControlFlow::Continue(())
    });
    bar.finish_and_clear();
    Ok(installed?)
}

/// Shows on standard error, and only if that is a terminal.
pub fn progress_bar(template: &str, quiet: bool) -> ProgressBar {
    let bar = if quiet { ProgressBar::hidden() } else { ProgressBar::no_length() };
    bar.with_style(ProgressStyle::with_template(template).expect("the template is valid"))
}

pub fn list() -> Result {
    let mut rows = vec![["NAME".into(), "SIZE".into(), "SOURCE".into()]];
    for entry in Store::open()?.list() {
        match entry {
            Ok(model) => {
                rows.push([model.name, DecimalBytes(model.bytes).to_string(), model.source])
            }
            Err(error) => note(format_args!("warning: {error}")),
        }
    }
    let mut out = stdout().lock();
    let width = rows.iter().map(|row| row[0].len()).max().unwrap_or(0);
    if rows.len() == 1 {
        writeln!(out, "No model is installed.")?;
    } else {
        rows.iter().try_for_each(|[name, size, source]| {
            writeln!(out, "{name:width$}  {size:>10}  {source}")
        })?;
    }

    let mut others = Store::catalog();
    others.retain(|model| rows.iter().all(|row| row[0] != model.name));
    if !others.is_empty() {
        writeln!(out, "\nTo pull:")?;
    }
    Ok(others.iter().try_for_each(|model| writeln!(out, "  {:8} {}", model.name, model.summary))?)
}
