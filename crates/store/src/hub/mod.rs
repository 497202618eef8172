//! A repository of a Hugging Face hub, as a folder.

mod client;
mod download;
mod environment;
pub mod link;
mod proxy;
mod response;
mod retry;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::PathBuf;

use hex::FromHex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use siskin_model::{Folder, stays_inside};

use self::client::{Client, Fetch};
use self::download::Download;
pub use self::environment::{cache, endpoint, path as path_variable};
use self::response::{content_range, header};
use self::retry::Failure;
use crate::{Error, Reporter, Result};

const ESCAPED_IN_NAME: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED_IN_NAME.remove(b'/');

pub struct Repository<'a> {
    client: Client<'a>,
    id: String,
    revision: String,
    /// What stands for the whole repository: empty, or a path that ends in `/`.
    subfolder: String,
    names: Vec<String>,
    sizes: Memo<Option<u64>>,
    hashes: Memo<Option<[u8; 32]>>,
    ignores_ranges: Cell<bool>,
}

/// What the hub says of a revision.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Listing {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

impl<'a> Repository<'a> {
    /// Pins the revision to a commit, so that a repository that moves cannot mix versions, and
    /// learns the names of its files. A mirror that serves only files gives neither, and is then
    /// asked for the revision as it was named.
    pub fn pin(id: &str, revision: &str, subfolder: &str, reporter: Reporter<'a>) -> Result<Self> {
        let client = Client::from_environment(reporter);
        let escaped = utf8_percent_encode(revision, ESCAPED_IN_NAME);
        let url = client.url(&format!("api/models/{id}/revision/{escaped}"));
        let list = || {
            let mut response = client.send(&url, Fetch::Whole)?;
            Ok(match (response.status().as_u16(), header(&response, "x-error-code")) {
                (200, _) => {
                    let body = response.body_mut().read_to_vec().map_err(Failure::broken)?;
                    Ok(serde_json::from_slice(&body).unwrap_or_default())
                }
                (_, Some("RevisionNotFound")) => {
                    Err(Error::NoRevision { id: id.into(), revision: revision.into() })
                }
                (_, Some("GatedRepo")) => return Err(client.refusal(&response)),
                // To a stranger, the hub does not tell a missing model from a private one.
                (_, Some("RepoNotFound")) | (401, _) => Err(Error::NotOnHub(id.into())),
                (404, _) => Ok(Listing::default()),
                _ => return Err(client.refusal(&response)),
            })
        };
        let Listing { sha, siblings } =
            client.persist(list).map_err(|source| Error::Hub { id: id.into(), source })??;

        let names = siblings.iter().filter_map(|file| file.rfilename.strip_prefix(subfolder));
        Ok(Self {
            names: names.filter(|name| stays_inside(name)).map(String::from).collect(),
            client,
            id: id.into(),
            revision: if is_commit(&sha) { sha } else { revision.into() },
            subfolder: subfolder.into(),
            sizes: Memo::default(),
            hashes: Memo::default(),
            ignores_ranges: false.into(),
        })
    }

    pub fn revision(&self) -> &str {
        &self.revision
    }

    pub fn ignores_ranges(&self) -> bool {
        self.ignores_ranges.get()
    }

    /// The hub has one for each large file. A mirror need not.
    pub fn sha256(&self, name: &str) -> io::Result<Option<[u8; 32]>> {
        let ask = || {
            let response = self.client.send(&self.locate(name), Fetch::Head)?;
            // A server that names no commit is no hub, and its tags may mean anything.
            let own = header(&response, "x-repo-commit").and(header(&response, "etag"));
            let tag = header(&response, "x-linked-etag").or(own).unwrap_or_default();
            Ok(FromHex::from_hex(tag.trim_start_matches("W/").trim_matches('"')).ok())
        };
        self.hashes.get(name, || self.client.persist(ask))
    }

    /// The very same file in Hugging Face's cache, if that has it whole: under this commit, or
    /// under its hash.
    pub fn cached(&self, name: &str) -> io::Result<Option<PathBuf>> {
        let folder = cache().map(|it| it.join(format!("models--{}", self.id.replace('/', "--"))));
        let Some(folder) = folder.filter(|folder| folder.is_dir()) else { return Ok(None) };
        let size = self.size(name)?;
        let is_whole = |path: &PathBuf| path.metadata().is_ok_and(|file| Some(file.len()) == size);
        let path = folder.join("snapshots").join(&self.revision).join(&self.subfolder).join(name);
        if is_commit(&self.revision) && is_whole(&path) {
            return Ok(Some(path));
        }
        Ok(self
            .sha256(name)?
            .map(|hash| folder.join("blobs").join(hex::encode(hash)))
            .filter(is_whole))
    }
}

impl Folder for Repository<'_> {
    fn locate(&self, name: &str) -> String {
        let revision = utf8_percent_encode(&self.revision, ESCAPED_IN_NAME);
        let path = format!("{}{name}", self.subfolder);
        let path = utf8_percent_encode(&path, ESCAPED_IN_PATH);
        self.client.url(&format!("{}/resolve/{revision}/{path}", self.id))
    }

    fn names(&self) -> Vec<String> {
        self.names.clone()
    }

    fn size(&self, name: &str) -> io::Result<Option<u64>> {
        let ask = || {
            let response = self.client.send(&self.locate(name), Fetch::Part(0..1))?;
            let size = match response.status().as_u16() {
                200 => {
                    let size = response.body().content_length();
                    self.ignores_ranges.update(|ignores| ignores || size > Some(1));
                    size
                }
                206 => content_range(&response).map(|(_, size)| size),
                404 => return Ok(None),
                416 => Some(0),
                _ => return Err(self.client.refusal(&response)),
            };
            let unknown = "the hub did not give its size. Try another mirror.";
            size.map(Some).ok_or_else(|| Failure::Lasting(unknown.into()))
        };
        self.sizes.get(name, || self.client.persist(ask))
    }

    fn open(&self, name: &str, range: Range<u64>) -> io::Result<Box<dyn Read + '_>> {
        let size = self.size(name)?.ok_or(io::ErrorKind::NotFound)?;
        if let Some(mut file) = self.cached(name)?.and_then(|path| File::open(path).ok()) {
            file.seek(SeekFrom::Start(range.start))?;
            return Ok(Box::new(file.take(range.end.saturating_sub(range.start))));
        }
        Ok(Box::new(Download::new(&self.client, self.locate(name), size, range)))
    }
}

fn is_commit(revision: &str) -> bool {
    !revision.is_empty() && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Answers about files, each of which is asked for once.
#[derive(Default)]
struct Memo<T>(RefCell<HashMap<String, T>>);

impl<T: Copy> Memo<T> {
    fn get(&self, name: &str, ask: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        if let Some(&answer) = self.0.borrow().get(name) {
            return Ok(answer);
        }
        let answer = ask()?;
        self.0.borrow_mut().insert(name.into(), answer);
        Ok(answer)
    }
}
