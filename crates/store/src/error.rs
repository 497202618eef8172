use std::io;
use std::path::{Path, PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Model(#[from] siskin_model::Error),
    #[error("cannot write {}: {source}. Check the disk, or set SISKIN_HOME to another folder.", path.display())]
    Write { path: PathBuf, source: io::Error },
    #[error("this user has no data folder. Set SISKIN_HOME to a folder for models.")]
    NoHome,
    #[error("there is no file or folder `{0}`. Check the path.")]
    NoSuchPath(String),
    #[error(
        "`{0}` is not an installed model, a catalog name, a hub id such as owner/name, or a \
         path that exists. `siskin list` shows the names."
    )]
    Unknown(String),
    #[error("`{0}` cannot name a model. Use up to 200 letters, digits, '.', '-' and '_'.")]
    BadName(String),
    #[error("`{name}` is already installed, from {installed}. Give another --name, or delete {}.", folder.display())]
    Taken { name: String, installed: String, folder: PathBuf },
    #[error("another process is pulling `{0}`. Wait for it to end.")]
    Busy(String),
    #[error("{0} is quantized already, and Siskin never re-encodes weights. Leave out --quantize.")]
    AlreadyQuantized(String),
    #[error("{} was installed by a newer Siskin (format {version}). Upgrade Siskin.", folder.display())]
    NewerFormat { folder: PathBuf, version: u64 },
    #[error("the hub has no model {id}: {url} was not found. Check the name.")]
    NotOnHub { id: String, url: String },
    #[error("{id} holds these GGUF files: {}. Choose one by the end of its name, as in {id}:Q4_0.", if files.is_empty() { "none".into() } else { files.join(", ") })]
    WhichFile { id: String, files: Vec<String> },
    #[error("{0}")]
    Hub(String),
    #[error("the pull was cancelled.")]
    Cancelled,
}

impl Error {
    pub(crate) fn writing(path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::Write { path: path.into(), source }
    }
}
