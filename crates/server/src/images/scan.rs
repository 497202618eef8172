//! Finds the strings of a body that the protocols define as images, without parsing it.

use std::ops::Range;

use crate::json::MAX_DEPTH;

/// Further ones stay in the body, and count as its text.
pub const MAX_SPANS: usize = 2048;

pub struct Span {
    /// Between the quotes.
    pub range: Range<usize>,
    /// Of its part, such as `messages[2].content[0]`.
    pub path: String,
}

/// A list or an object that is open.
#[derive(Default)]
struct Level<'a> {
    is_object: bool,
    /// The place of the value that is being read. An object has no key while it waits for one.
    key: Option<&'a [u8]>,
    index: usize,
    /// The number of spans before it.
    earlier: usize,
    /// Whether its `type` is `text`, as for the `source` of a document.
    is_text: bool,
}

/// What it finds in a body that is not JSON does not matter, since that is refused.
pub fn spans(body: &[u8]) -> Vec<Span> {
    let (mut spans, mut levels, mut at) = (Vec::new(), Vec::<Level>::new(), 0);
    while let Some(&byte) = body.get(at) {
        at += 1;
        match (byte, levels.last_mut()) {
            (b'{' | b'[', _) => {
                levels.push(Level {
                    is_object: byte == b'{',
                    earlier: spans.len(),
                    ..<_>::default()
                });
                if levels.len() > MAX_DEPTH {
                    break;
                }
            }
            (b'}' | b']', Some(level)) => {
                if level.is_text {
                    spans.truncate(level.earlier);
                }
                levels.pop();
            }
            (b',', Some(level)) => (level.key, level.index) = (None, level.index + 1),
            (b'"', Some(level)) => {
                let Some(end) = closing_quote(body, at) else { break };
                let text = &body[at..end];
                if level.is_object && level.key.is_none() {
                    level.key = Some(text);
                } else if level.key == Some(b"type") {
                    level.is_text = text == b"text";
                } else if let Some(path) = part(&levels, text).filter(|_| spans.len() < MAX_SPANS) {
                    spans.push(Span { range: at..end, path });
                }
                at = end + 1;
            }
            _ => {}
        }
    }
    spans
}

fn closing_quote(body: &[u8], mut at: usize) -> Option<usize> {
    loop {
        at += body.get(at..)?.iter().position(|it| matches!(it, b'"' | b'\\'))?;
        if body[at] == b'"' {
            return Some(at);
        }
        at += 2;
    }
}

/// The path of the part whose image this string is. Nothing in a tool's schema or arguments is one.
fn part(levels: &[Level], text: &[u8]) -> Option<String> {
    // A line of a batch file has its request there.
    let levels = &levels[usize::from(levels[0].key == Some(b"body"))..];
    let key_at = |back: usize| levels.iter().rev().nth(back).and_then(|it| it.key);
    let length = levels.len()
        - match (key_at(1), key_at(0)) {
            (Some(b"images"), None) => 0,
            (Some(b"source"), Some(b"data")) => 2,
            (Some(b"image_url"), Some(b"url")) if text.starts_with(b"data:") => 2,
            (_, Some(b"image_url")) if text.starts_with(b"data:") => 1,
            _ => return None,
        };
    let mut path = String::new();
    for (depth, level) in levels[..length].iter().enumerate() {
        match (depth, level.key.map(str::from_utf8)) {
            (0, Some(Ok(key @ ("messages" | "input" | "images")))) => path += key,
            (1.., Some(Ok(key @ ("content" | "output" | "images")))) => path += &format!(".{key}"),
            (1.., None) => path += &format!("[{}]", level.index),
            _ => return None,
        }
    }
    (length > 0).then_some(path)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_a_protocol_defines_as_an_image_is_found() {
        let image = |data: &str| json!({ "source": { "data": data, "type": "base64" } });
        let body = json!({
            "images": ["a"], "image_url": "data:no", "tools": [{ "images": ["no"] }],
            "input": [{ "output": [{ "image_url": "data:b" }, { "image_url": "https://no" }] }],
            "messages": [
                { "content": "\"images\": [\"no\\\\", "images": ["c", "d"] },
                { "content": [
                    { "image_url": { "detail": "data:no", "url": "data:e" } },
                    { "content": [{ "text": "data:no" }, image("f")] },
                    { "input": image("no") },
                    { "source": { "data": "no", "type": "text" } },
                ] },
            ],
        });
        for body in [format!("{body:#}"), json!({ "url": "/", "body": body }).to_string()] {
            let spans = spans(body.as_bytes()).into_iter();
            assert_eq!(
                Vec::from_iter(spans.map(|it| format!("{} {}", it.path, &body[it.range]))),
                [
                    "images[0] a",
                    "input[0].output[0] data:b",
                    "messages[0].images[0] c",
                    "messages[0].images[1] d",
                    "messages[1].content[0] data:e",
                    "messages[1].content[1].content[1] f",
                ]
            );
        }
    }

    #[test]
    fn the_spans_of_any_bytes_are_in_order_and_within_the_limit() {
        let words = ["{", "}", "[", "]", ",", "\"", "\\", "\"images\":", "\"body\":", "\"data:\""];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let body =
                String::from_iter((0..random.usize(..14)).map(|_| words[random.usize(..10)]));
            let ends =
                spans(body.as_bytes()).into_iter().flat_map(|it| [it.range.start, it.range.end]);
            assert!(ends.chain([body.len()]).is_sorted(), "{body}");
        }
        let many = json!({ "images": vec![""; 2 * MAX_SPANS] }).to_string();
        assert_eq!(spans(many.as_bytes()).len(), MAX_SPANS);
    }
}
