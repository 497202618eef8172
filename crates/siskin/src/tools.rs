use serde_json::Value;
use siskin_text::{Call, parse_arguments};

use crate::{Error, Result};

/// A function that a model may call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tool {
    /// What its calls name.
    pub name: String,
    /// Tells the model what it does.
    pub description: String,
    /// The text of a JSON Schema, for an object that holds the arguments.
    pub parameters: String,
    /// Holds a call's arguments to the schema even where the model is free not to call.
    pub strict: bool,
}

impl Tool {
    /// One that is not strict.
    pub fn new(
        name: impl Into<String>,
        description: impl Into<String>,
        parameters: impl Into<String>,
    ) -> Self {
        let (name, description) = (name.into(), description.into());
        Self { name, description, parameters: parameters.into(), strict: false }
    }

    pub(crate) fn parse(&self) -> Result<siskin_text::Tool> {
        let Self { name, description, parameters, strict } = self.clone();
        let parameters = serde_json::from_str(&parameters).map(Value::Object).map_err(|cause| {
            let problem = format!("of `{name}` is not a JSON Schema for an object: {cause}.");
            Error::invalid_option("the schema", "Tool::parameters", problem)
        })?;
        Ok(siskin_text::Tool { name, description, parameters, strict })
    }
}

/// Whether a model that has tools must call one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// It may answer in text instead.
    #[default]
    Auto,
    /// It must call, with arguments that meet the schema.
    Required,
    /// The same, for one call of the tool with this name.
    Named(String),
}

impl ToolChoice {
    pub(crate) fn among(&self, tools: &[Tool]) -> Result<siskin_runtime::ToolChoice> {
        match self {
            Self::Auto => Ok(siskin_runtime::ToolChoice::Auto),
            Self::Required if !tools.is_empty() => Ok(siskin_runtime::ToolChoice::Required),
            Self::Named(name) if tools.iter().any(|tool| tool.name == *name) => {
                Ok(siskin_runtime::ToolChoice::Named(name.clone()))
            }
            _ => Err(Error::invalid_option(
                "the choice of a tool",
                "GenerateOptions::tool_choice",
                "asks for a tool that is not in `GenerateOptions::tools`.",
            )),
        }
    }
}

/// A model's call of a [`Tool`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The tool's.
    pub name: String,
    /// The text of a JSON object.
    pub arguments: String,
}

impl ToolCall {
    /// For a conversation that was stored.
    pub fn new(name: impl Into<String>, arguments: impl Into<String>) -> Self {
        Self { name: name.into(), arguments: arguments.into() }
    }

    pub(crate) fn of(call: &Call) -> Self {
        Self::new(&call.name, Value::from(call.arguments.clone()).to_string())
    }

    pub(crate) fn parse(&self) -> Call {
        let arguments = parse_arguments(&self.arguments);
        Call { id: String::new(), name: self.name.clone(), arguments }
    }
}
