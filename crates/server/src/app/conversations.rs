//! The conversations of the app and the terminal, a file for each, and a folder for its images.
//! They own their contents; `docs/app.md` has them.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use siskin_image::{Image, MAX_BYTES};
use siskin_store::stored;

use super::chat_settings;
use crate::json;
use crate::refusal::{Refusal, Result};

const HISTORY: &str = "history";

pub struct Conversations {
    home: PathBuf,
    folder: PathBuf,
}

#[derive(Deserialize)]
struct Heading {
    title: String,
    /// In milliseconds since 1970.
    updated: i64,
    /// Counts the writes.
    revision: u64,
}

/// What a search looks at, in a conversation, a message or an attached file.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Texts {
    #[serde(alias = "name")]
    title: String,
    #[serde(alias = "text")]
    content: String,
    #[serde(alias = "files")]
    messages: Vec<Texts>,
}

impl Texts {
    fn have_all(&self, words: &[String]) -> bool {
        let mut missing = Vec::from_iter(words);
        self.strike_out(&mut missing);
        missing.is_empty()
    }

    fn strike_out(&self, missing: &mut Vec<&String>) {
        for text in [&self.title, &self.content].map(|text| text.to_lowercase()) {
            missing.retain(|word| !text.contains(word.as_str()));
        }
        self.messages.iter().for_each(|part| part.strike_out(missing));
    }
}

/// What the server checks of a conversation that the page saves.
#[derive(Deserialize)]
#[expect(dead_code, reason = "the page reads them")]
struct Draft<'a> {
    title: &'a str,
    #[serde(default)]
    messages: Vec<Message<'a>>,
    /// The one that the writer has seen.
    #[serde(default)]
    revision: u32,
}

#[derive(Deserialize)]
#[expect(dead_code, reason = "the page reads them")]
struct Message<'a> {
    role: &'a str,
    content: &'a str,
    #[serde(default)]
    images: Vec<Picture<'a>>,
}

#[derive(Deserialize)]
struct Picture<'a> {
    /// Names it in the conversation's folder.
    file: &'a str,
}

impl From<stored::Error> for Refusal {
    fn from(error: stored::Error) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
    }
}

impl Conversations {
    pub fn open(home: &Path) -> Self {
        let folder = home.join("conversations");
        // A delete tries again, and reports a failure.
        let _ = stored::lock(home).and_then(|_lock| stored::remove_temporary(&folder));
        Self { home: home.into(), folder }
    }

    /// Those that have all these words, the latest first. Without words, one that cannot be read is
    /// listed too, and says why when it is opened.
    pub fn list(&self, words: &[String]) -> Value {
        let words = Vec::from_iter(words.iter().map(|word| word.to_lowercase()));
        let entries = self.folder.read_dir().into_iter().flatten().flatten();
        let mut all = Vec::from_iter(entries.filter_map(|entry| {
            let id = entry.file_name().to_str()?.strip_suffix(".json")?.to_string();
            let path = self.path(&id).ok()?;
            if !words.is_empty() && !stored::read::<Texts>(&path).ok()??.have_all(&words) {
                return None;
            }
            Some(match stored::read(&path).transpose()? {
                Ok(Heading { title, updated, .. }) => (updated, id, title),
                Err(_) => (0, id, "Unreadable conversation".into()),
            })
        }));
        all.sort_by(|a, b| b.cmp(a));
        all.iter()
            .map(|(at, id, title)| json!({ "id": id, "title": title, "updated": at }))
            .collect()
    }

    /// Its text, which is far smaller than its values.
    pub fn read(&self, id: &str) -> Result<Box<RawValue>> {
        let absent = || Refusal::not_found("there is no such conversation.");
        stored::read(&self.path(id)?)?.ok_or_else(absent)
    }

