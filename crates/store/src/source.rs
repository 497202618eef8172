//! What a name given by the user stands for.

use std::fmt;
use std::path::{Path, PathBuf};

use siskin_model::gguf::Split;
use siskin_model::stays_inside;

use crate::hub::{self, link};
use crate::manifest::Provenance;
use crate::names::{is_name, is_name_character};
use crate::{CATALOG, CatalogEntry, Error, Result, choice};

const MAIN: &str = "main";

/// What can be pulled.
#[derive(Clone, Debug)]
pub enum Source {
    /// Written `OWNER/NAME[@BRANCH][:TAG]`.
    Hub {
        id: String,
        /// A revision that the user named. It tells this source from the repository's usual one.
        branch: Option<String>,
        /// What the hub is asked for.
        revision: String,
        /// A type of GGUF file, such a file's path, or a folder's with a `/` at its end.
        tag: Option<String>,
    },
    Local(PathBuf),
}

impl Source {
    /// Takes a catalog name, a path that exists, a link or a hub id, in that order.
    pub fn parse(text: &str) -> Result<Self> {
        let path = Path::new(text);
        match path.exists() && CATALOG.iter().all(|entry| entry.name != text) {
            true => Ok(Self::Local(std::path::absolute(path).unwrap_or_else(|_| path.into()))),
            false => Self::remote(text),
        }
    }

    /// The same, without a look at the disk.
    pub fn remote(text: &str) -> Result<Self> {
        if let Some(entry) = CATALOG.iter().find(|entry| entry.name == text) {
            Ok(Self::listed(entry))
        } else if link::is_link(text) {
            let id = link::to_id(text, &hub::endpoint());
            id.and_then(|id| Self::on_hub(&id)).ok_or_else(|| Error::BadLink(text.into()))
        } else if let Some(source) = Self::on_hub(text.trim()) {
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
            (Self::Hub { id, branch, tag, .. }, Some(revision)) => {
                Self::Hub { id, branch, revision, tag }
            }
            (local, _) => local,
        }
    }

    /// Whether an install came from here. A path is the same with a `/` or a `/.` at its end.
    pub fn matches(&self, provenance: &Provenance) -> bool {
        match self {
            Self::Local(path) => path == Path::new(&provenance.source),
            Self::Hub { .. } => self.to_string() == provenance.source,
        }
    }

    fn listed(entry: &CatalogEntry) -> Self {
        let tag = entry.tag.map(String::from);
        Self::Hub {
            id: entry.repository.into(),
            branch: None,
            revision: entry.revision.into(),
            tag,
        }
    }

    fn on_hub(text: &str) -> Option<Self> {
        let (text, tag) = text.split_once(':').map_or((text, None), |(id, tag)| (id, Some(tag)));
        let (id, branch) = text.split_once('@').map_or((text, None), |(id, at)| (id, Some(at)));
        let id = id.trim_end_matches('/');
        let (owner, name) = id.split_once('/')?;
        if is_file_name(id) || !is_name(owner) || !is_name(name) || !branch.is_none_or(stays_inside)
        {
            return None;
        }
        let tag = match tag {
            None | Some("latest") => None,
            Some(tag) => Some(canonical_tag(tag)?),
        };
        let branch = branch.filter(|&branch| branch != MAIN);
        let is_listed = |entry: &&CatalogEntry| {
            entry.repository == id
                && branch.is_none_or(|branch| branch == entry.revision)
                && (tag.is_none() || tag.as_deref() == entry.tag)
        };
        Some(match CATALOG.iter().find(is_listed) {
            Some(entry) => Self::listed(entry),
            None => Self::Hub {
                id: id.into(),
                branch: branch.map(String::from),
                revision: branch.unwrap_or(MAIN).into(),
                tag,
            },
        })
    }

    /// The name that it is installed under, unless the user gives one.
    pub fn default_name(&self) -> String {
        let text = self.to_string();
        match (self, CATALOG.iter().find(|entry| Self::listed(entry).to_string() == text)) {
            (Self::Local(path), _) if path.ends_with("..") => {
                local_name(&path.canonicalize().unwrap_or_default())
            }
            (Self::Local(path), _) => local_name(path),
            (Self::Hub { .. }, Some(entry)) => entry.name.into(),
            (Self::Hub { .. }, None) => {
                let name = text.trim_end_matches(".gguf").trim_end_matches('/');
                name.replacen('/', "--", 1).replace(|character| !is_name_character(character), "-")
            }
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Hub { id, branch, tag, .. } => {
                formatter.write_str(id)?;
                branch.iter().try_for_each(|branch| write!(formatter, "@{branch}"))?;
                tag.iter().try_for_each(|tag| write!(formatter, ":{tag}"))
            }
            Self::Local(path) => path.display().fmt(formatter),
        }
    }
}

