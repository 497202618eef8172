//! The blocks of a turn, which may make several messages.

use serde::Deserialize;
use serde_json::{Map, Value};
use siskin_text::{Call, Chat, Message};

use super::Declaration;
use crate::images::Images;
use crate::json;
use crate::protocols::fields::content::{Content, Part, Role};
use crate::protocols::fields::values::{TextOr, kind_of};
use crate::protocols::fields::{Effort, OutputConfig};
use crate::refusal::{Refusal, Result};

#[derive(Deserialize)]
pub struct Turn {
    role: Role,
    content: Option<TextOr<Vec<ContentBlock>>>,
    /// These two are for a system message.
    clear_at: Option<ClearAt>,
    output_config: Option<OutputConfig>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum ClearAt {
    NextUserMessage,
    Never,
}

#[derive(Deserialize)]
#[serde(try_from = "Value")]
enum ContentBlock {
    Part(Part),
    Thinking(String),
    Call(Call),
    Result(Message, Content),
    Addition(Declaration),
    /// With the tool's name.
    Removal(String),
    /// What only its provider can read, or what changes nothing here.
    Skipped,
}

#[derive(Deserialize)]
struct Thinking {
    thinking: String,
}

#[derive(Deserialize)]
struct ToolUse {
    id: String,
    name: String,
    input: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
struct ToolResult {
    tool_use_id: String,
    content: Option<Content>,
    is_error: Option<bool>,
}

#[derive(Deserialize)]
struct ToolChange {
    tool: ChangedTool,
}

#[derive(Deserialize)]
struct ChangedTool {
    name: Option<String>,
    definition: Option<Declaration>,
}

impl TryFrom<Value> for ContentBlock {
    type Error = Refusal;

    fn try_from(block: Value) -> Result<Self> {
        let kind = if block.is_string() { None } else { kind_of(&block)? };
        Ok(match kind.unwrap_or_default() {
            "thinking" => Self::Thinking(json::read::<Thinking>(&block)?.thinking),
            "tool_use" => {
                let ToolUse { id, name, input } = json::read(&block)?;
                Self::Call(Call { id, name, arguments: input.unwrap_or_default() })
            }
            "tool_result" => {
                let ToolResult { tool_use_id, content, is_error } = json::read(&block)?;
                let prefix = if is_error == Some(true) { "Error: " } else { "" };
                let message = Message { call_id: tool_use_id, ..Role::Tool.says(prefix) };
                Self::Result(message, content.unwrap_or_default())
            }
            "tool_addition" => json::read::<ToolChange>(&block)?
                .tool
                .definition
                .map_or(Self::Skipped, Self::Addition),
            "tool_removal" => {
                json::read::<ToolChange>(&block)?.tool.name.map_or(Self::Skipped, Self::Removal)
            }
            "redacted_thinking" | "mcp_tool_listing" | "fallback" => Self::Skipped,
            hosted if hosted.ends_with("_tool_use") || hosted.ends_with("_tool_result") => {
                Self::Skipped
            }
            _ => Self::Part(block.try_into()?),
        })
    }
}

pub fn add(turns: Vec<Turn>, images: &Images, chat: &mut Chat) -> Result<()> {
    let last_user = turns.iter().rposition(|turn| turn.role == Role::User);
    let count = turns.len();
    for (index, turn) in turns.into_iter().enumerate() {
        let path = |rest: &str| format!("messages[{index}].{rest}");
        let blocks = match (turn.content, &turn.output_config) {
            (Some(TextOr::Text(text)), _) => vec![ContentBlock::Part(Part::Text(text))],
            (Some(TextOr::Whole(blocks)), _) => blocks,
            (None, Some(_)) => Vec::new(),
            (None, None) => return Err(Refusal::missing(&path("content"))),
        };
        let effort = turn.output_config.and_then(|config| config.effort);
        chat.effort = effort.and_then(Effort::level).or(chat.effort);

        let is_question = index + 1 == count && turn.role == Role::User;
        let (mut message, mut parts, before) =
            (turn.role.says(""), Vec::new(), chat.messages.len());
        for (at, block) in blocks.into_iter().enumerate() {
            match block {
                ContentBlock::Part(part) => {
                    if is_question {
                        part.refuse_in_question(
                            &path(&format!("content[{at}]")),
                            &chat.messages,
                            images,
                        )?;
                    }
                    parts.push(part);
                }
                ContentBlock::Thinking(text) => message.reasoning += &text,
                ContentBlock::Call(call) => message.calls.push(call),
                // Templates take a result as a message of its own.
                ContentBlock::Result(result, content) => {
                    chat.messages.push(content.fill(result, images)?)
                }
                ContentBlock::Addition(Declaration::Function(tool)) => {
                    chat.tools.retain(|it| it.name != tool.name);
                    chat.tools.push(tool);
                }
                ContentBlock::Removal(name) => chat.tools.retain(|tool| tool.name != name),
                ContentBlock::Addition(Declaration::Hosted(_)) | ContentBlock::Skipped => {}
            }
        }
        let is_cleared = turn.clear_at == Some(ClearAt::NextUserMessage) && last_user > Some(index);
        let has_nothing = parts.is_empty() && (message.is_system() || chat.messages.len() > before);
        if !is_cleared && !has_nothing {
            chat.messages.push(Content(parts).fill(message, images)?);
        }
    }
    Ok(())
}
