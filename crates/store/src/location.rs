use std::fs;
use std::path::{Path, PathBuf};

use siskin_model::{Checkpoint, LocalFolder};
use siskin_pager::Checksums;

use crate::manifest::Manifest;
use crate::source::is_name;
use crate::{Error, Result, choice};

/// A model on this machine: a GGUF file, a folder of safetensors, or an installed model.
///
/// Links are never resolved: in the Hugging Face cache, only the links have names and neighbours.
#[derive(Clone, Debug)]
pub struct Location {
    pub folder: LocalFolder,
    pub(crate) gguf: Option<String>,
}

impl Location {
    pub fn at(path: &Path) -> Result<Self> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let parent = LocalFolder(path.parent().unwrap_or(path).into());
        Ok(match path {
            _ if path.is_dir() => {
                let folder = main_snapshot(path).unwrap_or_else(|| path.into());
                Self { gguf: lone_gguf(&folder), folder: LocalFolder(folder) }
            }
            _ if !path.exists() => return Err(Error::NoSuchPath(path.display().to_string())),
            _ if name.ends_with(".safetensors") => Self { folder: parent, gguf: None },
            // Ollama's blobs have no extension.
            _ => Self { folder: parent, gguf: Some(name.into()) },
        })
    }

    pub(crate) fn is_installed(&self) -> bool {
        self.gguf.is_none() && Manifest::is_in(&self.folder.0)
    }

    /// Reads the headers. Only an installed model has checksums.
    pub fn read(&self) -> Result<(Checkpoint, Checksums)> {
        if self.is_installed() {
            return Manifest::read(&self.folder.0)?.open(&self.folder);
        }
        Ok((Checkpoint::read(&self.folder, self.gguf.as_deref())?, Checksums::default()))
    }

    pub fn checkpoint(&self) -> Result<Checkpoint> {
        Ok(self.read()?.0)
    }
}

/// A repository's folder in the Hugging Face cache stands for its main branch.
fn main_snapshot(folder: &Path) -> Option<PathBuf> {
    let commit = fs::read_to_string(folder.join("refs/main")).ok()?;
    let snapshot = folder.join("snapshots").join(commit.trim());
    (is_name(commit.trim()) && snapshot.is_dir()).then_some(snapshot)
}

/// A folder that holds one GGUF model and no other stands for that.
fn lone_gguf(folder: &Path) -> Option<String> {
    let entries = folder.read_dir().ok()?;
    let names: Vec<_> =
        entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
    if Manifest::is_in(folder) || names.iter().any(|name| name.ends_with(".safetensors")) {
        return None;
    }
    <[String; 1]>::try_from(choice::models(&names)).ok().map(|[name]| name)
}
