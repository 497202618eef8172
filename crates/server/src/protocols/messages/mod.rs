//! Anthropic's `/v1/messages`

mod report;
mod turns;

use serde::Deserialize;
use serde_json::Value;
use siskin_runtime::{Prompt, Request, ToolChoice};
use siskin_text::{Chat, Message, Tool};

pub use self::report::error;
use self::turns::Turn;
use super::Reporter;
use super::fields::content::{Content, Part};
use super::fields::keep_reasoning;
use super::fields::tools::{self, Function};
use super::fields::values::{Count, TextOr, kind_of};
use crate::images::Images;
use crate::json;
use crate::refusal::{Refusal, Result};

/// Begins a line of the system prompt that differs in every request, and would spoil the cache.
const BILLING: &str = "x-anthropic-billing-header:";

#[derive(Deserialize)]
struct Body {
    system: Option<Content>,
    messages: Vec<Turn>,
    tools: Option<Vec<Declaration>>,
    tool_choice: Option<Choice>,
    context_management: Option<ContextManagement>,
}

#[derive(Default, Deserialize)]
struct Choice {
    r#type: Option<ChoiceType>,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum ChoiceType {
    Auto,
    Any,
    Tool,
    None,
}

#[derive(Deserialize)]
struct ContextManagement {
    edits: Option<Vec<ClearThinking>>,
}

pub fn read(body: &Value, images: &Images) -> Result<(Request, Box<dyn Reporter>)> {
    let body: Body = json::read(body)?;
    let mut chat =
        Chat { messages: Vec::from_iter(body.system.and_then(system)), ..Chat::default() };
    for declaration in body.tools.into_iter().flatten() {
        match declaration {
            Declaration::Function(tool) => chat.tools.push(tool),
            Declaration::Hosted(kind) => tools::skip_hosted(&kind),
        }
    }
    turns::add(body.messages, images, &mut chat)?;
    chat.opening = chat.messages.pop_if(|last| last.role == "assistant" && last.calls.is_empty());
    for ClearThinking(turns) in
        body.context_management.and_then(|it| it.edits).into_iter().flatten()
    {
        keep_reasoning(&mut chat, turns);
    }

    let Choice { r#type, name, disable_parallel_tool_use } = body.tool_choice.unwrap_or_default();
    let choice = match r#type.unwrap_or(ChoiceType::Auto) {
        ChoiceType::Auto => Some(ToolChoice::Auto),
        ChoiceType::Any => Some(ToolChoice::Required),
        ChoiceType::Tool => Some(ToolChoice::Named(name.unwrap_or_default())),
        ChoiceType::None => None,
    };
    let request = Request {
        tool_choice: tools::choose(choice, &mut chat.tools)?,
        parallel_calls: disable_parallel_tool_use != Some(true),
        ..Request::new(Prompt::Chat(chat))
    };
    Ok((request, Box::new(report::Answer)))
}

fn system(content: Content) -> Option<Message> {
    let without_billing = |text: String| match text.starts_with(BILLING) {
        true => text.split_once('\n').map(|(_, rest)| rest.into()),
        false => Some(text),
    };
    let texts = content.0.into_iter().map(Part::text).filter_map(without_billing);
    let texts = Vec::from_iter(texts.filter(|text| !text.is_empty()));
    (!texts.is_empty()).then(|| Message::new("system", texts.join("\n")))
}

#[derive(Deserialize)]
#[serde(try_from = "Value")]
enum Declaration {
    Function(Tool),
    /// With its type.
    Hosted(String),
}

impl TryFrom<Value> for Declaration {
    type Error = Refusal;

    fn try_from(tool: Value) -> Result<Self> {
        Ok(match kind_of(&tool)? {
            None | Some("custom") => Self::Function(json::read::<Function>(&tool)?.into()),
            Some(hosted) => Self::Hosted(hosted.into()),
        })
    }
}

/// The one edit that Siskin makes, with the earlier turns that keep their reasoning.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct ClearThinking(usize);

impl TryFrom<Value> for ClearThinking {
    type Error = Refusal;

    fn try_from(edit: Value) -> Result<Self> {
        #[derive(Deserialize)]
        struct Fields {
            keep: Option<TextOr<Keep>>,
        }
        #[derive(Deserialize)]
        struct Keep {
            value: Option<Count>,
        }
        if !kind_of(&edit)?.is_some_and(|kind| kind.starts_with("clear_thinking")) {
            let problem =
                "is not supported. Shorten the messages yourself, or send `truncation: \"auto\"`.";
            return Err(Refusal::invalid("type", problem));
        }
        Ok(Self(match json::read::<Fields>(&edit)?.keep {
            None => 1,
            Some(TextOr::Whole(Keep { value: Some(turns) })) => turns.0,
            Some(_) => usize::MAX,
        }))
    }
}
