//! A message's role and content.

use serde::{Deserialize, Deserializer};
use serde_json::Value;
use siskin_text::Message;

use super::values::{TextOr, kind_of};
use crate::images::Images;
use crate::json;
use crate::refusal::{Refusal, Result};

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

impl Role {
    pub fn says(self, content: impl Into<String>) -> Message {
        Message::new(["system", "developer", "user", "assistant", "tool"][self as usize], content)
    }
}

/// A string, a list of parts, or null for no text.
#[derive(Default, Deserialize)]
#[serde(from = "Option<TextOr<Vec<Part>>>")]
pub struct Content(pub Vec<Part>);

impl From<Option<TextOr<Vec<Part>>>> for Content {
    fn from(content: Option<TextOr<Vec<Part>>>) -> Self {
        Self(match content {
            None => Vec::new(),
            Some(TextOr::Text(text)) => vec![Part::Text(text)],
            Some(TextOr::Whole(parts)) => parts,
        })
    }
}

impl Content {
    pub fn text(self) -> String {
        Vec::from_iter(self.0.into_iter().map(Part::text)).join("\n")
    }

    /// Adds the parts to a message. Texts that meet are on lines of their own. Templates take images
    /// only from the user and from tools.
    pub fn fill(self, mut message: Message, images: &Images) -> Result<Message> {
        let (shows_images, mut follows_text) = (matches!(&*message.role, "user" | "tool"), false);
        for part in self.0 {
            let image = match &part {
                Part::Image { key, .. } if shows_images => images.get(key)?,
                _ => None,
            };
            if std::mem::replace(&mut follows_text, image.is_none()) && image.is_none() {
                message.content.push('\n');
            }
            match image {
                Some(image) => message.push_image(image),
                None => message.content += &part.text(),
            }
        }
        Ok(message)
    }

    /// As [`Part::refuse_in_question`], for each part of the message at this path.
    pub fn refuse_in_question(
        &self,
        path: &str,
        messages: &[Message],
        images: &Images,
    ) -> Result<()> {
        let mut parts = self.0.iter().enumerate();
        parts.try_for_each(|(at, part)| {
            part.refuse_in_question(&format!("{path}.content[{at}]"), messages, images)
        })
    }
}

/// Tells a null from a field that is absent, which may be misspelt.
pub fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub enum Part {
    Text(String),
    /// With its type, and its key among the request's [`Images`] if it was inline.
    Image {
        kind: String,
        key: String,
    },
    /// With its type.
    Unreadable(String),
}

impl Part {
    /// Clients send their whole history again, so a refusal of a part in it would be for good. The
    /// model gets a note in its place.
    pub fn text(self) -> String {
        match self {
            Self::Text(text) => text,
            Self::Unreadable(kind) | Self::Image { kind, .. } => {
                format!("[Content of type {kind} was left out here, since you can read only text.]")
            }
        }
    }

    /// For a part of the question itself. `messages` are those before it: an agent that shows a
    /// tool's picture sends it as the user's, and must be able to go on.
    pub fn refuse_in_question(
        &self,
        path: &str,
        messages: &[Message],
        images: &Images,
    ) -> Result<()> {
        let kind = match self {
            _ if messages.last().is_some_and(|last| last.role == "tool") => return Ok(()),
            Self::Image { kind, key } if images.get(key)?.is_none() => kind,
            Self::Unreadable(kind) => kind,
            _ => return Ok(()),
        };
        let cause = match self {
            _ if images.is_withheld() => "this model reads only text. Leave it out.",
            Self::Image { .. } => {
                "Siskin fetches no address and opens no file. Send the image inline, in base64."
            }
            _ => "Siskin reads only text and images. Leave it out.",
        };
        Err(Refusal::invalid(path, format_args!("is of type `{kind}`, and {cause}")))
    }
}

impl TryFrom<Value> for Part {
    type Error = Refusal;

    fn try_from(part: Value) -> Result<Self> {
        #[derive(Deserialize)]
        struct Text {
            text: String,
        }
        #[derive(Deserialize)]
        struct Declined {
            refusal: String,
        }
        #[derive(Deserialize)]
        struct ToolReference {
            tool_name: String,
        }
        if let Value::String(text) = part {
            return Ok(Self::Text(text));
        }
        let kind = kind_of(&part)?.ok_or_else(|| Refusal::missing("type"))?;
        let text = match kind {
            "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
                Some(json::read::<Text>(&part)?.text)
            }
            "refusal" => Some(json::read::<Declined>(&part)?.refusal),
            "tool_reference" => {
                let name = json::read::<ToolReference>(&part)?.tool_name;
                Some(format!("The tool {name} can now be called."))
            }
            "document" | "search_result" | "compaction" => json::read::<Document>(&part)?.text()?,
            "image" | "image_url" | "input_image" | "computer_screenshot" => {
                let places =
                    [&part["image_url"], &part["image_url"]["url"], &part["source"]["data"]];
                let key = places.into_iter().find_map(Value::as_str).unwrap_or_default();
                return Ok(Self::Image { kind: kind.into(), key: key.into() });
            }
            _ => None,
        };
        Ok(text.map_or_else(|| Self::Unreadable(format!("{kind:.40}")), Self::Text))
    }
}

/// Anthropic's documents, search results and summaries.
#[derive(Deserialize)]
struct Document {
    title: Option<String>,
    context: Option<String>,
    /// A search result's is its address.
    source: Option<TextOr<Source>>,
    content: Option<Content>,
    citations: Option<Citations>,
}

#[derive(Deserialize)]
struct Source {
    r#type: String,
    data: Option<String>,
    content: Option<Content>,
}

#[derive(Deserialize)]
struct Citations {
    enabled: Option<bool>,
}

impl Document {
    /// None for a PDF, a link or a file's id.
    fn text(self) -> Result<Option<String>> {
        if self.citations.and_then(|it| it.enabled) == Some(true) {
            let problem = "is not supported. Ask for quotations in the prompt.";
            return Err(Refusal::invalid("citations.enabled", problem));
        }
        let (address, body) = match self.source {
            Some(TextOr::Whole(source)) if source.r#type == "text" => (None, source.data),
            Some(TextOr::Whole(source)) => (None, source.content.map(Content::text)),
            Some(TextOr::Text(address)) => (Some(address), self.content.map(Content::text)),
            None => (None, self.content.map(Content::text)),
        };
        let lines = |body| [self.title, address, self.context, Some(body)].into_iter().flatten();
        Ok(body.map(|body| Vec::from_iter(lines(body)).join("\n")))
    }
}
