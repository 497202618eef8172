//! The installed format, version 1. `docs/installing.md` describes it.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use siskin_model::{Checkpoint, Config, LocalFolder, Tensor};
use siskin_pager::Checksums;

use crate::checksums::{self, FileChecksums, Spans};
use crate::names::is_name;
use crate::{Error, Result};

pub const VERSION: u64 = 1;
pub const MANIFEST: &str = "siskin.json";
pub const WEIGHTS: &str = "weights.bin";
pub const CHECKSUMS: &str = "checksums.bin";
/// A GGUF source's header, which holds its config and tokenizer.
pub const GGUF_HEADER: &str = "gguf-header.bin";

#[derive(Serialize, Deserialize, PartialEq)]
pub struct Manifest {
    pub format_version: u64,
    #[serde(flatten)]
    pub provenance: Provenance,
    /// The length of the weights' file.
    pub weight_bytes: u64,
    /// All but the manifest and the weights.
    pub files: FileChecksums,
    /// Under the source's own names, so that the families read an install as they read a source.
    pub tensors: BTreeMap<String, Tensor>,
}

/// All that it takes to make the same install again.
#[derive(Clone, Serialize, Deserialize, PartialEq)]
pub struct Provenance {
    pub source: String,
    /// The hub's commit. A local source has none.
    pub revision: Option<String>,
    /// The bits that the installer rounded to, if it did.
    pub quantized_bits: Option<usize>,
}

impl Manifest {
    pub fn is_in(folder: &Path) -> bool {
        folder.join(MANIFEST).exists()
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let unusable = |error| match error {
            // Only Siskin writes it, so whatever is amiss is damage.
            siskin_model::Error::Damaged { problem, .. }
            | siskin_model::Error::Unrecognized { problem, .. } => beyond_repair(folder, &problem),
            error => error.into(),
        };
        let json = Config::read(&LocalFolder(folder.into()), MANIFEST).map_err(unusable)?;
        let manifest: Self = match json.get("format_version").map_err(unusable)? {
            VERSION => json.parse().map_err(unusable)?,
            version => return Err(Error::NewerFormat { folder: folder.into(), version }),
        };
        let is_inside = |name: &String| name.split('/').all(is_name);
        if !(manifest.files.contains_key(CHECKSUMS) && manifest.files.keys().all(is_inside)) {
            return Err(beyond_repair(folder, "`files` is not valid"));
        }
        Ok(manifest)
    }

    /// Checks all but the weights, which are checked as they are read.
    pub fn open(self, folder: &LocalFolder) -> Result<(Checkpoint, Checksums)> {
        let path = |name: &str| folder.0.join(name);
        if let Some(name) = checksums::damaged_files(&folder.0, &self.files)?.first() {
            return Err(Error::Damaged(path(name)));
        }
        if !self.has_all_weights(&folder.0) {
            return Err(Error::Damaged(path(WEIGHTS)));
        }
        let spans = self.spans(&folder.0)?;
        let gguf = self.files.contains_key(GGUF_HEADER).then_some(GGUF_HEADER);
        let checkpoint = Checkpoint::read_moved(folder, gguf, WEIGHTS, self.tensors)?;
        Ok((checkpoint, Checksums::new(spans.into_vec())))
    }

    pub fn has_all_weights(&self, folder: &Path) -> bool {
        folder.join(WEIGHTS).metadata().is_ok_and(|file| file.len() >= self.weight_bytes)
    }

    /// Reads checksums that are known to be intact. They vouch for the manifest in turn: a tensor
    /// whose place or size is damaged does not line up with them.
    pub fn spans(&self, folder: &Path) -> Result<Spans> {
        let spans = Spans::read(&folder.join(CHECKSUMS))?;
        match self.tensors.iter().find(|(_, tensor)| spans.gaps_in(tensor).next().is_some()) {
            Some((name, _)) => Err(beyond_repair(folder, &format!("`{name}` is out of place"))),
            None => Ok(spans),
        }
    }
}

fn beyond_repair(folder: &Path, problem: &str) -> Error {
    let reason = format!("its {MANIFEST} is damaged ({problem})");
    Error::BeyondRepair { folder: folder.into(), reason }
}
