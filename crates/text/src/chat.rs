//! A conversation, whichever protocol it came in and whichever model it goes to.

use serde_json::{Map, Value};

#[derive(Clone, Debug, Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    /// By default, as the template has it.
    pub thinking: Option<bool>,
    /// `low`, `medium` or `high`, for a template that asks.
    pub effort: Option<&'static str>,
    /// How the answer is to begin.
    pub opening: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    /// `system`, `user`, `assistant` or `tool`.
    pub role: String,
    pub content: String,
    pub reasoning: String,
    pub calls: Vec<Call>,
    /// The call that a tool's message answers.
    pub call_id: String,
}

impl Message {
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), ..Self::default() }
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
}
