//! Which files a model is read from, and what tells them from another model's.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use siskin_pager::FileStamps;
use siskin_store::{FoundPart, Location, Part};
use xxhash_rust::xxh3::Xxh3Default;

use crate::advice::Internal;
use crate::working::JOB_BYTES;
use crate::{Error, ErrorKind, Result, Store};

/// What an install has beside its weights, its manifest and the files that it copied.
const INSTALL_FILES: [&str; 2] = ["checksums.bin", "gguf-header.bin"];
const MANIFEST: &str = "siskin.json";
const CONFIG_FILES: [&str; 2] = ["config.json", "model.safetensors.index.json"];

/// A file up to this size is hashed whole. Of a larger one, evenly spread samples are.
const WHOLE_BYTES: u64 = 64 << 20;
const SAMPLE_BYTES: u64 = 16 << 10;
/// For a hash that alone tells models apart.
const MANY_SAMPLES: u64 = 4096;
/// For one that is taken at every start, and only backs up the files' times.
const FEW_SAMPLES: u64 = 32;

/// A model's files, as they were before it was loaded.
#[derive(Clone)]
pub struct ModelFiles {
    /// The folder, if it is an install.
    install: Option<PathBuf>,
    paths: Vec<PathBuf>,
    /// Those that are watched and not hashed. The manifest names the source, and a drafter changes no answer.
    others: Vec<PathBuf>,
    pub stamps: Arc<FileStamps>,
}

impl ModelFiles {
    pub fn at(location: &Location) -> Result<Self> {
        let checkpoint = location.checkpoint().map_err(Internal::public)?;
        let folder = &location.folder.0;
        // A program may change its working folder.
        let folder = std::path::absolute(Path::new(".").join(folder)).unwrap_or(folder.clone());
        let mut names = Vec::from_iter(checkpoint.files.iter().map(String::as_str));
        let install = (names == ["weights.bin"]).then(|| folder.clone());
        if install.is_some() {
            names.extend(INSTALL_FILES);
        }
        if !checkpoint.is_gguf() {
            names.extend(CONFIG_FILES);
            names.extend(siskin_text::FILES);
            names.extend(siskin_model::EMBEDDER_FILES);
        }
        let paths = names.into_iter().map(|name| folder.join(name)).filter(|path| path.exists());
        let mut others = Vec::from_iter(install.iter().map(|folder| folder.join(MANIFEST)));
        if let Ok(Some(FoundPart { prefix, checkpoint, .. })) = location.part(Part::Drafter) {
            others.extend(checkpoint.files.iter().map(|name| folder.join(&prefix).join(name)));
        }
        Ok(Self::with(install, paths.collect(), others))
    }

    fn with(install: Option<PathBuf>, paths: Vec<PathBuf>, others: Vec<PathBuf>) -> Self {
        let stamps = FileStamps::take(&[&paths[..], &others].concat()).into();
        Self { install, paths, others, stamps }
    }

    /// Watches these too, from now on.
    pub fn watching(self, more: impl Iterator<Item = PathBuf>) -> Self {
        let more = more.filter_map(|path| std::path::absolute(path).ok());
        let more = Vec::from_iter(more.filter(|path| !self.paths.contains(path)));
        // Files that have changed since they were read must still show it.
        match more.is_empty() || self.check().is_err() {
            true => self,
            false => Self::with(self.install, self.paths, [self.others, more].concat()),
        }
    }

    /// The same files, as they are now.
    pub fn again(&self) -> Self {
        Self::with(self.install.clone(), self.paths.clone(), self.others.clone())
    }

    /// Fails if they have changed.
    pub fn check(&self) -> Result<()> {
        self.stamps.check().map_err(Internal::public)
    }

    /// A hash of their contents, which a copy of them shares.
    pub fn fingerprint(&self) -> Result<String> {
        self.hash(MANY_SAMPLES)
    }

    /// A quicker one.
    pub fn digest(&self) -> Result<String> {
        self.hash(FEW_SAMPLES)
    }

    /// Whether they surely hold the model that had this digest. An install's checksums vouch for
    /// its weights, and nothing does for a large file that runs in place.
    pub fn still_hold(&self, digest: &str, goes_on: impl Fn() -> bool) -> bool {
        let is_small = |path: &PathBuf| path.metadata().is_ok_and(|it| it.len() <= WHOLE_BYTES);
        let is_intact = |folder: &PathBuf| {
            let flow =
                |_| if goes_on() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) };
            Store::at(folder).verify(&folder.to_string_lossy(), flow).is_ok_and(|it| it.is_empty())
        };
        self.digest().is_ok_and(|now| now == digest)
            && self.install.as_ref().map_or_else(|| self.paths.iter().all(is_small), is_intact)
            && self.check().is_ok()
    }

    fn hash(&self, samples: u64) -> Result<String> {
        let mut hasher = Xxh3Default::new();
        for path in &self.paths {
            hash_file(path, samples, &mut hasher).map_err(|error| {
                Error::new(ErrorKind::Io, format!("cannot read {}: {error}.", path.display()))
            })?;
        }
        self.check().map(|()| format!("{:016x}", hasher.digest()))
    }
}

/// The most that it takes to read a model's headers and its tokenizer.
pub fn reading_bytes(path: &Path) -> u64 {
    const BASE_BYTES: u64 = 8 << 20;
    /// As text, as parsed, and as tables.
    const COPIES: u64 = 8;
    let Ok(location) = Location::at(path) else { return BASE_BYTES };
    let size = |path: PathBuf| path.metadata().map_or(0, |file| file.len());
    let names =
        INSTALL_FILES.into_iter().chain([MANIFEST]).chain(CONFIG_FILES).chain(siskin_text::FILES);
    let bytes: u64 = names.map(|name| size(location.folder.0.join(name))).sum();
    // Nothing short of reading a GGUF file tells how much of it is its header.
    let gguf = location.gguf.map_or(0, |name| size(location.folder.0.join(name)));
    (BASE_BYTES + COPIES * (bytes + gguf)).min(JOB_BYTES)
}

/// What clients see a model as.
pub fn name_of(path: &Path) -> String {
    let path = path.canonicalize().ok().filter(|_| path.is_dir()).unwrap_or(path.into());
    path.file_name().unwrap_or_default().to_string_lossy().trim_end_matches(".gguf").into()
}

fn hash_file(path: &Path, samples: u64, hasher: &mut Xxh3Default) -> io::Result<()> {
    let (mut file, mut sample) = (File::open(path)?, Vec::new());
    let length = file.metadata()?.len();
    hasher.update(&length.to_le_bytes());
    let stride = if length <= WHOLE_BYTES { SAMPLE_BYTES } else { length.div_ceil(samples) };
    for offset in (0..length).step_by(stride as usize) {
        sample.clear();
        file.seek(SeekFrom::Start(offset))?;
        (&file).take(SAMPLE_BYTES).read_to_end(&mut sample)?;
        hasher.update(&sample);
    }
    Ok(())
}
