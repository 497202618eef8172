use std::fs;
use std::path::{Path, PathBuf};

use siskin_model::{Checkpoint, Folder, LocalFolder};
use siskin_pager::Checksums;

use crate::found::ollama_projector;
use crate::manifest::Manifest;
use crate::names::is_name;
use crate::{Error, Result, choice};

/// A model on this machine: a GGUF file, a folder of safetensors, or an installed model.
///
/// Links are never resolved: in the Hugging Face cache, only the links have names and neighbours.
#[derive(Clone, Debug)]
pub struct Location {
    pub folder: LocalFolder,
    pub gguf: Option<String>,
}

impl Location {
    pub fn at(path: &Path) -> Result<Self> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let parent = LocalFolder(path.parent().unwrap_or(path).into());
        Ok(match path {
            _ if path.is_dir() => {
                let folder = main_snapshot(path).unwrap_or_else(|| path.into());
                Self { gguf: lone_gguf(&folder)?, folder: LocalFolder(folder) }
            }
            _ if !path.exists() => return Err(Error::NoSuchPath(path.display().to_string())),
            _ if choice::stands_for_its_folder(&name) => Self { folder: parent, gguf: None },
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

    /// The vision projector that goes with a GGUF file, by its path from the folder.
    pub(crate) fn projector(&self) -> Option<String> {
        let (model, folder) = (self.gguf.as_deref()?, &self.folder.0);
        let beside =
            |folder: &LocalFolder| choice::projector(&folder.names(), Some(model)).cloned();
        let above = || {
            folder.file_name()?.to_str().filter(|name| choice::is_type_folder(name))?;
            beside(&LocalFolder(folder.join(".."))).map(|name| format!("../{name}"))
        };
        ollama_projector(folder, model).or_else(|| beside(&self.folder)).or_else(above)
    }
}

/// A repository's folder in the Hugging Face cache stands for its main branch, or else for its
/// only snapshot.
pub(crate) fn main_snapshot(folder: &Path) -> Option<PathBuf> {
    let snapshots = folder.join("snapshots");
    let commit = match fs::read_to_string(folder.join("refs/main")) {
        Ok(commit) => commit.trim().to_owned(),
        Err(_) if folder.join("blobs").is_dir() => {
            let [only] = subfolders(&snapshots).try_into().ok()?;
            only
        }
        Err(_) => return None,
    };
    let snapshot = snapshots.join(&commit);
    (is_name(&commit) && snapshot.is_dir()).then_some(snapshot)
}

pub(crate) fn subfolders(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.path().is_dir());
    folders.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

/// A repository keeps each large type in a folder of its own, and so does a download of it.
pub(crate) fn repository_files(folder: &Path) -> Vec<String> {
    let mut names = LocalFolder(folder.into()).names();
    for subfolder in subfolders(folder) {
        let inner = LocalFolder(folder.join(&subfolder)).names();
        names.extend(inner.iter().map(|name| format!("{subfolder}/{name}")));
    }
    names
}

/// A folder that holds one GGUF model and no other stands for that.
fn lone_gguf(folder: &Path) -> Result<Option<String>> {
    if Manifest::is_in(folder) || choice::has_safetensors_model(&LocalFolder(folder.into()).names())
    {
        return Ok(None);
    }
    let names = repository_files(folder);
    let mut files = choice::models(&names);
    if files.iter().any(|name| !name.contains('/')) {
        files.retain(|name| !name.contains('/'));
    }
    match files.len() {
        0 if choice::has_only_companions(&names) => {
            Err(Error::OnlyCompanions(folder.display().to_string()))
        }
        0 | 1 => Ok(files.pop()),
        _ => Err(Error::SeveralModels { folder: folder.into(), files }),
    }
}
