//! Reads the user's files and piped input.

use std::fs::File;
use std::io::{self, BufReader, IsTerminal, Read, Take};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::{self, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use siskin::{Attachment, Image, Message, decode_text};

use crate::{Result, note};

/// More than the longest context of any model holds. Any budget has room for an input of this size.
const MAX_BYTES: usize = 8 << 20;
/// Of the image files of one message, which are read before there is a budget.
const MAX_IMAGE_BYTES: usize = 64 << 20;
/// What a message counts for beside its text.
const MESSAGE_BYTES: usize = 128;

/// The text of a source, up to one byte past the limit.
fn decoded<R: Read>(source: R) -> Take<impl Read + use<R>> {
    decode_text(source).take(MAX_BYTES as u64 + 1)
}

fn too_large(name: impl std::fmt::Display) -> Box<dyn std::error::Error> {
    format!("{name} is larger than 8 MiB, which no context holds. Shorten it.").into()
}

fn read(name: &str, source: io::Result<impl Read>) -> Result<String> {
    let mut bytes = Vec::new();
    let read = source.and_then(|source| decoded(source).read_to_end(&mut bytes));
    if read.map_err(|error| format!("cannot read {name}: {error}"))? > MAX_BYTES {
        return Err(too_large(name));
    }
    String::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).ok_or_else(|| {
        format!("{name} is not UTF-8 text, nor UTF-16 with a byte order mark. Save it as UTF-8.")
            .into()
    })
}

/// Refuses messages and a prompt that pass the limit together.
pub fn check_size(messages: &[Message], prompt: Option<&str>) -> Result {
    let bytes = messages.iter().map(bytes_of).sum::<usize>() + prompt.map_or(0, str::len);
    if messages.is_empty() || bytes <= MAX_BYTES {
        Ok(())
    } else {
        Err(too_large("the conversation"))
    }
}

fn bytes_of(message: &Message) -> usize {
    MESSAGE_BYTES + message.role.len() + message.content.len()
}

pub fn text(path: &Path) -> Result<String> {
    read(&path.display().to_string(), File::open(path))
}

pub fn attachment(path: &Path) -> Result<Attachment> {
    let name = path.file_name().unwrap_or_default().to_string_lossy().into();
    Ok(Attachment { name, text: text(path)?.replace("\r\n", "\n") })
}

/// Adds an image to those of a message.
pub fn add_image(images: &mut Vec<Image>, path: &Path) -> Result {
    let image = Image::open(path)?;
    let bytes: usize = images.iter().chain([&image]).map(|it| it.bytes().len()).sum();
    if images.len() == Image::MAX_COUNT || bytes > MAX_IMAGE_BYTES {
        let (count, size) = (Image::MAX_COUNT, MAX_IMAGE_BYTES >> 20);
        return Err(format!(
            "a message may have {count} images, of {size} MiB in all. Send fewer."
        )
        .into());
    }
    images.push(image);
    Ok(())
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
    let name = path.display();
    let unreadable = |error: &dyn std::fmt::Display| format!("cannot read {name}: {error}");
    let (mut text, mut bytes) = (decoded(File::open(path).map_err(|error| unreadable(&error))?), 0);
    let parsed = {
        let mut json = serde_json::Deserializer::from_reader(BufReader::new(&mut text));
        json.deserialize_any(Messages(&mut bytes))
            .and_then(|messages| json.end().map(|()| messages))
    };
    if text.limit() == 0 || bytes > MAX_BYTES {
        return Err(too_large(format_args!("the conversation in {name}")));
    }
    Ok(parsed.map_err(|error| {
        let form = r#"[{"role": "user", "content": "Hi"}]"#;
        match error.is_io() {
            true => unreadable(&error),
            false => {
                format!("{name} is not a JSON list of messages in UTF-8, such as {form}: {error}")
            }
        }
    })?)
}

/// A message's text, or OpenAI's list of parts, as in the app's exports.
struct Content(Message);

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(json: D) -> std::result::Result<Self, D::Error> {
        json.deserialize_any(Self(Message::new("", "")))
    }
}

impl<'de> Visitor<'de> for Content {
    type Value = Self;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("a string, or a list of parts")
    }

    fn visit_str<E>(self, text: &str) -> std::result::Result<Self, E> {
        Ok(Self(Message::new("", text)))
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut parts: A) -> std::result::Result<Self, A::Error> {
        #[derive(Deserialize)]
        struct Part {
            text: Option<String>,
            image_url: Option<Address>,
        }
        #[derive(Deserialize)]
        struct Address {
            url: String,
        }
        let Message { content, images, .. } = &mut self.0;
        while let Some(part) = parts.next_element()? {
            match part {
                Part { image_url: Some(Address { url }), .. } => {
                    images.push(inline_image(&url, images.len() + 1).map_err(de::Error::custom)?)
                }
                Part { text: Some(text), .. } if content.is_empty() => *content = text,
                Part { text: Some(text), .. } => content.extend(["\n", &text]),
                _ => return Err(de::Error::custom("a part has neither `text` nor `image_url`")),
            }
        }
        Ok(self)
    }
}

fn inline_image(url: &str, number: usize) -> Result<Image> {
    let name = format!("a message's image {number}");
    let data = url.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,"));
    let bytes = data.and_then(|(_, data)| BASE64_STANDARD.decode(data).ok());
    Ok(Image::new(bytes.ok_or(format!("{name} is not a data: URL in base64"))?, name)?)
}

/// Reads messages one by one, counts their bytes, and stops at the limit.
struct Messages<'a>(&'a mut usize);

impl<'de> de::DeserializeSeed<'de> for Messages<'_> {
    type Value = Vec<Message>;

    fn deserialize<D: Deserializer<'de>>(
        self,
        json: D,
    ) -> std::result::Result<Self::Value, D::Error> {
        json.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for Messages<'_> {
    type Value = Vec<Message>;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(
        self,
        mut list: A,
    ) -> std::result::Result<Self::Value, A::Error> {
        #[derive(Deserialize)]
        struct Entry {
            role: String,
            content: Content,
        }
        let mut messages = Vec::new();
        while let Some(Entry { role, content: Content(mut message) }) = list.next_element()? {
            message.role = role;
            *self.0 += bytes_of(&message);
            if *self.0 > MAX_BYTES {
                return Err(de::Error::custom("too large"));
            }
            messages.push(message);
        }
        Ok(messages)
    }

    fn visit_map<A: MapAccess<'de>>(
        self,
        mut map: A,
    ) -> std::result::Result<Self::Value, A::Error> {
        let mut messages = None;
        while let Some(key) = map.next_key::<String>()? {
            match &*key {
                "messages" => messages = Some(map.next_value_seed(Messages(&mut *self.0))?),
                _ => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        messages.ok_or_else(|| de::Error::missing_field("messages"))
    }
}
