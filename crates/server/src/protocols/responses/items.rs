//! The items of `input`, of which several may make one message.

use serde::Deserialize;
use serde_json::{Map, Value};
use siskin_text::{Call, Message};

use super::tools::{Declaration, INPUT};
use crate::images::Images;
use crate::json;
use crate::protocols::fields::content::{Content, Part, Role};
use crate::protocols::fields::values::kind_of;
use crate::protocols::openai::{Arguments, flat_name, read_arguments};
use crate::refusal::{Refusal, Result};

/// What a provider's own tools did, and its notes to itself. The answers that follow say what came
/// of them.
const HOSTED: [&str; 11] = [
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_call",
    "mcp_list_tools",
    "mcp_approval_request",
    "mcp_approval_response",
    "program",
    "program_output",
    "reasoning_deadline",
];

#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub enum Item {
    Message(Role, Content),
    Reasoning(String),
    Call(Call),
    /// With its call's id.
    Result(Option<String>, Content),
    /// Further tools, with the result that announces them.
    Tools(Vec<Declaration>, Option<Message>),
    Hosted,
}

#[derive(Deserialize)]
struct MessageFields {
    role: Role,
    #[serde(deserialize_with = "Content::deserialize")]
    content: Content,
}

#[derive(Deserialize)]
struct ReasoningFields {
    content: Option<Content>,
    summary: Option<Content>,
}

#[derive(Deserialize)]
struct CallFields {
    call_id: String,
    name: String,
    namespace: Option<String>,
    arguments: Arguments,
    /// A custom tool has this in their place.
    input: Option<String>,
}

#[derive(Deserialize)]
struct ResultFields {
    call_id: Option<String>,
    #[serde(deserialize_with = "Content::deserialize")]
    output: Content,
}

#[derive(Deserialize)]
struct ToolsFields {
    call_id: Option<String>,
    tools: Vec<Declaration>,
}

#[derive(Deserialize)]
struct TimeFields {
    current_time: String,
}

impl TryFrom<Value> for Item {
    type Error = Refusal;

    fn try_from(item: Value) -> Result<Self> {
        let kind = kind_of(&item)?.unwrap_or("message");
        let note = |text| Self::Message(Role::System, Content(vec![text]));
        Ok(match kind {
            "message" => {
                let MessageFields { role, content } = json::read(&item)?;
                Self::Message(role, content)
            }
            "reasoning" => {
                let ReasoningFields { content, summary } = json::read(&item)?;
                let mut texts = content.into_iter().chain(summary).map(Content::text);
                Self::Reasoning(texts.find(|text| !text.is_empty()).unwrap_or_default())
            }
            "function_call" | "custom_tool_call" => {
                let call: CallFields = json::read(&item)?;
                let mut arguments = read_arguments(call.arguments);
                arguments.extend(call.input.map(|input| (INPUT.into(), input.into())));
                let name = flat_name(call.namespace.as_deref(), &call.name);
                Self::Call(Call { id: call.call_id, name, arguments })
            }
            "function_call_output" | "custom_tool_call_output" => {
                let ResultFields { call_id, output } = json::read(&item)?;
                Self::Result(call_id, output)
            }
            "additional_tools" | "tool_search_output" => {
                let ToolsFields { call_id, tools } = json::read(&item)?;
                let found =
                    || result(call_id, "The tools that were found can now be called.".into());
                Self::Tools(tools, (kind == "tool_search_output").then(found))
            }
            "current_time_reminder" => {
                let time = json::read::<TimeFields>(&item)?.current_time;
                note(Part::Text(format!("The time is {time}.")))
            }
            "compaction" => note(Part::Unreadable(kind.into())),
            _ if HOSTED.contains(&kind) => Self::Hosted,
            _ => built_in(kind, &item)?,
        })
    }
}

/// Whether it only names an item that is stored.
pub fn is_reference(item: &Value) -> bool {
    let is_bare = item["type"].is_null() && item["role"].is_null() && item["id"].is_string();
    is_bare || item["type"] == "item_reference"
}

/// A call of a tool that the protocol defines and the client runs, such as `shell`, or its result.
fn built_in(kind: &str, item: &Value) -> Result<Item> {
    let call_id = item["call_id"].as_str().or(item["id"].as_str()).map(String::from);
    if let Some(name) = kind.strip_suffix("_call") {
        let details =
            ["action", "operation", "arguments"].iter().find_map(|it| item[it].as_object());
        let arguments = details.cloned().unwrap_or_else(Map::new);
        Ok(Item::Call(Call { id: call_id.unwrap_or_default(), name: name.into(), arguments }))
    } else if kind.ends_with("_call_output") {
        let part = match &item["output"] {
            Value::Null => Part::Text(item["status"].as_str().unwrap_or_default().into()),
            part if part.is_string() || part["type"].is_string() => Part::try_from(part.clone())?,
            other => Part::Text(other.to_string()),
        };
        Ok(Item::Result(call_id, Content(vec![part])))
    } else {
        Err(Refusal::here(format_args!(
            "is of type `{kind:.40}`, which is not supported. Leave it out."
        )))
    }
}

fn result(call_id: Option<String>, text: String) -> Message {
    Message { call_id: call_id.unwrap_or_default(), ..Role::Tool.says(text) }
}

/// Adds the items to the messages, and returns the tools that they declare.
pub fn add(
    items: Vec<Item>,
    images: &Images,
    messages: &mut Vec<Message>,
) -> Result<Vec<Declaration>> {
    let (mut declarations, count) = (Vec::new(), items.len());
    for (index, item) in items.into_iter().enumerate() {
        match item {
            Item::Message(Role::Assistant, content) => {
                assistant(messages, |it| it.content.is_empty()).content = content.text();
            }
            Item::Message(role, content) => {
                if index + 1 == count && role == Role::User {
                    content.refuse_in_question(&format!("input[{index}]"), messages, images)?;
                }
                messages.push(content.fill(role.says(""), images)?);
            }
            Item::Reasoning(text) => assistant(messages, |_| false).reasoning = text,
            Item::Call(call) => assistant(messages, |_| true).calls.push(call),
            Item::Result(call_id, content) => {
                messages.push(content.fill(result(call_id, String::new()), images)?)
            }
            Item::Tools(tools, result) => {
                declarations.extend(tools);
                messages.extend(result);
            }
            Item::Hosted => {}
        }
    }
    Ok(declarations)
}

/// Returns the assistant's last message if an item `continues` it, and else a new one.
fn assistant(messages: &mut Vec<Message>, continues: fn(&Message) -> bool) -> &mut Message {
    if !messages.last().is_some_and(|last| last.role == "assistant" && continues(last)) {
        messages.push(Role::Assistant.says(""));
    }
    messages.last_mut().expect("there is a message")
}
