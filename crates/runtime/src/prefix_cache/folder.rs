//! The folder of a prefix cache as a whole, with the files of every model and every server.

use std::fs::{self, DirEntry, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use siskin_pager::FileStamps;
use xxhash_rust::xxh3::xxh3_64;

/// How long a cached prompt outlasts its last use.
pub const LIFETIME: Duration = Duration::from_secs(7 * 24 * 60 * 60);
const EXTENSION: &str = "kv";

/// The path of the folder, which need not exist.
#[derive(Clone, Copy, Debug)]
pub struct CacheFolder<'a>(pub &'a Path);

impl CacheFolder<'_> {
    pub fn bytes(self) -> u64 {
        self.files().filter_map(|file| Some(file.metadata().ok()?.len())).sum()
    }

    pub fn remove_all(self) -> io::Result<()> {
        self.remove(|_| true)
    }

    /// Takes the name that was given as [`DiskSettings::model`](super::DiskSettings::model).
    pub fn remove_model(self, model: &str) -> io::Result<()> {
        self.remove(|file| tag_of(file).is_none_or(|it| it == tag(model)))
    }

    /// Also removes files whose names have no model's tag, since no key finds them.
    pub fn remove_expired(self) -> io::Result<()> {
        let age = |file: &DirEntry| file.metadata().ok()?.modified().ok()?.elapsed().ok();
        self.remove(|file| tag_of(file).is_none() || age(file).is_some_and(|age| age > LIFETIME))
    }

    pub(super) fn path(self, model: &str, block: u128) -> PathBuf {
        self.0.join(format!("{}-{block:032x}.{EXTENSION}", tag(model)))
    }

    pub(super) fn files(self) -> impl Iterator<Item = DirEntry> {
        let entries = self.0.read_dir().into_iter().flatten().flatten();
        entries.filter(|entry| entry.path().extension().is_some_and(|it| it == EXTENSION))
    }

    /// Goes on after a file that cannot be removed, and returns the first error.
    fn remove(self, which: impl Fn(&DirEntry) -> bool) -> io::Result<()> {
        let unless_gone = |error: io::Error| match error.kind() {
            io::ErrorKind::NotFound => Ok(()),
            _ => Err(error),
        };
        let listed = self.0.read_dir().map(drop).or_else(unless_gone);
        let removed = self.files().filter(which).map(|file| fs::remove_file(file.path()));
        removed.map(|outcome| outcome.or_else(unless_gone)).fold(listed, Result::and)
    }
}

fn tag(model: &str) -> String {
    format!("{:016x}", xxh3_64(model.as_bytes()))
}

fn tag_of(file: &DirEntry) -> Option<String> {
    Some(file.file_name().to_str()?.split_once('-')?.0.into())
}

pub(crate) fn has_expired(last_used: SystemTime, now: SystemTime) -> bool {
    last_used + LIFETIME < now
}

/// How often the cache had been cleared, by any process, when this was read. The count is stored as
/// a file's length.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Epoch {
    path: PathBuf,
    count: u64,
}

impl Epoch {
    pub fn read(path: &Path) -> Self {
        Self { path: path.into(), count: path.metadata().map_or(0, |file| file.len()) }
    }

    pub fn advance(path: &Path) -> io::Result<()> {
        File::options().append(true).create(true).open(path)?.write_all(b".")
    }

    pub fn latest(&self) -> Self {
        Self::read(&self.path)
    }
}

/// What must stay as it is for computed keys and values to be kept. By default, nothing.
///
/// Whoever clears the cache or removes a model changes one of these first, and removes the files
/// next. A server creates a file first, and looks at these before it writes anything in it. So
/// without any lock, no file escapes both.
#[derive(Clone, Debug, Default)]
pub struct CacheGuard {
    /// The model's files.
    pub files: Arc<FileStamps>,
    pub epoch: Epoch,
}

impl CacheGuard {
    pub(super) fn is_valid(&self) -> bool {
        self.files.check().is_ok() && self.epoch.latest() == self.epoch
    }
}
