//! Reads a request's JSON within limits, so that every refusal names its field.

use std::io::{BufReader, Read};

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use siskin_model::decode_text;
use siskin_runtime::InputSize;

use crate::refusal::{Refusal, Result};

/// Without its images.
pub const MAX_BODY_BYTES: usize = 4 << 20;
pub const MAX_DEPTH: usize = 64;
/// A parsed value takes some forty times the two bytes that can spell it.
const MAX_VALUES: u64 = 150_000;

/// The most that parsing allocates for a list or an object, for each further item, and for a key.
const CONTAINER_BYTES: u64 = 320;
const ITEM_BYTES: u64 = 160;
const KEY_BYTES: u64 = 96;

pub fn too_large() -> Refusal {
    let message = "the body is larger than 4 MiB, or than 64 MiB with its images. Shorten it.";
    Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message)
}

pub fn reply(body: &impl Serialize) -> Response {
    let body = serde_json::to_string(body).expect("its keys are strings");
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}

/// Checks the limits, and tells what the parsed body will take.
pub fn measure(body: &[u8]) -> Result<InputSize> {
    let mut length = 0;
    let mut bytes = BufReader::new(decode_text(body)).bytes().flatten().inspect(|_| length += 1);
    let (mut depth, mut in_string) = (0usize, false);
    let (mut containers, mut commas, mut keys) = (0, 0, 0);
    while let Some(byte) = bytes.next() {
        match (in_string, byte) {
            (true, b'\\') => drop(bytes.next()),
            (_, b'"') => in_string = !in_string,
            (false, b'[' | b'{') => (depth, containers) = (depth + 1, containers + 1),
            (false, b']' | b'}') => depth = depth.saturating_sub(1),
            (false, b',') => commas += 1,
            (false, b':') => keys += 1,
            _ => {}
        }
        if depth > MAX_DEPTH {
            return Err(refuse(format!(
                "the body is nested more than {MAX_DEPTH} deep. Flatten it."
            )));
        } else if containers + commas > MAX_VALUES {
            return Err(refuse(format!("the body has more than {MAX_VALUES} values. Shorten it.")));
        }
    }
    drop(bytes);
    let items = containers + commas;
    let structure =
        containers * CONTAINER_BYTES + commas * ITEM_BYTES + keys.min(items) * KEY_BYTES;
    Ok(InputSize { text: length, structure })
}

pub fn parse(body: &[u8]) -> Result<Value> {
    match parse_as(body)? {
        value @ Value::Object(_) => Ok(value),
        _ => Err(refuse("the body must be a JSON object.".into())),
    }
}

/// Builds only what the type has fields for.
pub fn parse_as<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    let length = measure(body)?.text;
    let mut text = Vec::with_capacity(length as usize);
    decode_text(body).read_to_end(&mut text).expect("reading from memory cannot fail");
    replace_lone_surrogates(&mut text);
    serde_json::from_slice(&text)
        .map_err(|error| refuse(format!("the body is not JSON in UTF-8: {error}.")))
}

fn refuse(message: String) -> Refusal {
    Refusal::bad_request(message)
}

/// JavaScript and Python escape half an emoji where they cut a string, and serde_json refuses that.
fn replace_lone_surrogates(json: &mut [u8]) {
    let code_unit = |json: &[u8], at: usize| {
        let digits = json.get(at..at + 6)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut at = 0;
    while at < json.len() {
        at += match code_unit(json, at) {
            Some(0xd800..=0xdbff) if matches!(code_unit(json, at + 6), Some(0xdc00..=0xdfff)) => 12,
            Some(0xd800..=0xdfff) => {
                json[at..at + 6].copy_from_slice(br"\ufffd");
                6
            }
            _ if json[at] == b'\\' => 2,
            _ => 1,
        };
    }
}

/// Reads a value into a type. A conversion on the way may fail with a [`Refusal`] of its own, whose
/// field then lengthens the path.
pub fn read<'a, T: Deserialize<'a>>(value: &'a Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let outer = error.path().iter().next().map(|_| error.path().to_string());
        let cause = error.into_inner().to_string();
        let path = |inner: &str| match outer {
            Some(outer) if inner.is_empty() => outer,
            Some(outer) => format!("{outer}.{inner}"),
            None => inner.into(),
        };
        let missing = cause.strip_prefix("missing field `").and_then(|it| it.strip_suffix('`'));
        let nested = cause.strip_prefix('`').and_then(|it| it.split_once("` "));
        match (missing, nested) {
            (Some(field), _) => Refusal::missing(&path(field)),
            (_, Some((field, problem))) => Refusal::invalid(&path(field), problem),
            _ => Refusal::invalid(&path(""), in_plain_words(&cause)),
        }
    })
}

/// serde quotes the whole of a wrong value, and names Rust's types.
fn in_plain_words(cause: &str) -> String {
    let is_serdes = cause.starts_with("invalid ") || cause.starts_with("unknown variant");
    match cause.rsplit_once(", expected ").filter(|_| is_serdes).map(|it| it.1) {
        Some(wanted) if wanted.starts_with("struct ") || wanted == "a map" => {
            "must be an object.".into()
        }
        Some("a sequence") => "must be a list.".into(),
        Some("a boolean") => "must be true or false.".into(),
        Some("string or map" | "map with a single key") => "must be a string.".into(),
        Some(wanted) => format!("must be {wanted}."),
        None => cause.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_code_units_read_as_javascript_would_make_them_well_formed() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let pool = [0xd83d, 0xde00, 0xdbff, 0xdc00, 0x5c, 0x75, 0x64, 0x38, 0xe9];
            let units = Vec::from_iter((0..random.usize(..9)).map(|_| pool[random.usize(..9)]));
            let escaped = String::from_iter(units.iter().map(|&unit| match unit {
                0x5c => r"\\".into(),
                ..0x80 => char::from(unit as u8).into(),
                _ if random.bool() => format!(r"\u{unit:04X}"),
                _ => format!(r"\u{unit:04x}"),
            }));
            let body = parse(format!(r#"{{"text": "{escaped}"}}"#).as_bytes()).unwrap();
            assert_eq!(body["text"], String::from_utf16_lossy(&units), "{escaped}");
        }
    }
}