    /// Refuses to overwrite a revision that the writer has not seen. Returns the new one, and the
    /// images that are `missing` from its folder. Those that it no longer has are removed.
    pub fn write(&self, id: &str, mut conversation: Value) -> Result<Value> {
        let path = self.path(id)?;
        let Draft { revision, messages, .. } = json::read(&conversation)?;
        let files = messages
            .iter()
            .flat_map(|it| &it.images)
            .map(|it| Ok((self.image_path(id, it.file)?, it.file.into())));
        let (seen, files) =
            (u64::from(revision), files.collect::<Result<BTreeMap<PathBuf, String>>>()?);
        let _lock = stored::lock(&self.home)?;
        match stored::read::<Heading>(&path)? {
            Some(there) if there.revision != seen => {
                let message =
                    "the conversation has been changed elsewhere. Save it under another id.";
                return Err(Refusal::new(StatusCode::CONFLICT, message));
            }
            // A tab that still shows it must not bring it back.
            None if seen > 0 => return Err(deleted()),
            _ => {}
        }
        conversation["revision"] = (seen + 1).into();
        conversation["updated"] = jiff::Timestamp::now().as_millisecond().into();
        conversation.as_object_mut().and_then(|it| it.shift_remove("format_version"));
        stored::write(&path, &conversation)?;
        let there = path.with_extension("").read_dir().into_iter().flatten().flatten();
        there
            .map(|it| it.path())
            .filter(|it| !files.contains_key(it))
            .try_for_each(|it| stored::remove(&it))?;
        let missing = files.iter().filter(|it| !it.0.exists()).map(|it| it.1);
        Ok(json!({ "revision": seen + 1, "missing": Vec::from_iter(missing) }))
    }

    /// The memory that [`Self::read_image`] takes.
    pub fn image_bytes(&self, id: &str, file: &str) -> Result<u64> {
        Ok(self.image_path(id, file)?.metadata().map_or(0, |it| it.len()).min(MAX_BYTES as u64 + 1))
    }

    /// Errors call it `name`.
    pub fn read_image(&self, id: &str, file: &str, name: &str) -> Result<Image> {
        let (path, mut bytes) = (self.image_path(id, file)?, Vec::new());
        let length = self.image_bytes(id, file)?;
        bytes.reserve_exact(length as usize);
        let read = fs::File::open(&path).and_then(|it| it.take(length).read_to_end(&mut bytes));
        read.map_err(|error| {
            Refusal::not_found(format!("cannot read {}: {error}.", path.display()))
        })?;
        Image::new(bytes, name).map_err(Refusal::internal)
    }

    /// For an image that [`Self::write`] found missing.
    pub fn write_image(&self, id: &str, file: &str, image: &Image) -> Result<()> {
        let (path, _lock) = (self.image_path(id, file)?, stored::lock(&self.home)?);
        if !self.path(id)?.exists() {
            return Err(deleted());
        }
        Ok(stored::replace(&path, image.bytes())
            .map_err(|source| stored::Error::Write { path, source })?)
    }

    /// The prompts go first, so that a delete which a kill cuts short is seen and repeated.
    pub fn remove(&self, id: &str, erase: impl Fn() -> Result<(), String>) -> Result<Value> {
        let (path, erased) = (self.path(id)?, erase());
        let _lock = stored::lock(&self.home)?;
        stored::remove_temporary(&self.folder)?;
        chat_settings::forget(&self.home, id)?;
        self.forget_in_history(&path)?;
        let images = path.with_extension("");
        if let Err(source) = fs::remove_dir_all(&images)
            && images.exists()
        {
            return Err(stored::Error::Write { path: images, source }.into());
        }
        stored::remove(&path)?;
        erased.map_err(Refusal::internal)?;
        Ok(json!({}))
    }

    /// The terminal keeps what was typed there, a message on each line.
    fn forget_in_history(&self, conversation: &Path) -> Result<(), stored::Error> {
        let path = self.home.join(HISTORY);
        let (Ok(history), Ok(Some(Texts { messages, .. }))) =
            (fs::read_to_string(&path), stored::read(conversation))
        else {
            return Ok(());
        };
        let escape = |it: &Texts| it.content.replace('\\', r"\\").replace('\n', r"\n");
        let typed = HashSet::<_>::from_iter(messages.iter().map(escape));
        let kept = String::from_iter(
            history
                .split_inclusive('\n')
                .filter(|line| !typed.contains(line.trim_end_matches('\n'))),
        );
        if kept.len() == history.len() {
            return Ok(());
        }
        stored::replace(&path, kept.as_bytes())
            .map_err(|source| stored::Error::Write { path, source })
    }

    fn path(&self, id: &str) -> Result<PathBuf> {
        Ok(self.folder.join(format!("{}.json", plain("id", id)?)))
    }

    fn image_path(&self, id: &str, file: &str) -> Result<PathBuf> {
        Ok(self.folder.join(plain("id", id)?).join(plain("file", file)?))
    }
}

fn plain<'a>(field: &str, name: &'a str) -> Result<&'a str> {
    let is_plain = name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-');
    match is_plain && (8..=64).contains(&name.len()) {
        true => Ok(name),
        false => Err(Refusal::invalid(field, "must be 8 to 64 letters, digits and hyphens.")),
    }
}

fn deleted() -> Refusal {
    Refusal::new(StatusCode::GONE, "the conversation has been deleted.")
}
