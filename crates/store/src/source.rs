//! What a name given by the user stands for.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::manifest::Provenance;
use crate::{CATALOG, CatalogEntry, Error, Result, choice};

/// How Ollama, and a browser's address bar, name the hub.
const HUB_PREFIXES: [&str; 2] = ["hf.co/", "huggingface.co/"];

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

impl Source {
    /// Takes a catalog name, a path that exists, or a hub id, in that order.
    pub fn parse(text: &str) -> Result<Self> {
        let path = Path::new(text);
        if let Some(entry) = CATALOG.iter().find(|entry| entry.name == text) {
            Ok(Self::listed(entry))
        } else if path.exists() {
            Ok(Self::Local(std::path::absolute(path).unwrap_or_else(|_| path.into())))
        } else if let Some(source) = Self::on_hub(text) {
            Ok(source)
        } else if is_file_name(text) || text.contains(['/', '\\']) {
            Err(Error::NoSuchPath(text.into()))
        } else {
            Err(Error::Unknown { name: text.into(), similar: None })
        }
    }

    /// The source of an earlier pull, as the user named it.
    pub fn named(Provenance { source, revision, .. }: &Provenance) -> Self {
        let hub = revision.as_ref().and_then(|_| Self::on_hub(source));
        hub.unwrap_or_else(|| Self::Local(source.into()))
    }

    /// The same, at the commit that the pull pinned.
    pub fn recorded(provenance: &Provenance) -> Self {
        match (Self::named(provenance), provenance.revision.clone()) {
            (Self::Hub { id, tag, .. }, Some(revision)) => Self::Hub { id, revision, tag },
            (local, _) => local,
        }
    }

    fn listed(entry: &CatalogEntry) -> Self {
        let tag = entry.tag.map(String::from);
        Self::Hub { id: entry.repository.into(), revision: entry.revision.into(), tag }
    }

    fn on_hub(text: &str) -> Option<Self> {
        let address = text.trim_start_matches("https://");
        let text = HUB_PREFIXES.iter().find_map(|host| address.strip_prefix(host)).unwrap_or(text);
        let (id, tag) = text.split_once(':').map_or((text, None), |(id, tag)| (id, Some(tag)));
        let (owner, name) = id.split_once('/')?;
        if is_file_name(id) || ![owner, name].into_iter().chain(tag).all(is_name) {
            return None;
        }
        // One spelling for each type, so that another does not download it again.
        let spell = |tag: &str| if is_file_name(tag) { tag.into() } else { tag.to_uppercase() };
        let tag = tag.filter(|&tag| tag != "latest").map(spell);
        let is_listed = |entry: &&CatalogEntry| {
            entry.repository == id && (tag.is_none() || tag.as_deref() == entry.tag)
        };
        Some(match CATALOG.iter().find(is_listed) {
            Some(entry) => Self::listed(entry),
            None => Self::Hub { id: id.into(), revision: "main".into(), tag },
        })
    }

    /// The name that it is installed under, unless the user gives one.
    pub fn default_name(&self) -> String {
        let text = self.to_string();
        match (self, CATALOG.iter().find(|entry| Self::listed(entry).to_string() == text)) {
            (Self::Local(path), _) => local_name(path),
            (Self::Hub { .. }, Some(entry)) => entry.name.into(),
            (Self::Hub { .. }, None) => {
                text.trim_end_matches(".gguf").replace('/', "--").replace(':', "-")
            }
        }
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

/// A GGUF file's name, and else the folder's, or its repository's in the Hugging Face cache.
fn local_name(path: &Path) -> String {
    let mut names = path.iter().rev().map(|name| name.to_string_lossy());
    let last = names.clone().next().unwrap_or_default();
    let name = match names.clone().take(4).find(|name| name.starts_with("models--")) {
        _ if last.ends_with(".gguf") => choice::stem(&last).into(),
        Some(repository) => repository["models--".len()..].into(),
        None => names.find(|name| !is_file_name(name)).unwrap_or_default().into_owned(),
    };
    name.replace(|character| !is_name_character(character), "-")
}

fn is_file_name(text: &str) -> bool {
    text.ends_with(".gguf") || text.ends_with(".safetensors")
}

/// Whether this is safe as one component of a path or a URL.
pub fn is_name(text: &str) -> bool {
    (1..=200).contains(&text.len()) && !text.starts_with('.') && text.chars().all(is_name_character)
}

/// Whether a folder can have this name on every system. Windows drops a last dot, and keeps some
/// names for devices.
pub fn is_portable_name(text: &str) -> bool {
    let stem = text.split('.').next().unwrap_or_default().to_ascii_lowercase();
    let is_device = matches!(
        stem.as_bytes(),
        b"con"
            | b"prn"
            | b"aux"
            | b"nul"
            | [b'c', b'o', b'm', b'0'..=b'9']
            | [b'l', b'p', b't', b'0'..=b'9']
    );
    is_name(text) && !text.ends_with('.') && !is_device
}

fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || ".-_".contains(character)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_spellings_of_a_hub_id_share_a_name() {
        for (text, name) in [
            ("owner/model:q4_k_m", "owner--model-Q4_K_M"),
            ("hf.co/owner/model:Q4_K_M", "owner--model-Q4_K_M"),
            ("https://huggingface.co/owner/model", "owner--model"),
            ("owner/model:latest", "owner--model"),
            ("owner/model:a-Q4_0.gguf", "owner--model-a-Q4_0"),
            ("ggml-org/gpt-oss-20b-GGUF", "gpt-oss"),
            ("ggml-org/gpt-oss-20b-GGUF:mxfp4", "gpt-oss"),
            ("ggml-org/gpt-oss-20b-GGUF:F16", "ggml-org--gpt-oss-20b-GGUF-F16"),
        ] {
            assert_eq!(Source::parse(text).unwrap().default_name(), name, "{text}");
        }
    }

    #[test]
    fn a_path_is_named_after_what_it_holds() {
        for (path, name) in [
            ("/a/my model-00002-of-00003.gguf", "my-model"),
            ("/a/tiny/model.safetensors", "tiny"),
            ("/hub/models--owner--model/snapshots/0123abc", "owner--model"),
            ("/hub/models--owner--model/snapshots/0123abc/m-Q8_0.gguf", "m-Q8_0"),
        ] {
            assert_eq!(local_name(path.as_ref()), name);
        }
    }
}
