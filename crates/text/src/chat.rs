//! A conversation, whichever protocol it came in and whichever model it goes to.

use serde_json::{Map, Value};
use siskin_image::Image;

#[derive(Clone, Debug, Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    /// By default, as the template has it.
    pub thinking: Option<bool>,
    /// `low`, `medium`, `high`, `xhigh` or `max`. A template gets the nearest that it knows.
    pub effort: Option<&'static str>,
    /// How the answer is to begin.
    pub opening: Option<Message>,
    /// What the request asks of the answer. They follow the user's last message, where they leave
    /// the start of the prompt, and a template's own system message, as they are.
    pub instructions: Vec<String>,
    /// Further ones for the template.
    pub variables: Map<String, Value>,
    /// Ends the prompt without opening the model's turn.
    pub omits_generation_prompt: bool,
}

impl Chat {
    /// Those of all its messages.
    pub fn images(&self) -> impl Iterator<Item = &Image> {
        self.messages.iter().flat_map(|message| &message.images).map(|(_, image)| image)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    /// `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// Who speaks, for a template that asks.
    pub name: String,
    pub content: String,
    /// Each with the offset in `content` before which it stands.
    pub images: Vec<(usize, Image)>,
    pub reasoning: String,
    pub calls: Vec<Call>,
    /// The call that a tool's message answers.
    pub call_id: String,
}

impl Message {
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), ..Self::default() }
    }

    /// Adds an image after the content so far.
    pub fn push_image(&mut self, image: Image) {
        self.images.push((self.content.len(), image));
    }

    pub fn is_system(&self) -> bool {
        matches!(self.role.as_str(), "system" | "developer")
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Call {
    /// Empty in a call that a model has just made.
    pub id: String,
    pub name: String,
    pub arguments: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tool {
    pub name: String,
    pub description: String,
    /// A JSON Schema.
    pub parameters: Value,
    /// Whether its calls must meet the schema even where the model is free not to call.
    pub strict: bool,
}
