//! `ps` and `stop`.

use std::io::{Write, stdout};
use std::time::Duration;

use indicatif::HumanDuration;
use serde_json::json;
use siskin::{LoadedModel, RunningServer, ServedModel, Store};

use crate::reports::print_json;
use crate::{Result, models, note};

const NO_SERVER: &str = "No server is running. `siskin serve` starts one.";
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub fn ps(json: bool) -> Result {
    let mut servers = Vec::new();
    for server in Store::open()?.servers() {
        let mut models = server.models()?;
        models.retain(|model| model.loaded.is_some());
        servers.push((server.address, models));
    }
    let mut out = stdout().lock();
    if json {
        let describe = |(address, models)| json!({ "address": address, "models": models });
        return print_json(&Vec::from_iter(servers.into_iter().map(describe)));
    } else if servers.is_empty() {
        writeln!(out, "{NO_SERVER}")?;
    }
    for (address, models) in servers {
        let rows =
            Vec::from_iter(models.into_iter().filter_map(|it| Some(row(it.name, it.loaded?))));
        match rows.is_empty() {
            true => writeln!(out, "The server at http://{address} has no model loaded.")?,
            false => {
                let table = models::table(["NAME", "MEMORY", "CONTEXT", "STAYS", "DEVICE"], &rows);
                write!(out, "The server at http://{address} has:\n{table}")?
            }
        }
    }
    Ok(())
}

fn row(name: String, model: LoadedModel) -> [String; 5] {
    let stays = match model.seconds_left {
        _ if model.is_busy => "at work".into(),
        Some(seconds) => HumanDuration(Duration::from_secs(seconds)).to_string(),
        None => "for ever".into(),
    };
    let device = match model.gpu_bytes >> 20 {
        0 => model.device,
        mebibytes => format!("{}, with {mebibytes} MiB there", model.device),
    };
    [name, format!("{} MiB", model.memory_bytes >> 20), model.context.to_string(), stays, device]
}

/// The start of a sentence on what a server holds, if it has any model loaded.
pub fn holding(server: &RunningServer, models: &[ServedModel]) -> Option<String> {
    let loaded = models.iter().filter_map(|it| Some((&*it.name, it.loaded.as_ref()?.memory_bytes)));
    let (names, bytes): (Vec<_>, Vec<_>) = loaded.unzip();
    let (address, mebibytes) = (server.address, bytes.iter().sum::<u64>() >> 20);
    (!names.is_empty()).then(|| {
        format!("The server at {address} already holds {mebibytes} MiB for {}", names.join(", "))
    })
}

pub fn stop(model: Option<&str>, ends_servers: bool) -> Result {
    let store = Store::open()?;
    let (servers, mut unloaded) = (store.servers(), Vec::new());
    for server in &servers {
        if !ends_servers {
            unloaded.extend(server.unload(model)?);
            continue;
        }
        let is_running = || store.servers().iter().any(|it| it.address == server.address);
        // It may be gone before it has replied.
        server.shut_down().or_else(|error| if is_running() { Err(error) } else { Ok(()) })?;
        while is_running() {
            std::thread::sleep(POLL_INTERVAL);
        }
        note(format_args!("Ended the server at {}.", server.address));
    }
    match model {
        _ if !unloaded.is_empty() => note(format_args!("Unloaded {}.", unloaded.join(", "))),
        Some(model) => {
            return Err(format!("`{model}` is not loaded. `siskin ps` shows what is.").into());
        }
        None if servers.is_empty() => note(NO_SERVER),
        None if !ends_servers => note("No model is loaded."),
        None => {}
    }
    Ok(())
}
