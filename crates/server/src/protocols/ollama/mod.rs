//! Ollama's `/api/chat` and `/api/generate`.

mod loading;
mod options;
mod report;

use serde::Deserialize;
use serde_json::{Value, json};
use siskin_runtime::{Prompt, Request};
use siskin_text::{Call, Chat, Infill, Message};

pub use self::loading::Loading;
pub use self::options::apply;
use self::report::{Form, Reply};
use super::Reporter;
use super::chat::{Tool, ToolCall};
use super::fields::content::{Content, Part, Role};
use super::fields::values::Count;
use crate::images::Images;
use crate::json;
use crate::refusal::{Refusal, Result};

/// All of Ollama's routes begin so.
pub const PREFIX: &str = "/api/";

pub fn error(refusal: &Refusal) -> Value {
    json!({ "error": refusal.message })
}

#[derive(Deserialize)]
struct ChatBody {
    messages: Vec<Turn>,
    tools: Option<Vec<Tool>>,
}

#[derive(Deserialize)]
struct Turn {
    #[serde(deserialize_with = "role_in_any_case")]
    role: Role,
    content: Option<String>,
    thinking: Option<String>,
    images: Option<Vec<String>>,
    tool_calls: Option<Vec<ToolCall>>,
    tool_name: Option<String>,
    tool_call_id: Option<String>,
}

fn role_in_any_case<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Role, D::Error> {
    use serde::de::IntoDeserializer;
    Role::deserialize(String::deserialize(deserializer)?.to_lowercase().into_deserializer())
}

/// A message, with its images before its text. `question` has their path and the messages before
/// them, if they are what the user asks about.
fn message(
    role: Role,
    (text, keys): (Option<String>, Option<Vec<String>>),
    images: &Images,
    question: Option<(&str, &[Message])>,
) -> Result<Message> {
    let image = |key| Part::Image { kind: "image".into(), key };
    let mut parts = Vec::from_iter(keys.into_iter().flatten().map(image));
    if let Some((path, before)) = question {
        for (at, part) in parts.iter().enumerate() {
            part.refuse_in_question(&format!("{path}[{at}]"), before, images)?;
        }
    }
    parts.extend(text.map(Part::Text));
    Content(parts).fill(role.says(""), images)
}

pub fn read_chat(body: &Value, images: &Images) -> Result<(Request, Box<dyn Reporter>)> {
    let ChatBody { messages, tools } = json::read(body)?;
    // Most clients pair a result with its call by the tool's name.
    let has_ids = messages.iter().any(|turn| turn.tool_call_id.is_some());
    let (mut chat, count) = (Chat::default(), messages.len());
    for (index, turn) in messages.into_iter().enumerate() {
        let path = format!("messages[{index}].images");
        let is_question = index + 1 == count && turn.role == Role::User;
        let question = is_question.then_some((&*path, &*chat.messages));
        let calls = turn.tool_calls.into_iter().flatten().map(Call::from);
        let calls = calls.map(|it| if has_ids { it } else { Call { id: it.name.clone(), ..it } });
        chat.messages.push(Message {
            reasoning: turn.thinking.unwrap_or_default(),
            calls: calls.collect(),
            call_id: turn.tool_call_id.or(turn.tool_name).unwrap_or_default(),
            ..message(turn.role, (turn.content, turn.images), images, question)?
        });
    }
    chat.opening = chat.messages.pop_if(|last| last.role == "assistant" && last.calls.is_empty());
    chat.tools = tools.into_iter().flatten().map(Into::into).collect();
    Ok((Request::new(Prompt::Chat(chat)), Box::new(Reply::new(Form::Chat))))
}

#[derive(Deserialize)]
struct GenerateBody {
    prompt: Option<String>,
    suffix: Option<String>,
    system: Option<String>,
    images: Option<Vec<String>>,
    context: Option<Vec<Count>>,
    raw: Option<bool>,
}

pub fn read_generate(body: &Value, images: &Images) -> Result<(Request, Box<dyn Reporter>)> {
    let body: GenerateBody = json::read(body)?;
    let question = message(Role::User, (body.prompt, body.images), images, Some(("images", &[])))?;
    let has_images = !question.images.is_empty();
    let [system, suffix] = [body.system, body.suffix].map(|it| it.filter(|it| !it.is_empty()));
    let earlier_tokens = Vec::from_iter(body.context.into_iter().flatten().map(|id| id.0 as u32));
    let prompt = match (body.raw == Some(true), suffix) {
        (true, suffix) if suffix.is_some() || system.is_some() || !earlier_tokens.is_empty() => {
            let problem = "takes no `system`, `suffix` or `context`. Write them into the prompt.";
            return Err(Refusal::invalid("raw", problem));
        }
        (true, _) | (_, Some(_)) if has_images => {
            return Err(Refusal::invalid(
                "images",
                "need the chat template. Leave out `raw` and `suffix`.",
            ));
        }
        (true, _) => Prompt::Raw(question.content),
        (false, Some(suffix)) => {
            Prompt::Infill(Infill { prefix: question.content, suffix, files: Vec::new() })
        }
        (false, None) => {
            let system = system.map(|it| Role::System.says(it));
            let messages = system.into_iter().chain([question]).collect();
            Prompt::Chat(Chat { messages, ..Chat::default() })
        }
    };
    // Token ids cannot bring an image back.
    let returns_tokens = matches!(prompt, Prompt::Chat(_)) && !has_images;
    let request = Request { earlier_tokens, returns_tokens, ..Request::new(prompt) };
    Ok((request, Box::new(Reply::new(Form::Generate))))
}
