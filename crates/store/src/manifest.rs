//! The installed format, version 1. `docs/models.md` describes it.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use siskin_model::{Checkpoint, Config, LocalFolder, Tensor};

use crate::{Error, Result};

pub const VERSION: u64 = 1;
pub const MANIFEST: &str = "siskin.json";
pub const WEIGHTS: &str = "weights.bin";
/// A GGUF source's header, which holds its config and tokenizer.
pub const GGUF_HEADER: &str = "gguf-header.bin";

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub format_version: u64,
    pub source: String,
    pub revision: Option<String>,
    /// The bits that the installer rounded to, if it did.
    pub quantized_bits: Option<usize>,
    pub gguf: bool,
    /// Under the source's own names, so that the families read an install as they read a source.
    pub tensors: BTreeMap<String, Tensor>,
}

impl Manifest {
    pub fn is_in(folder: &Path) -> bool {
        folder.join(MANIFEST).exists()
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let json = Config::read(&LocalFolder(folder.into()), MANIFEST)?;
        match json.get("format_version")? {
            VERSION => Ok(json.parse()?),
            version => Err(Error::NewerFormat { folder: folder.into(), version }),
        }
    }

    pub fn checkpoint(self, folder: &LocalFolder) -> Result<Checkpoint> {
        Ok(Checkpoint::read_moved(folder, self.gguf.then_some(GGUF_HEADER), WEIGHTS, self.tensors)?)
    }
}
