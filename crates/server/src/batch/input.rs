//! Reads a batch file a line at a time: UTF-8, or UTF-16 with a byte order mark.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;
use siskin_model::decode_text;
use xxhash_rust::xxh3::xxh3_128;

use super::BatchError;
use crate::embeddings::EmbeddingRoute;
use crate::images::{Images, MAX_BYTES_WITH_IMAGES, Scanned};
use crate::json;
use crate::protocols::Endpoint;
use crate::refusal::{Refusal, Result};

/// What ties a result to its line.
#[derive(Clone)]
pub struct Label {
    /// The hash of the line's text, so that lines can be added, moved or mended between two runs.
    pub id: u128,
    /// Null if the line has none, or repeats that of an earlier line.
    pub custom_id: Value,
}

impl Label {
    /// The output has one result for each key.
    pub fn key(&self) -> u128 {
        self.custom_id.as_str().map_or(self.id, |name| xxh3_128(name.as_bytes()))
    }
}

pub struct Line {
    pub number: usize,
    pub label: Label,
    /// It is parsed only once there is memory for that.
    pub text: Result<(Vec<u8>, Images)>,
    /// What it took to take its images out.
    pub reading_bytes: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Name {
    custom_id: Value,
}

pub enum Route {
    Answer(Endpoint),
    Embeddings(EmbeddingRoute),
}

pub fn request(text: &[u8]) -> Result<(Route, Value)> {
    Envelope::take(json::parse(text)?).request()
}

struct Envelope {
    custom_id: Value,
    method: Value,
    url: Value,
    body: Value,
}

impl Envelope {
    fn take(mut line: Value) -> Self {
        let [custom_id, method, url, body] =
            ["custom_id", "method", "url", "body"].map(|key| line[key].take());
        Self { custom_id, method, url, body }
    }

    fn request(self) -> Result<(Route, Value)> {
        if !self.custom_id.is_string() {
            return Err(Refusal::invalid("custom_id", "must be a string."));
        } else if !self.body.is_object() {
            return Err(Refusal::invalid("body", "must be an object. Give the request."));
        } else if !self.method.is_null() && self.method != "POST" {
            return Err(Refusal::invalid("method", "is not supported. Use POST."));
        }
        let answer = Endpoint::ALL.into_iter().find(|it| self.url == it.path()).map(Route::Answer);
        let embeddings = EmbeddingRoute::ALL.into_iter().find(|it| self.url == it.path());
        match answer.or(embeddings.map(Route::Embeddings)) {
            Some(route) => Ok((route, self.body)),
            None => {
                let paths = [
                    &Endpoint::ALL.map(Endpoint::path)[..],
                    &EmbeddingRoute::ALL.map(EmbeddingRoute::path),
                ];
                let paths = paths.concat().join(", ");
                Err(Refusal::invalid("url", format_args!("must be one of {paths}.")))
            }
        }
    }
}

/// Without the blank ones.
pub fn lines(
    path: &Path,
) -> Result<impl Iterator<Item = Result<Line, BatchError>> + use<>, BatchError> {
    let (mut ids, mut keys) = (HashSet::new(), HashSet::new());
    let mut parse = move |(number, text): (usize, Vec<u8>)| {
        let (mut id, length) = (xxh3_128(text.trim_ascii()), text.len() as u64);
        while !ids.insert(id) {
            id = id.wrapping_add(1);
        }
        let scanned = if text.len() > MAX_BYTES_WITH_IMAGES {
            Err(json::too_large())
        } else {
            Scanned::new(text)
        };
        let reading_bytes = length + scanned.as_ref().map_or(0, Scanned::splitting_bytes);
        let text = scanned.map(Scanned::split);
        let name = text.as_ref().ok().and_then(|(text, _)| json::parse_as::<Name>(text).ok());
        let custom_id = name.unwrap_or_default().custom_id;
        let mut label = Label { id, custom_id };
        let text = if keys.insert(label.key()) {
            text
        } else {
            let name = label.custom_id.take();
            let problem = format!("is {name}, as in an earlier line. Give each its own.");
            Err(Refusal::invalid("custom_id", problem))
        };
        Line { number, label, text, reading_bytes }
    };
    Ok(texts(path)?.map(move |text| text.map(&mut parse)))
}

/// Refuses a file that is JSON as a whole, and not line by line.
pub fn check_form(path: &Path) -> Result<(), BatchError> {
    let mut texts = texts(path)?;
    let Some((_, first)) = texts.next().transpose()? else { return Ok(()) };
    let last = texts.last().transpose()?;
    let first = first.trim_ascii();
    let is_array =
        first.starts_with(b"[") && last.is_none_or(|(_, last)| last.trim_ascii().ends_with(b"]"));
    let problem = if is_array {
        "is a JSON array, but a batch has one request a line. `jq -c '.[]'` converts it."
    } else if first == b"{" {
        "is indented JSON, but a batch has one request a line. `jq -c .` converts it."
    } else {
        return Ok(());
    };
    Err(BatchError::Unfit { path: path.into(), problem })
}

/// The lines that are not blank, with their numbers. A long one is cut a byte past the limit.
fn texts(
    path: &Path,
) -> Result<impl Iterator<Item = Result<(usize, Vec<u8>), BatchError>> + use<>, BatchError> {
    let unfit = |problem| Err(BatchError::Unfit { path: path.into(), problem });
    let owned = path.to_path_buf();
    let failure = move |source| BatchError::Read { path: owned.clone(), source };
    if !path.metadata().map_err(&failure)?.is_file() {
        return unfit("is not a plain file, which a batch must be to be resumed.");
    }
    let file = File::open(path).map_err(&failure)?;
    let mut reader = BufReader::new(decode_text(file));
    if reader.fill_buf().map_err(&failure)?.iter().take(4).any(|&byte| byte == 0) {
        return unfit("is not UTF-8 text. Save it as UTF-8.");
    }
    let mut number = 0;
    let mut next = move || -> io::Result<Option<(usize, Vec<u8>)>> {
        let mut text = Vec::new();
        while text.trim_ascii().is_empty() {
            text.clear();
            number += 1;
            if reader
                .by_ref()
                .take(MAX_BYTES_WITH_IMAGES as u64 + 1)
                .read_until(b'\n', &mut text)?
                == 0
            {
                return Ok(None);
            }
        }
        if text.len() > MAX_BYTES_WITH_IMAGES && !text.ends_with(b"\n") {
            reader.skip_until(b'\n')?;
        }
        Ok(Some((number, text)))
    };
    Ok(std::iter::from_fn(move || next().map_err(&failure).transpose()))
}
