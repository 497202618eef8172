//! Takes the inline images out of a body before it is parsed. Parsing and preparing hold many copies
//! of a request's text, and so must not have a photograph in it.

mod scan;

use std::collections::HashMap;
use std::io::Read;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use siskin_image::Image;
use siskin_model::decode_text;
use siskin_runtime::Sight;

use self::scan::Span;
use crate::json::{self, MAX_BODY_BYTES};
use crate::refusal::{Refusal, Result};

/// A body with its images, in base64.
pub const MAX_BYTES_WITH_IMAGES: usize = 64 << 20;
/// An image's path, its key in the body and in the map, and the message if it is refused.
const ENTRY_BYTES: u64 = 2 << 10;
/// Begins what stands for an image in a body. A client that writes such a key can name only the images
/// that it has sent.
const KEY_PREFIX: &str = "image:";

/// A request's images, by the keys that have taken their place.
#[derive(Clone, Default)]
pub struct Images {
    /// What is no image is refused only if the model would get it.
    by_key: HashMap<String, Result<Image>>,
    /// Whether the model can take none.
    is_withheld: bool,
}

/// A body whose images have been found.
pub struct Scanned {
    body: Vec<u8>,
    spans: Vec<Span>,
}

impl Scanned {
    /// The memory that [`Self::new`] takes beside the body.
    pub fn scanning_bytes(body: &[u8]) -> u64 {
        let spans = (body.len() / 3).min(scan::MAX_SPANS) as u64;
        128 * spans + if is_utf16(body) { 2 * body.len() as u64 } else { 0 }
    }

    /// Refuses a body that is too large even without its images.
    pub fn new(mut body: Vec<u8>) -> Result<Self> {
        if is_utf16(&body) {
            let mut text = Vec::with_capacity(2 * body.len());
            decode_text(&*body).read_to_end(&mut text).expect("reading from memory cannot fail");
            body = text;
        }
        let scanned = Self { spans: scan::spans(&body), body };
        if scanned.text_length() > MAX_BODY_BYTES { Err(json::too_large()) } else { Ok(scanned) }
    }

    fn text_length(&self) -> usize {
        self.body.len() - self.spans.iter().map(|it| it.range.len()).sum::<usize>()
    }

    /// The memory that [`Self::split`] takes beside the body.
    pub fn splitting_bytes(&self) -> u64 {
        if self.spans.is_empty() {
            return 0;
        }
        let texts = || self.spans.iter().map(|it| &self.body[it.range.clone()]);
        let decoded: u64 = texts().map(|it| ENTRY_BYTES + it.len() as u64 * 3 / 4).sum();
        // The parser's buffer, which doubles, and the string.
        let unescaped = texts().filter(|it| it.contains(&b'\\')).map(|it| 3 * it.len()).max();
        decoded + (self.text_length() + unescaped.unwrap_or(0)) as u64
    }

    /// The body with a key in the place of each image, and the images.
    pub fn split(self) -> (Vec<u8>, Images) {
        let mut images = Images::default();
        if self.spans.is_empty() {
            return (self.body, images);
        }
        let (mut text, mut copied) =
            (Vec::with_capacity(self.text_length() + 80 * self.spans.len()), 0);
        for Span { range, path } in self.spans {
            let image = read(&self.body[range.start - 1..range.end + 1], &path);
            let name = image.as_ref().map_or(path, |image| hex::encode(image.digest()));
            let key = format!("{KEY_PREFIX}{name}");
            text.extend([&self.body[copied..range.start], key.as_bytes()].into_iter().flatten());
            images.by_key.entry(key).or_insert(image);
            copied = range.end;
        }
        text.extend(&self.body[copied..]);
        (text, images)
    }
}

fn is_utf16(body: &[u8]) -> bool {
    matches!(body, [0xff, 0xfe, ..] | [0xfe, 0xff, ..])
}

/// From a JSON string of base64, which may be a data URL. Its bytes tell its format.
fn read(string: &[u8], path: &str) -> Result<Image> {
    let decode = |text: &[u8]| {
        let start = match text.starts_with(b"data:") {
            true => text.iter().position(|&it| it == b',')? + 1,
            false => 0,
        };
        STANDARD_PAD_INDIFFERENT.decode(&text[start..]).ok()
    };
    // Encoders of JSON escape `/`, `+` or `=`, and those of base64 break its lines.
    let bytes = decode(&string[1..string.len() - 1]).or_else(|| {
        let mut text: String =
            serde_json::from_slice(string.contains(&b'\\').then_some(string)?).ok()?;
        text.retain(|it| !it.is_ascii_whitespace());
        decode(text.as_bytes())
    });
    let problem =
        "is not base64. Send the image's own bytes: Siskin fetches no address and opens no file.";
    let bytes = bytes.ok_or_else(|| Refusal::invalid(path, problem))?;
    Image::new(bytes, format!("`{path}`"))
        .map_err(|error| Refusal { field: Some(path.into()), ..Refusal::bad_image(error) })
}

impl Images {
    /// A model that reads only text gets none.
    pub fn for_model(self, sight: Sight) -> Self {
        if sight == Sight::Blind { Self { is_withheld: true, ..Self::default() } } else { self }
    }

    pub fn is_withheld(&self) -> bool {
        self.is_withheld
    }

    /// `None` for anything that is no key, such as an address.
    pub fn get(&self, key: &str) -> Result<Option<Image>> {
        self.by_key.get(key).cloned().transpose()
    }

    /// Whether any of them is valid.
    pub fn has_any(&self) -> bool {
        self.by_key.values().any(Result::is_ok)
    }

    /// The memory that they hold.
    pub fn bytes(&self) -> u64 {
        let bytes = self.by_key.values().flatten().map(|it| it.bytes().len() as u64);
        bytes.sum::<u64>() + self.by_key.len() as u64 * ENTRY_BYTES
    }

    /// Adds those of an earlier request.
    pub fn add(&mut self, earlier: &Self) {
        for (key, image) in earlier.by_key.iter().filter(|it| it.1.is_ok() && !self.is_withheld) {
            self.by_key.entry(key.clone()).or_insert_with(|| image.clone());
        }
    }
}
