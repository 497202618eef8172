//! What a name given by the user stands for.

use std::fmt;
use std::path::{Path, PathBuf};

use siskin_model::{Checkpoint, Folder, LocalFolder};

use crate::hub::Repository;
use crate::manifest::Manifest;
use crate::{CATALOG, Error, Result};

/// A model on this machine: a GGUF file, a folder of safetensors, or an installed model.
#[derive(Clone, Debug)]
pub struct Location {
    pub folder: LocalFolder,
    gguf: Option<String>,
}

impl Location {
    pub fn at(path: &Path) -> Result<Self> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let parent = LocalFolder(path.parent().unwrap_or(path).into());
        Ok(match path {
            _ if path.is_dir() => Self { folder: LocalFolder(path.into()), gguf: lone_gguf(path) },
            _ if !path.exists() => return Err(Error::NoSuchPath(path.display().to_string())),
            _ if name.ends_with(".safetensors") => Self { folder: parent, gguf: None },
            _ => Self { folder: parent, gguf: Some(name.into()) },
        })
    }

    pub fn checkpoint(&self) -> Result<Checkpoint> {
        match (&self.gguf, Manifest::is_in(&self.folder.0)) {
            (None, true) => Manifest::read(&self.folder.0)?.checkpoint(&self.folder),
            (gguf, _) => Ok(Checkpoint::read(&self.folder, gguf.as_deref())?),
        }
    }
}

/// A folder that holds one GGUF file and no other model stands for that file.
fn lone_gguf(folder: &Path) -> Option<String> {
    if Manifest::is_in(folder) || folder.join("config.json").exists() {
        return None;
    }
    let names =
        folder.read_dir().ok()?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    <[String; 1]>::try_from(ggufs(names, "")).ok().map(|[name]| name)
}

/// The GGUF files whose names end in `tag`, other than vision projectors.
fn ggufs(names: impl IntoIterator<Item = String>, tag: &str) -> Vec<String> {
    let ending = format!("{}.gguf", tag.to_lowercase());
    let fits = |name: &String| name.to_lowercase().ends_with(&ending) && !name.contains("mmproj");
    names.into_iter().filter(fits).collect()
}

/// What can be pulled.
#[derive(Clone, Debug)]
pub enum Source {
    /// `tag` chooses among GGUF files.
    Hub {
        id: String,
        revision: String,
        tag: Option<String>,
    },
    Local(PathBuf),
}

/// A source that is ready to be read.
pub struct Opened {
    pub folder: Box<dyn Folder>,
    pub gguf: Option<String>,
    pub revision: Option<String>,
}

impl Source {
    /// Takes a catalog name, a path that exists, or a hub id, in that order.
    pub fn parse(text: &str) -> Result<Self> {
        let listed = CATALOG.iter().find(|entry| text == entry.name || text == entry.repository);
        let path = Path::new(text);
        if path.exists() && listed.is_none_or(|entry| text != entry.name) {
            return Ok(Self::Local(std::path::absolute(path).unwrap_or_else(|_| path.into())));
        }
        if let Some(entry) = listed {
            return Ok(Self::Hub {
                id: entry.repository.into(),
                revision: entry.revision.into(),
                tag: None,
            });
        }
        let (id, tag) = text.split_once(':').map_or((text, None), |(id, tag)| (id, Some(tag)));
        let is_file = [".gguf", ".safetensors"].iter().any(|ending| text.ends_with(ending));
        match id.split_once('/') {
            Some((owner, name))
                if !is_file && [owner, name].into_iter().chain(tag).all(is_name) =>
            {
                Ok(Self::Hub { id: id.into(), revision: "main".into(), tag: tag.map(String::from) })
            }
            _ if is_file || text.contains(['/', '\\']) => Err(Error::NoSuchPath(text.into())),
            _ => Err(Error::Unknown(text.into())),
        }
    }

    /// The name that it is installed under, unless the user gives one.
    pub fn default_name(&self) -> String {
        match self {
            Self::Hub { id, tag, .. } => {
                match CATALOG.iter().find(|entry| entry.repository == id) {
                    Some(entry) if tag.is_none() => entry.name.into(),
                    _ => self.to_string().replace('/', "--").replace(':', "-"),
                }
            }
            Self::Local(path) => {
                let name = path.file_name().unwrap_or_default().to_string_lossy();
                name.trim_end_matches(".gguf").into()
            }
        }
    }

    pub fn open(&self) -> Result<Opened> {
        let (id, revision, tag) = match self {
            Self::Hub { id, revision, tag } => (id, revision, tag),
            Self::Local(path) => {
                let Location { folder, gguf } = Location::at(path)?;
                return Ok(Opened { folder: Box::new(folder), gguf, revision: None });
            }
        };
        let mut repository = Repository::new(id, revision);
        let names = repository.pin()?;
        let has_safetensors = names.iter().any(|name| name.ends_with(".safetensors"));
        let all = ggufs(names, "");
        let gguf = match (tag, &ggufs(all.clone(), tag.as_deref().unwrap_or(""))[..]) {
            (None, found) if has_safetensors || found.is_empty() => None,
            (_, [only]) => Some(only.clone()),
            _ => return Err(Error::WhichFile { id: id.clone(), files: all }),
        };
        let revision = Some(repository.revision.clone());
        let folder: Box<dyn Folder> = Box::new(repository);
        if gguf.is_none() && !folder.contains("config.json")? {
            return Err(Error::NotOnHub { id: id.clone(), url: folder.locate("config.json") });
        }
        Ok(Opened { folder, gguf, revision })
    }
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Hub { id, tag: Some(tag), .. } => write!(formatter, "{id}:{tag}"),
            Self::Hub { id, .. } => formatter.write_str(id),
            Self::Local(path) => path.display().fmt(formatter),
        }
    }
}

/// Whether this is safe as one component of a path or a URL.
pub fn is_name(text: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
    (1..=200).contains(&text.len()) && !text.starts_with('.') && text.bytes().all(allowed)
}
