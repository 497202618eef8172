//! Loads a model for many requests at once.

use std::path::Path;

use siskin_runtime::{CacheGuard, DiskSettings, Epoch, Generation, PrefixCache, Scheduler, Served};

use crate::files::{ModelFiles, name_of};
use crate::load::{Described, Needs};
use crate::model::Loaded;
use crate::working::Overhead;
use crate::{Error, ErrorKind, LoadOptions, Plan, PromptCache, Result};

const DEFAULT_PARALLEL: usize = 8;

/// The options as a server plans with them.
pub fn for_many(options: &LoadOptions) -> LoadOptions {
    LoadOptions { parallel: options.parallel.or(Some(DEFAULT_PARALLEL)), ..options.clone() }
}

pub struct Shared {
    pub scheduler: Scheduler<Generation>,
    pub served: Served,
    pub plan: Plan,
    pub files: ModelFiles,
    /// A hash of the files' contents, if the prompt cache needed one.
    pub digest: Option<String>,
    pub described: Described,
}

pub fn load_shared(
    path: &Path,
    options: &LoadOptions,
    cache: PromptCache,
    epoch: Epoch,
    overhead: Overhead,
    admit: &dyn Fn(Needs) -> Result<()>,
) -> Result<Shared> {
    let Loaded { scheduler, preparer, files, plan, described } =
        Loaded::open(path, &for_many(options), overhead, admit)?;
    let spec = &described.spec;
    let Plan { device, passed_over, context, parallel, .. } = &plan;
    for reason in passed_over {
        tracing::info!("Using {device}, and not {reason}");
    }
    tracing::info!("{device}; a context of {context} tokens; {parallel} at once");

    let mut digest = None;
    let mut prefix_cache =
        (cache != PromptCache::Off).then(|| PrefixCache::new(scheduler.runner()));
    if let (Some(prefix_cache), PromptCache::Disk { folder, limit_bytes }) =
        (&mut prefix_cache, cache)
    {
        // It differs wherever the keys and values for the same tokens might.
        let (version, digest) = (env!("CARGO_PKG_VERSION"), digest.insert(files.digest()?));
        let identity =
            format!("{version} {} {:?} {digest} {spec:?}", plan.arithmetic, files.stamps);
        let disk = DiskSettings { folder: folder.clone(), limit_bytes, model: name_of(path) };
        prefix_cache.open(disk, identity.as_bytes()).map_err(|error| {
            let message = format!("cannot keep the prompt cache in {}: {error}.", folder.display());
            Error::new(ErrorKind::Io, message)
                .advise("Use --prompt-cache memory.", "Use `PromptCache::Memory`.")
        })?;
    }
    let served = Served {
        name: name_of(path),
        preparer: preparer?,
        thinking: None,
        system: options.system.clone(),
    };
    let guard = CacheGuard { files: files.stamps.clone(), epoch };
    Ok(Shared {
        scheduler: scheduler.with_cache(prefix_cache).with_guard(guard),
        served,
        plan,
        files,
        digest,
        described,
    })
}
