//! Finds what is damaged in an install, and names it.

use std::path::Path;

use crate::checksums::{FileChecksums, Spans, damaged_files};
use crate::manifest::{CHECKSUMS, Manifest, WEIGHTS};
use crate::{Reporter, Result};

/// What a folder holds of a model, whole or in part.
#[derive(Default)]
pub struct Survey {
    pub intact_files: FileChecksums,
    pub damaged_files: Vec<String>,
    pub intact_spans: Spans,
    pub damaged_spans: Spans,
}

impl Survey {
    /// Reads all that there are checksums for.
    pub fn new(
        folder: &Path,
        mut files: FileChecksums,
        mut spans: Spans,
        reporter: &Reporter,
    ) -> Result<Self> {
        let damaged_files = damaged_files(folder, &files)?;
        files.retain(|name, _| !damaged_files.contains(name));
        let damaged_spans = spans.take_damaged(&folder.join(WEIGHTS), reporter)?;
        Ok(Self { intact_files: files, damaged_files, intact_spans: spans, damaged_spans })
    }
}

/// Surveys an install, and names each file and tensor that is damaged.
pub fn verify(
    folder: &Path,
    manifest: &Manifest,
    reporter: &Reporter,
) -> Result<(Survey, Vec<String>)> {
    let spans = Spans::read(&folder.join(CHECKSUMS))?;
    let survey = Survey::new(folder, manifest.files.clone(), spans, reporter)?;
    let mut damage = survey.damaged_files.clone();
    if !manifest.has_all_weights(folder) {
        damage.push(WEIGHTS.into());
    }
    // Without sound checksums, nothing can be said against the weights.
    if survey.intact_files.contains_key(CHECKSUMS) {
        manifest.spans(folder)?;
        for (name, tensor) in &manifest.tensors {
            match Vec::from_iter(survey.intact_spans.gaps_in(tensor)).as_slice() {
                [] => {}
                _ if tensor.stride.is_none() => damage.push(name.clone()),
                [expert] => damage.push(format!("{name}, expert {expert}")),
                experts => damage.push(format!("{name}, experts {}", ranges(experts))),
            }
        }
    }
    Ok((survey, damage))
}

/// As in `0-3, 7`.
fn ranges(numbers: &[u64]) -> String {
    let range = |run: &[u64]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    Vec::from_iter(numbers.chunk_by(|a, b| a + 1 == *b).map(range)).join(", ")
}
