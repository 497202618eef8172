use std::time::UNIX_EPOCH;

use siskin_model::{Folder, LocalFolder};

use crate::hub::Repository;
use crate::source::Source;
use crate::{Error, Location, Reporter, Result, choice};

/// The files of a source, ready to be read.
pub enum Origin<'a> {
    Local(LocalFolder),
    Hub(Box<Repository<'a>>),
}

impl<'a> Origin<'a> {
    /// Also returns the GGUF file to read, if the model is one.
    pub fn open(source: &Source, reporter: &Reporter<'a>) -> Result<(Self, Option<String>)> {
        let (id, revision, tag) = match source {
            Source::Hub { id, revision, tag, .. } => (id, revision, tag.as_deref()),
            Source::Local(path) => {
                let location = Location::at(path)?;
                if location.is_installed() {
                    return Err(Error::AlreadyInstalled(path.clone()));
                }
                return Ok((Self::Local(location.folder), location.gguf));
            }
        };
        let (subfolder, tag) = match tag {
            Some(folder) if folder.ends_with('/') => (folder, None),
            tag => ("", tag),
        };
        let origin = Self::Hub(Repository::pin(id, revision, subfolder, reporter.clone())?.into());
        let names = origin.folder().names();
        if names.is_empty() && tag.is_none() && !origin.folder().contains("config.json")? {
            return Err(Error::NotOnHub(source.to_string()));
        }
        Ok((origin, gguf_among(&names, id, subfolder, tag)?))
    }

    /// The same for a source's vision encoder, which GGUF keeps in a file of its own.
    pub fn open_vision(source: &Source, reporter: &Reporter<'a>) -> Result<(Self, Option<String>)> {
        let (id, revision, tag) = match source {
            Source::Hub { id, revision, tag, .. } => (id, revision, tag.as_deref()),
            Source::Local(path) => {
                // A folder of projectors alone, or with several models, is no model.
                let folder = LocalFolder(path.clone());
                let names = folder.names();
                if !choice::has_safetensors_model(&names)
                    && Location::at(path).is_err()
                    && let Some(projector) = choice::projector(&names, None)
                {
                    return Ok((Self::Local(folder), Some(projector.clone())));
                }
                let (origin, gguf) = Self::open(source, reporter)?;
                let is_named = gguf.as_deref().is_some_and(choice::is_projector);
                let beside = Location::at(path)?.projector().filter(|_| !is_named);
                return Ok((origin, beside.or(gguf)));
            }
        };
        let repository = Repository::pin(id, revision, "", reporter.clone())?;
        let names = repository.names();
        let is_named = match tag {
            Some(folder) if folder.ends_with('/') => {
                names.contains(&format!("{folder}config.json"))
            }
            Some(file) => choice::is_gguf(file) && choice::is_projector(file),
            None => choice::has_safetensors_model(&names),
        };
        let models = choice::models(&names);
        let model = choice::choose(&models, tag).map(String::as_str);
        match choice::projector(&names, model).filter(|_| !is_named) {
            Some(projector) => Ok((Self::Hub(repository.into()), Some(projector.clone()))),
            None => Self::open(source, reporter),
        }
    }

    pub fn folder(&self) -> &(dyn Folder + 'a) {
        match self {
            Self::Local(folder) => folder,
            Self::Hub(repository) => &**repository,
        }
    }

    pub fn into_folder(self) -> Box<dyn Folder + 'a> {
        match self {
            Self::Local(folder) => Box::new(folder),
            Self::Hub(repository) => repository,
        }
    }

    pub fn revision(&self) -> Option<String> {
        match self {
            Self::Local(_) => None,
            Self::Hub(repository) => Some(repository.revision().into()),
        }
    }

    /// Whether a read can begin anywhere, and not only at the start of a file.
    pub fn can_seek(&self) -> bool {
        !matches!(self, Self::Hub(repository) if repository.ignores_ranges())
    }

    pub fn sha256(&self, name: &str) -> Result<Option<[u8; 32]>> {
        let Self::Hub(repository) = self else { return Ok(None) };
        Ok(repository.sha256(name).map_err(|error| self.folder().failure(name, error))?)
    }

    /// The error for a file that does not have that hash.
    pub fn wrong_hash(&self, name: &str) -> Error {
        match self {
            Self::Hub(repository) => {
                repository.cached(name).ok().flatten().map(Error::WrongInCache)
            }
            Self::Local(_) => None,
        }
        .unwrap_or_else(|| Error::WrongHash(self.folder().locate(name)))
    }

    /// Words that change when a file does.
    pub fn stamp(&self, name: &str) -> Result<String> {
        let version = match self {
            Self::Hub(_) => self.sha256(name)?.map(hex::encode),
            Self::Local(folder) => {
                let time = folder.0.join(name).metadata().and_then(|file| file.modified()).ok();
                let age = time.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
                age.map(|age| age.as_nanos().to_string())
            }
        };
        Ok(format!("{name} {} {}", self.folder().length(name)?, version.unwrap_or_default()))
    }
}

/// The GGUF file that a tag stands for, or `None` for safetensors. A mirror may list no names.
fn gguf_among(
    names: &[String],
    id: &str,
    subfolder: &str,
    tag: Option<&str>,
) -> Result<Option<String>> {
    let is_file = |tag: &&str| {
        choice::is_gguf(tag) && (names.is_empty() || names.iter().any(|name| name == tag))
    };
    if let Some(file) = tag.filter(is_file) {
        return Ok(Some(file.into()));
    } else if tag.is_none() && choice::has_safetensors_model(names) {
        return Ok(None);
    }
    let models = choice::models(names);
    match choice::choose(&models, tag) {
        Some(name) => Ok(Some(name.clone())),
        None if !models.is_empty() => {
            let files = models.iter().map(|name| format!("{subfolder}{name}")).collect();
            Err(Error::WhichFile { id: id.into(), files })
        }
        None if choice::has_only_companions(names) && !choice::has_safetensors_model(names) => {
            Err(Error::OnlyCompanions(id.into()))
        }
        None if tag.is_some() => Err(Error::NoGguf(id.into())),
        None => Ok(None),
    }
}
