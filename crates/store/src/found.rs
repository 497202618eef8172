//! Models that other programs have downloaded. They run in place, and are only ever read.

use std::env;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use siskin_model::gguf::Split;
use siskin_model::{decode_text, describe};

use crate::location::{main_snapshot, repository_files, subfolders};
use crate::source::Source;
use crate::{Location, choice, hub};

/// Of a manifest of Ollama's, or LM Studio's settings.
const MAX_JSON_BYTES: u64 = 1 << 20;
const OLLAMA_REGISTRY: &str = "registry.ollama.ai";
const OLLAMA_WEIGHTS: &str = "application/vnd.ollama.image.model";
const OLLAMA_PROJECTOR: &str = "application/vnd.ollama.image.projector";
/// Where Ollama's service for Linux keeps its models.
const OLLAMA_SERVICE: &str = "/usr/share/ollama/.ollama/models";

#[derive(Clone, Debug)]
pub struct Found {
    /// As its program calls it: a hub id with the type of a GGUF file, or Ollama's name and tag.
    pub name: String,
    pub path: PathBuf,
    /// Whose folder it is in.
    pub program: &'static str,
    /// Of its weights' files.
    pub bytes: u64,
}

impl Found {
    /// All that look like models, in the order of their names. Of two with one name, Hugging Face's
    /// is taken.
    pub fn all() -> Vec<Self> {
        let mut all = Vec::new();
        all.extend(hub::cache().iter().flat_map(|cache| in_hub_cache(cache)));
        all.extend(lm_studio_folders().iter().flat_map(|folder| in_lm_studio(folder)));
        all.extend(ollama_folders().iter().flat_map(|folder| in_ollama(folder)));
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all.dedup_by(|later, first| later.name == first.name);
        all
    }

    /// Takes any case, and leaves out what Ollama and `pull` do: `:latest`, or a GGUF file's type.
    pub fn named(text: &str) -> Option<Self> {
        let all = Self::all();
        let exact = |name: &str| all.iter().find(|it| it.name.eq_ignore_ascii_case(name));
        let by_type = || {
            let Source::Hub { id, branch: None, tag, .. } = Source::remote(text).ok()? else {
                return None;
            };
            let prefix = format!("{id}:").to_lowercase();
            let files =
                Vec::from_iter(all.iter().filter(|it| it.name.to_lowercase().starts_with(&prefix)));
            let names = Vec::from_iter(files.iter().map(|it| file_name(&it.path)));
            let chosen = choice::choose(&names, tag.as_deref());
            let whole = exact(&id).filter(|_| tag.is_none());
            whole.or_else(|| files.into_iter().find(|it| Some(&file_name(&it.path)) == chosen))
        };
        let by_id = || by_type().filter(|_| text.contains('/'));
        exact(text).or_else(|| exact(&format!("{text}:latest"))).or_else(by_id).cloned()
    }

    /// Whether it is whole, and of a family that Siskin has. This reads its headers.
    pub fn runs(&self) -> bool {
        let checkpoint = Location::at(&self.path).and_then(|location| location.checkpoint());
        checkpoint.is_ok_and(|checkpoint| describe(&checkpoint).is_ok())
    }
}

fn in_hub_cache(cache: &Path) -> Vec<Found> {
    let repository = |folder: String| {
        let (owner, name) = folder.strip_prefix("models--")?.split_once("--")?;
        let snapshot = main_snapshot(&cache.join(&folder))?;
        Some(in_repository(&format!("{owner}/{name}"), &snapshot, "Hugging Face"))
    };
    subfolders(cache).into_iter().filter_map(repository).flatten().collect()
}

fn lm_studio_folders() -> Vec<PathBuf> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Settings {
        downloads_folder: PathBuf,
    }
    let homes = env::home_dir().map(|home| [home.join(".lmstudio"), home.join(".cache/lm-studio")]);
    let models = |home: PathBuf| match read_json::<Settings>(&home.join("settings.json")) {
        Some(settings) => home.join(settings.downloads_folder),
        None => home.join("models"),
    };
    homes.into_iter().flatten().map(models).collect()
}

fn in_lm_studio(folder: &Path) -> Vec<Found> {
    let repository = |id: String| in_repository(&id, &folder.join(&id), "LM Studio");
    two_levels(folder).into_iter().flat_map(repository).collect()
}

