use std::io;
use std::path::{Path, PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Model(#[from] siskin_model::Error),
    #[error("cannot write {}: {source}. Check the disk and its free space, and try again; what was fetched is kept.", path.display())]
    Write { path: PathBuf, source: io::Error },
    #[error("the model needs {} MiB more, but the disk of {} has {} MiB free.", needed.div_ceil(1 << 20), folder.display(), free >> 20)]
    NoRoom { folder: PathBuf, needed: u64, free: u64 },
    #[error("cannot remove {}: {source}. Check its permissions, and that nothing is using it.", path.display())]
    Remove { path: PathBuf, source: io::Error },
    #[error("this user has no data folder.")]
    NoHome,
    #[error("there is no file or folder `{0}`. Check the path.")]
    NoSuchPath(String),
    #[error(
        "`{name}` is not an installed model, a catalog name, a hub id such as owner/name, or a \
         path that exists.{}",
        suggestion(similar)
    )]
    Unknown { name: String, similar: Option<String> },
    #[error("`{name}` is not an installed model.{}", suggestion(similar))]
    NotInstalled { name: String, similar: Option<String> },
    #[error("`{0}` is in the catalog, but not installed.")]
    NotPulled(String),
    #[error("`{0}` is no catalog name, and no hub id such as owner/name or owner/name:Q4_K_M.")]
    NotRemote(String),
    #[error(
        "`{0}` cannot name a model. Use up to 200 letters, digits, '.', '-' and '_', in a name that Windows allows for a folder."
    )]
    BadName(String),
    #[error("`{name}` is {} installed, from {from}.", if *whole { "already" } else { "partly" })]
    Taken { name: String, from: String, whole: bool },
    #[error("another process is pulling `{0}`. Stop it, or wait for it to end.")]
    Busy(String),
    #[error("{0} is quantized already, and Siskin never re-encodes weights.")]
    AlreadyQuantized(String),
    #[error("{} is an installed model already. Run it by its path, or copy the folder.", .0.display())]
    AlreadyInstalled(PathBuf),
    #[error("{} was installed by a newer Siskin (format {version}). Upgrade Siskin.", folder.display())]
    NewerFormat { folder: PathBuf, version: u64 },
    #[error("{} is damaged.", .0.display())]
    Damaged(PathBuf),
    #[error("{} cannot be repaired, because {reason}.", folder.display())]
    BeyondRepair { folder: PathBuf, reason: String },
    #[error(
        "{0} does not match the hub's SHA-256. Pull again to fetch that file anew, or try another mirror."
    )]
    WrongHash(String),
    #[error("{} in the Hugging Face cache does not match the hub's SHA-256. Pull again with HF_HUB_CACHE set to an empty folder.", .0.display())]
    WrongInCache(PathBuf),
    #[error("{0} is not what it was when the pull began. Pull again to fetch that file anew.")]
    Changed(String),
    #[error(
        "the hub has no model {0} that it will show. Check the name; for a private model, run \
         `hf auth login`, or set HF_TOKEN to a token that may read it."
    )]
    NotOnHub(String),
    #[error("the hub has no revision {revision} of {id}. Pull another source.")]
    NoRevision { id: String, revision: String },
    #[error("{id} holds these GGUF files: {}. Choose one by its type or its name, as in {id}:{}.", files.join(", "), files[0])]
    WhichFile { id: String, files: Vec<String> },
    #[error("{} holds several models: {}. Give the path of one.", folder.display(), files.join(", "))]
    SeveralModels { folder: PathBuf, files: Vec<String> },
    #[error(
        "{0} holds only what goes with a model, such as a vision projector or a drafter. Give the model itself."
    )]
    OnlyCompanions(String),
    #[error(
        "{0} has no model in GGUF files. Leave out what follows the colon to take its safetensors."
    )]
    NoGguf(String),
    #[error(
        "`{0}` is no link to a model on the hub. Give the link of a model's page, or of one of its files, at huggingface.co."
    )]
    BadLink(String),
    #[error("{0} has no vision encoder.")]
    NoEncoder(String),
    #[error("this model cannot take images, so there is no vision encoder for it.")]
    Blind,
    #[error("cannot fetch {id}: {source}")]
    Hub { id: String, source: io::Error },
    #[error("it was cancelled.")]
    Cancelled,
}

fn suggestion(similar: &Option<String>) -> String {
    similar.as_ref().map(|name| format!(" Did you mean `{name}`?")).unwrap_or_default()
}

impl Error {
    pub(crate) fn writing(path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::Write { path: path.into(), source }
    }

    pub(crate) fn reading(path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| siskin_model::Error::io(path.display().to_string(), source).into()
    }
}