/// One spelling for each type and each split file, so that another does not download it again.
fn canonical_tag(tag: &str) -> Option<String> {
    if let Some(folder) = tag.strip_suffix('/') {
        stays_inside(folder).then(|| tag.into())
    } else if is_file_name(tag) {
        stays_inside(tag).then(|| Split::of(tag).map_or(tag.into(), |split| split.name(1)))
    } else {
        is_name(tag).then(|| tag.to_uppercase())
    }
}

/// A GGUF file's name, and else the folder's, or its repository's in the Hugging Face cache.
fn local_name(path: &Path) -> String {
    let mut names = path.iter().rev().map(|name| name.to_string_lossy());
    let last = names.clone().next().unwrap_or_default();
    let name: String = match names.clone().take(4).find(|name| name.starts_with("models--")) {
        _ if choice::is_gguf(&last) => choice::stem(&last).into(),
        Some(repository) => repository["models--".len()..].into(),
        None => names.find(|name| !choice::stands_for_its_folder(name)).unwrap_or_default().into(),
    };
    let name = name.replace(|character| !is_name_character(character), "-");
    // A command would take a leading dash for a flag.
    Some(name.trim_start_matches('-')).filter(|name| !name.is_empty()).unwrap_or("model").into()
}

fn is_file_name(text: &str) -> bool {
    choice::is_gguf(text) || text.ends_with(".safetensors")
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
            (" owner/model/\r\n", "owner--model"),
            ("owner/model@main", "owner--model"),
            ("owner/model@refs/pr/3:q8_0", "owner--model-refs-pr-3-Q8_0"),
            ("owner/model:Q8_0/a b-00002-of-00002.gguf", "owner--model-Q8_0-a-b-00001-of-00002"),
            ("https://huggingface.co/owner/model/tree/main/4bit", "owner--model-4bit"),
            ("https://huggingface.co/mlx-community/Qwen3-30B-A3B-4bit/tree/main", "qwen3"),
            ("mlx-community/Qwen3-30B-A3B-4bit@d388dead1515f5e085ef7a0431dd8fadf0886c57", "qwen3"),
            ("mlx-community/Qwen3-30B-A3B-4bit@v2", "mlx-community--Qwen3-30B-A3B-4bit-v2"),
            ("ggml-org/gpt-oss-20b-GGUF", "gpt-oss"),
            ("ggml-org/gpt-oss-20b-GGUF:mxfp4", "gpt-oss"),
            ("ggml-org/gpt-oss-20b-GGUF:F16", "ggml-org--gpt-oss-20b-GGUF-F16"),
        ] {
            assert_eq!(Source::parse(text).unwrap().default_name(), name, "{text}");
        }
    }

    #[test]
    fn no_link_leads_out_of_its_repository() {
        for path in
            ["blob/main/../../a.gguf", "blob/main/%2E%2E/a.gguf", "tree/..", "tree/main/a%0A"]
        {
            let parsed = Source::parse(&format!("https://huggingface.co/owner/model/{path}"));
            assert!(matches!(parsed, Err(Error::BadLink(_))), "{path}: {parsed:?}");
        }
    }

    #[test]
    fn a_path_is_named_after_what_it_holds() {
        for (path, name) in [
            ("/a/my model-00002-of-00003.gguf", "my-model"),
            ("/a/tiny/model.safetensors", "tiny"),
            ("/a/tiny/config.json", "tiny"),
            ("/a/模型 7B.gguf", "7B"),
            ("/a/模型", "model"),
            ("/hub/models--owner--model/snapshots/0123abc", "owner--model"),
            ("/hub/models--owner--model/snapshots/0123abc/m-Q8_0.gguf", "m-Q8_0"),
        ] {
            assert_eq!(local_name(path.as_ref()), name);
        }
    }
}
