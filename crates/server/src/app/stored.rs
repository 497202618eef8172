//! Files of JSON that carry their format's version, and are replaced whole or not at all.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::json::MAX_BODY_BYTES;

const VERSION: u64 = 1;
/// More than is ever written.
const MAX_BYTES: u64 = 2 * MAX_BODY_BYTES as u64;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {source}. Check its permissions.", path.display())]
    Read { path: PathBuf, source: io::Error },
    #[error("cannot write {}: {source}. Check the disk and its free space.", path.display())]
    Write { path: PathBuf, source: io::Error },
    #[error("{} is damaged: {source}. Mend it or remove it.", path.display())]
    Damaged { path: PathBuf, source: serde_json::Error },
    #[error("{} was written by a newer Siskin (format {version}). Upgrade Siskin.", path.display())]
    Newer { path: PathBuf, version: u64 },
}

#[derive(Serialize)]
struct Versioned<T> {
    format_version: u64,
    #[serde(flatten)]
    contents: T,
}

#[derive(Deserialize)]
struct Version {
    format_version: u64,
}

/// `None` if there is no such file.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read.map_err(|source| Error::Read { path: path.into(), source })?,
    };
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let damaged = |source| Error::Damaged { path: path.into(), source };
    match serde_json::from_slice::<Version>(bytes).map_err(damaged)?.format_version {
        ..=VERSION => serde_json::from_slice(bytes).map(Some).map_err(damaged),
        version => Err(Error::Newer { path: path.into(), version }),
    }
}

/// Only the user can read the file.
pub fn write(path: &Path, contents: impl Serialize) -> Result<(), Error> {
    let folder = path.parent().expect("a file is in a folder");
    let replace = || {
        let bytes = serde_json::to_vec(&Versioned { format_version: VERSION, contents })?;
        fs::create_dir_all(folder)?;
        let mut file = NamedTempFile::new_in(folder)?;
        file.write_all(&bytes)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    };
    replace().map_err(|source| Error::Write { path: path.into(), source })
}
