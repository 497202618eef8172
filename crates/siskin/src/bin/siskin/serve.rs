//! `app`, `serve` and `batch`.

use std::ops::ControlFlow;
use std::path::Path;
use std::time::Duration;

use siskin::{
    Batch, BatchOptions, BatchProgress, ErrorKind, PromptCache, ServeOptions, Server, Store,
};
use tempfile::TempPath;

use crate::arguments::{self, App, CachePlace, LoadFlags, Serve, Serving};
use crate::{Result, models, note};

/// How many ports after the usual one the app tries. Windows reserves them by the hundred.
const SPARE_PORTS: u16 = 1000;
/// How long a browser gets to start and read a copy of the launcher.
const BROWSER_START: Duration = Duration::from_secs(15);

pub fn app(App { model, no_browser, serving, load }: App) -> Result {
    let (mut options, mut load) = (serve_options(&serving, &load)?, load.options());
    load.parallel = serving.parallel;
    Server::check_app_budget(&load)?;
    // Nobody has to know the port of a page that opens by itself, but a bookmark needs the same one.
    let last_port = serving.port.unwrap_or(options.port + SPARE_PORTS);
    let server = loop {
        let error = match Server::bind(&options) {
            Err(error) if error.kind() == ErrorKind::Io => error,
            bound => break bound?,
        };
        // A second one would take its memory a second time.
        if let Some((page, launcher)) = Server::running(&options) {
            note(format_args!(
                "Siskin is already at {page}. To start another, give it its own --port."
            ));
            if let Some(_copy) = open(&launcher, no_browser) {
                std::thread::sleep(BROWSER_START);
            }
            return Ok(());
        } else if options.port == last_port {
            return Err(error.into());
        }
        options.port += 1;
    };
    let model = model.map(|model| models::find(&model, false)).transpose()?;
    let _copy = server.launcher().ok().and_then(|launcher| open(launcher, no_browser));
    Ok(server.run_app(model.as_deref(), &load, |line| note(line))?)
}

/// Has a browser open the launcher. Returns the copy that it was given in its place, if any.
fn open(launcher: &Path, no_browser: bool) -> Option<TempPath> {
    let launcher = std::path::absolute(launcher).unwrap_or_else(|_| launcher.into());
    if !no_browser {
        let copy = copy_for_snaps(&launcher);
        if open::that_detached(copy.as_deref().unwrap_or(&launcher)).is_ok() {
            return copy;
        }
    }
    note(format_args!("To let a browser in, open this file in it once: {}", launcher.display()));
    None
}

/// Ubuntu's browsers are snaps, which can read only the user's files that are not hidden.
fn copy_for_snaps(launcher: &Path) -> Option<TempPath> {
    let home = std::env::home_dir().filter(|home| home.join("snap").is_dir())?;
    let copy = tempfile::Builder::new().prefix("siskin-").suffix(".html").tempfile_in(home).ok()?;
    std::fs::copy(launcher, copy.path()).ok()?;
    Some(copy.into_temp_path())
}

pub fn serve(Serve { model, serving, load }: Serve) -> Result {
    let (server, mut options) = (Server::bind(&serve_options(&serving, &load)?)?, load.options());
    options.parallel = serving.parallel;
    Ok(match model {
        Some(model) => server.run(models::find(&model, false)?, &options, |line| note(line)),
        None => server.run_on_demand(&options, |line| note(line)),
    }?)
}

fn serve_options(serving: &Serving, load: &LoadFlags) -> Result<ServeOptions> {
    let mut options = ServeOptions::default();
    (options.host, options.api_key) = (serving.host.clone(), serving.api_key.clone());
    options.port = serving.port.unwrap_or(options.port);
    (options.allowed_hosts, options.allowed_origins) =
        (serving.allow_host.clone(), serving.allow_origin.clone());
    (options.queue, options.think) = (serving.queue, serving.thinking.choice());
    (options.uses_settings, options.insists_on_device) = (!load.no_config, load.device.is_some());
    options.keep_alive = serving.keep_alive;
    options.prompt_cache = match serving.prompt_cache {
        CachePlace::Off => PromptCache::Off,
        CachePlace::Memory => PromptCache::Memory,
        CachePlace::Disk => PromptCache::Disk {
            folder: Store::open()?.prompt_cache(),
            limit_bytes: serving.prompt_cache_size,
        },
    };
    (options.store, options.planner) = (Store::open().ok(), std::env::current_exe().ok());
    Ok(options)
}

pub fn batch(arguments: arguments::Batch) -> Result {
    let arguments::Batch { load, input, output, parallel, thinking, quiet } = arguments;
    let batch = Batch::open(input, &output)?;
    let (mut loading, mut options) = (load.options()?, BatchOptions::default());
    (loading.parallel, options.think) = (parallel, thinking.choice());
    let model = models::find(&load.model, quiet)?;
    let mut progress = batch.progress();
    let bar = models::progress_bar("{wide_bar} {pos}/{len} requests, {msg} {eta}", quiet);
    bar.set_length(progress.total as u64);
    bar.set_position(progress.done as u64);
    bar.reset_eta();
    let outcome = batch.run(model, &loading, &options, |now| {
        let percent = |it: BatchProgress| (100 * it.done).checked_div(it.total);
        if !quiet && bar.is_hidden() && percent(now) != percent(progress) {
            note(format_args!("{} of {} requests", now.done, now.total));
        }
        progress = now;
        bar.set_message(format!("{} failed, {} tokens", now.failed, now.generated_tokens));
        bar.set_position(now.done as u64);
        ControlFlow::Continue(())
    });
    bar.finish_and_clear();

    let BatchProgress { total, failed, results, errors, without_settings, .. } = outcome?;
    let output = output.display();
    if !quiet {
        note(format_args!("{output} has {results} results, of which {errors} are errors."));
        if without_settings > 0 {
            note(format_args!(
                "{without_settings} of the answers record this model's name, but not the settings \
                 that they were made with."
            ));
        }
    }
    if total > 0 && failed == total {
        return Err(format!("every line failed. The results in {output} say why.").into());
    }
    Ok(())
}