/// A download of a hub's repository: its safetensors, and each of its GGUF models.
fn in_repository(id: &str, folder: &Path, program: &'static str) -> Vec<Found> {
    let (names, mut found) = (repository_files(folder), Vec::new());
    let size = |name: &String| folder.join(name).metadata().map_or(0, |file| file.len());
    if choice::has_safetensors_model(&names) {
        let shards = names.iter().filter(|it| it.ends_with(".safetensors") && !it.contains('/'));
        found.push(Found {
            name: id.into(),
            path: folder.into(),
            program,
            bytes: shards.map(size).sum(),
        });
    }
    let models = choice::models(&names);
    for file in &models {
        let kind = choice::stem(file).rsplit(['-', '.']).next().unwrap_or_default().to_uppercase();
        let is_type = kind.contains(|it: char| it.is_ascii_digit());
        let tag = if is_type && choice::choose(&models, Some(&kind)) == Some(file) {
            &kind
        } else {
            file
        };
        let is_part =
            |name: &&String| Split::of(name).map_or(*name == file, |it| it.name(1) == *file);
        let bytes = names.iter().filter(is_part).map(size).sum();
        found.push(Found { name: format!("{id}:{tag}"), path: folder.join(file), program, bytes });
    }
    found
}

fn ollama_folders() -> Vec<PathBuf> {
    let usual = env::home_dir().map(|home| home.join(".ollama/models"));
    match hub::path_variable("OLLAMA_MODELS") {
        Some(named) => vec![named],
        None => usual.into_iter().chain([OLLAMA_SERVICE.into()]).collect(),
    }
}

fn in_ollama(folder: &Path) -> Vec<Found> {
    let found = |(name, manifest): (String, PathBuf)| {
        let path = folder.join("blobs").join(ollama_blob(&manifest, OLLAMA_WEIGHTS)?);
        Some(Found { name, bytes: path.metadata().ok()?.len(), path, program: "Ollama" })
    };
    ollama_manifests(folder).into_iter().filter_map(found).collect()
}

/// The blob that one of Ollama's manifests has as the projector for these weights.
pub(crate) fn ollama_projector(blobs: &Path, weights: &str) -> Option<String> {
    if !weights.starts_with("sha256-") {
        return None;
    }
    let mut manifests = ollama_manifests(&blobs.join(".."));
    manifests.sort();
    manifests.retain(|(_, path)| ollama_blob(path, OLLAMA_WEIGHTS).is_some_and(|it| it == weights));
    let projectors = manifests.iter().filter_map(|(_, path)| ollama_blob(path, OLLAMA_PROJECTOR));
    projectors.into_iter().find(|blob| blobs.join(blob).is_file())
}

/// Each model's name, and its manifest at `manifests/HOST/NAMESPACE/MODEL/TAG`.
fn ollama_manifests(folder: &Path) -> Vec<(String, PathBuf)> {
    let (manifests, mut found) = (folder.join("manifests"), Vec::new());
    for namespace in two_levels(&manifests) {
        for model in subfolders(&manifests.join(&namespace)) {
            let full = format!("{namespace}/{model}");
            let short = full.strip_prefix(&format!("{OLLAMA_REGISTRY}/"));
            let name = short.map_or(&*full, |name| name.strip_prefix("library/").unwrap_or(name));
            for tag in manifests.join(&full).read_dir().into_iter().flatten().flatten() {
                found.push((format!("{name}:{}", tag.file_name().to_string_lossy()), tag.path()));
            }
        }
    }
    found
}

/// The file's name of a manifest's layer.
fn ollama_blob(manifest: &Path, media_type: &str) -> Option<String> {
    #[derive(Deserialize)]
    struct Manifest {
        layers: Vec<Layer>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Layer {
        media_type: String,
        digest: String,
    }
    let Manifest { layers } = read_json(manifest)?;
    let digest = layers.into_iter().find(|layer| layer.media_type == media_type)?.digest;
    let hash = digest.strip_prefix("sha256:").filter(|hash| hex::decode(hash).is_ok())?;
    Some(format!("sha256-{hash}"))
}

/// Each folder inside a folder of this one, as `OUTER/INNER`.
fn two_levels(folder: &Path) -> Vec<String> {
    let inside = |outer: String| {
        subfolders(&folder.join(&outer)).into_iter().map(move |inner| format!("{outer}/{inner}"))
    };
    subfolders(folder).into_iter().flat_map(inside).collect()
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let mut bytes = Vec::new();
    decode_text(File::open(path).ok()?).take(MAX_JSON_BYTES).read_to_end(&mut bytes).ok()?;
    serde_json::from_slice(&bytes).ok()
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}
