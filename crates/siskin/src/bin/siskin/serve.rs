//! `serve` and `batch`.

use std::ops::ControlFlow;

use siskin::{Batch, BatchOptions, BatchProgress, PromptCache, ServeOptions, Server, Store};

use crate::arguments::{self, CachePlace, Serve};
use crate::{Result, models, note};

pub fn serve(arguments: Serve) -> Result {
    let mut options = ServeOptions::default();
    (options.host, options.port, options.api_key) =
        (arguments.host, arguments.port, arguments.api_key);
    (options.allowed_hosts, options.allowed_origins) =
        (arguments.allow_host, arguments.allow_origin);
    (options.queue, options.think) = (arguments.queue, arguments.thinking.choice());
    options.prompt_cache = match arguments.prompt_cache {
        CachePlace::Off => PromptCache::Off,
        CachePlace::Memory => PromptCache::Memory,
        CachePlace::Disk => PromptCache::Disk {
            folder: Store::open()?.prompt_cache(),
            limit_bytes: arguments.prompt_cache_size,
        },
    };
    let (server, mut load) = (Server::bind(&options)?, arguments.load.options());
    load.parallel = arguments.parallel;
    Ok(server.run(models::find(&arguments.load.model, false)?, &load, |line| note(line))?)
}

pub fn batch(arguments: arguments::Batch) -> Result {
    let arguments::Batch { load, input, output, parallel, thinking, quiet } = arguments;
    let batch = Batch::open(input, &output)?;
    let mut progress = batch.progress();
    if progress.done < progress.total {
        let (mut loading, mut options) = (load.options(), BatchOptions::default());
        (loading.parallel, options.think) = (parallel, thinking.choice());
        let model = models::find(&load.model, quiet)?;
        let bar = models::progress_bar("{wide_bar} {pos}/{len} requests, {msg} {eta}", quiet);
        bar.set_length(progress.total as u64);
        bar.set_position(progress.done as u64);
        bar.reset_eta();
        let outcome = batch.run(model, &loading, &options, |now| {
            let percent = |it: BatchProgress| 100 * it.done / it.total;
            if !quiet
                && bar.is_hidden()
                && percent(now) != percent(std::mem::replace(&mut progress, now))
            {
                note(format_args!("{} of {} requests", now.done, now.total));
            }
            bar.set_message(format!("{} failed, {} tokens", now.failed, now.generated_tokens));
            bar.set_position(now.done as u64);
            ControlFlow::Continue(())
        });
        bar.finish_and_clear();
        progress = outcome?;
    }
    if !quiet {
        let BatchProgress { done, failed, .. } = progress;
        note(format_args!(
            "{} has {done} results, of which {failed} are errors.",
            output.display()
        ));
    }
    Ok(())
}
