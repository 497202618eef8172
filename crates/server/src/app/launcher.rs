//! A private file that leads a browser into the app. Any user can read a browser's arguments, so
//! the secret cannot be in an address that it is started with.
//!
//! A server holds a lock on its launcher. That tells it from any other program on its port, which
//! must not be given the secret.

use std::fs::{self, File, Metadata, TryLockError};
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use siskin_store::stored;
use tempfile::NamedTempFile;

use super::secret::Secret;

const FOLDER: &str = "servers";
const MAX_BYTES: u64 = 4096;

#[derive(Debug)]
pub struct Launcher {
    path: PathBuf,
    _locked: File,
}

impl Launcher {
    pub fn create(home: &Path, address: SocketAddr, secret: &Secret) -> io::Result<Self> {
        let (folder, path) = (home.join(FOLDER), path(home, address));
        fs::create_dir_all(&folder)?;
        let _turn = turn(home);
        remove_abandoned(&folder);
        let mut file = NamedTempFile::new_in(folder)?;
        // A browser never sends a fragment, and the page takes it out of the address.
        let target = format!("http://{address}/#secret={}", secret.reveal());
        write!(
            file,
            "<!doctype html>\n<title>Siskin</title>\n\
             <meta http-equiv=\"refresh\" content=\"0; url={target}\">\n\
             <a href=\"{target}\">Open Siskin</a>\n"
        )?;
        // Windows would keep the browser from reading under an exclusive lock. Where there are no
        // locks, a second `siskin app` merely starts a server of its own.
        let _ = file.as_file().lock_shared();
        Ok(Self { _locked: file.persist(&path)?, path })
    }

    /// That of the server of this home which runs at this address, if one does.
    pub fn find(home: &Path, address: SocketAddr) -> Option<PathBuf> {
        let _turn = turn(home);
        Some(path(home, address)).filter(|path| is_held(path))
    }

    /// The address and the secret of each server that this user runs in this home, the oldest first.
    pub fn running(home: &Path) -> Vec<(SocketAddr, String)> {
        let entries = Vec::from_iter(home.join(FOLDER).read_dir().into_iter().flatten().flatten());
        let _turn = (!entries.is_empty()).then(|| turn(home));
        let mut all = Vec::from_iter(entries.iter().filter_map(|entry| {
            let file = File::open(entry.path()).ok()?;
            let metadata = file.metadata().ok().filter(is_private)?;
            matches!(file.try_lock(), Err(TryLockError::WouldBlock)).then_some(())?;
            let text = io::read_to_string(file.take(MAX_BYTES)).ok()?;
            let target = text.split_once("href=\"http://")?.1.split_once('"')?.0;
            let (address, secret) = target.split_once("/#secret=")?;
            Some((metadata.modified().ok(), address.parse().ok()?, secret.to_string()))
        }));
        all.sort();
        all.into_iter().map(|(_, address, secret)| (address, secret)).collect()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

fn path(home: &Path, address: SocketAddr) -> PathBuf {
    let name = format!("{}-{}.html", address.ip(), address.port());
    home.join(FOLDER).join(name.replace(':', "_"))
}

/// Trying a lock takes it, and another process that tried just then would take that for a server's.
fn turn(home: &Path) -> Option<File> {
    stored::lock(home).ok()
}

fn is_held(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)))
}

/// Another user who can write in the folder must not be able to have prompts sent to them.
#[cfg(unix)]
fn is_private(metadata: &Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;
    metadata.uid() == rustix::process::geteuid().as_raw() && metadata.mode() & 0o077 == 0
}

/// The user's data folder is theirs alone.
#[cfg(windows)]
fn is_private(_: &Metadata) -> bool {
    true
}

/// Those of servers that were killed.
fn remove_abandoned(folder: &Path) {
    for path in folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()) {
        if path.extension().is_some_and(|it| it == "html") && !is_held(&path) {
            let _ = fs::remove_file(path);
        }
    }
}
