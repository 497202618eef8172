//! The app's conversations, a file for each. The page owns their contents; `docs/app.md` has them.

use std::fs;
use std::path::PathBuf;

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::stored;
use crate::json::Field;
use crate::refusal::{Refusal, Result};

pub struct Conversations {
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

impl From<stored::Error> for Refusal {
    fn from(error: stored::Error) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
    }
}

impl Conversations {
    pub fn in_folder(folder: PathBuf) -> Self {
        Self { folder }
    }

    /// The latest first. One that cannot be read is still listed, and says why when it is opened.
    pub fn list(&self) -> Value {
        let entries = self.folder.read_dir().into_iter().flatten().flatten();
        let mut all = Vec::from_iter(entries.filter_map(|entry| {
            let id = entry.file_name().to_str()?.strip_suffix(".json")?.to_string();
            Some(match stored::read(&self.path(&id).ok()?).transpose()? {
                Ok(Heading { title, updated, .. }) => (updated, id, title),
                Err(_) => (0, id, "Unreadable conversation".into()),
            })
        }));
        all.sort_by(|a, b| b.cmp(a));
        all.iter()
            .map(|(at, id, title)| json!({ "id": id, "title": title, "updated": at }))
            .collect()
    }

    pub fn read(&self, id: &str) -> Result<Value> {
        let absent = || Refusal::new(StatusCode::NOT_FOUND, "there is no such conversation.");
        stored::read(&self.path(id)?)?.ok_or_else(absent)
    }

    /// Refuses to overwrite a revision that the writer has not seen. Returns the new one.
    pub fn write(&self, id: &str, mut conversation: Value) -> Result<Value> {
        let (path, body) = (self.path(id)?, Field::root(&conversation));
        body.get("title").required_text()?;
        for message in body.get("messages").items()? {
            ["role", "content"]
                .iter()
                .try_for_each(|key| message.get(key).required_text().map(drop))?;
        }
        let seen = body.get("revision").count(u32::MAX as usize)?.unwrap_or(0) as u64;
        if stored::read::<Heading>(&path)?.is_some_and(|there| there.revision != seen) {
            let message = "the conversation has been changed elsewhere. Save it under another id.";
            return Err(Refusal::new(StatusCode::CONFLICT, message));
        }
        conversation["revision"] = (seen + 1).into();
        conversation["updated"] = jiff::Timestamp::now().as_millisecond().into();
        conversation.as_object_mut().and_then(|it| it.shift_remove("format_version"));
        stored::write(&path, &conversation)?;
        Ok(json!({ "revision": seen + 1 }))
    }

    pub fn remove(&self, id: &str) -> Result<Value> {
        let path = self.path(id)?;
        match fs::remove_file(&path) {
            Err(source) if path.exists() => Err(stored::Error::Write { path, source }.into()),
            _ => Ok(json!({})),
        }
    }

    fn path(&self, id: &str) -> Result<PathBuf> {
        let is_plain = id.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-');
        match is_plain && (8..=64).contains(&id.len()) {
            true => Ok(self.folder.join(format!("{id}.json"))),
            false => Err(Refusal::invalid("id", "must be 8 to 64 letters, digits and hyphens.")),
        }
    }
}
