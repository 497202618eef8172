//! One file for each kind of [`Drafter`](crate::Drafter) adds it to the spec of a model.

mod gemma4;
mod qwen35;

use super::Settings;
use crate::binder::Binder;
use crate::{CacheLayout, Checkpoint, Error, Result, Spec, Storage};

/// The cache of the model's latest hidden states, after its final norm.
const HIDDEN: usize = 0;

fn hidden_cache(spec: &Spec) -> CacheLayout {
    CacheLayout::Rows { width: spec.hidden_size, window: Some(2), period: 1 }
}

pub(super) fn is_assistant(architecture: &str) -> bool {
    matches!(architecture, "gemma4_assistant" | "gemma4-assistant")
}

/// Whether a model's own files have a drafter for it.
pub fn holds_drafter(spec: &Spec, checkpoint: &Checkpoint) -> bool {
    qwen35::drafts_for(spec) && qwen35::is_in(spec, checkpoint)
}

/// Gives a model the drafter in a checkpoint, whose files' names are to begin with `folder`. The
/// storage's `usage` then has only the drafter's tensors.
pub fn add_drafter(
    spec: &Spec,
    storage: &Storage,
    checkpoint: &Checkpoint,
    folder: &str,
) -> Result<(Spec, Storage)> {
    let add = if spec.family == "gemma4" && is_assistant(&Settings::architecture(checkpoint)?) {
        gemma4::add
    } else if holds_drafter(spec, checkpoint) {
        qwen35::add
    } else {
        let remedy = "Gemma 4 takes its assistant, and Qwen3.5 and 3.6 take a copy of the model \
                      that has its MTP layer. Other models have no drafter.";
        let what = format!("drafting for a model of the family {} with it", spec.family);
        return Err(Error::unsupported(checkpoint.config.file(), what, remedy));
    };
    let settings = Settings::new(checkpoint)?;
    settings.check_quantization()?;
    let (mut spec, mut binder) = (spec.clone(), Binder::after(checkpoint, storage));
    add(&mut spec, &settings, &mut binder)?;
    spec.adjustments.append(&mut binder.adjustments);
    spec.carried.append(&mut binder.carried);

    let mut joined = binder.finish();
    let files = Vec::from_iter(checkpoint.files.iter().map(|name| {
        let name = format!("{folder}{name}");
        joined.files.iter().position(|known| *known == name).unwrap_or_else(|| {
            joined.files.push(name);
            joined.files.len() - 1
        })
    }));
    let pieces = joined.units[storage.units.len()..].iter_mut().flatten();
    let vectors = joined.vectors[storage.vectors.len()..].iter_mut();
    for extent in pieces.chain(vectors.map(|vector| &mut vector.extent)) {
        extent.file = files[extent.file];
    }
    Ok((spec, joined))
}
