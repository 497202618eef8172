//! Reads the user's files and piped input.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;
use siskin::Message;

use crate::{Result, note};

/// More than the longest context of any model holds.
const MAX_BYTES: u64 = 8 << 20;

/// Text is UTF-8, or UTF-16 with a byte order mark.
fn read(name: &str, source: io::Result<impl Read>) -> Result<String> {
    let mut bytes = Vec::new();
    let read = source.and_then(|source| source.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|error| format!("cannot read {name}: {error}"))? as u64 > MAX_BYTES {
        return Err(
            format!("{name} is larger than 8 MiB, which no context holds. Shorten it.").into()
        );
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text.into()),
        _ => Err(format!(
            "{name} is not UTF-8 text, nor UTF-16 with a byte order mark. Save it as UTF-8."
        )
        .into()),
    }
}

pub fn text(path: &Path) -> Result<String> {
    read(&path.display().to_string(), File::open(path))
}

/// JSON as it is, or the name of a file of it.
pub fn schema(argument: String) -> Result<String> {
    if argument.trim_start().starts_with('{') { Ok(argument) } else { text(Path::new(&argument)) }
}

/// What was piped in, if anything.
pub fn piped() -> Result<Option<String>> {
    if io::stdin().is_terminal() {
        return Ok(None);
    }
    let (_reading, done) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        if done.recv_timeout(Duration::from_secs(5)) == Err(RecvTimeoutError::Timeout) {
            note("Waiting for piped input to end. If there is none, add < /dev/null.");
        }
    });
    Ok(Some(read("the piped input", Ok(io::stdin()))?).filter(|text| !text.is_empty()))
}

pub fn tokens(path: &Path) -> Result<Vec<u32>> {
    serde_json::from_str(&text(path)?).map_err(|error| {
        format!("{} is not a JSON array of token ids, such as [2, 17, 4]: {error}", path.display())
            .into()
    })
}

/// A list of messages, alone or under `messages` as in a request to a chat API.
pub fn messages(path: &Path) -> Result<Vec<Message>> {
    #[derive(Deserialize)]
    struct Entry {
        role: String,
        content: String,
    }
    let parse = |text: &str| {
        let mut json: Value = serde_json::from_str(text)?;
        Vec::<Entry>::deserialize(json.get_mut("messages").map(Value::take).unwrap_or(json))
    };
    let entries = parse(&text(path)?).map_err(|error| {
        let form = r#"[{"role": "user", "content": "Hi"}]"#;
        format!("{} is not a JSON list of messages, such as {form}: {error}", path.display())
    })?;
    Ok(entries.into_iter().map(|Entry { role, content }| Message::new(role, content)).collect())
}
