//! `/v1/responses`

mod items;
mod recall;
mod report;
mod store;
mod tools;

use serde::Deserialize;
use serde_json::Value;
use siskin_runtime::{Prompt, Request};
use siskin_text::{Chat, Message};

use self::items::Item;
pub use self::recall::{Recalled, recall};
use self::report::Response;
pub use self::store::ResponseStore;
use self::tools::Declaration;
use super::Reporter;
use super::fields::values::{Alternatives, TextOr};
use super::openai::{self, Choice};
use crate::images::Images;
use crate::json;
use crate::refusal::Result;

#[derive(Deserialize)]
struct Body {
    instructions: Option<String>,
    input: Option<TextOr<Vec<Item>>>,
    tools: Option<Vec<Declaration>>,
    tool_choice: Option<Choice>,
    parallel_tool_calls: Option<bool>,
    include: Option<Vec<String>>,
    top_logprobs: Option<Alternatives>,
}

pub fn read(
    json: &Value,
    images: &Images,
    recalled: Recalled,
) -> Result<(Request, Box<dyn Reporter>)> {
    let body: Body = json::read(json)?;
    let (mut chat, mut declarations) = (Chat::default(), body.tools.unwrap_or_default());
    chat.messages.extend(body.instructions.map(|text| Message::new("system", text)));
    declarations.extend(items::add(recalled.history, images, &mut chat.messages)?);
    match body.input {
        Some(TextOr::Text(text)) => chat.messages.push(Message::new("user", text)),
        Some(TextOr::Whole(items)) => {
            declarations.extend(items::add(items, images, &mut chat.messages)?)
        }
        None => {}
    }
    let origins = tools::declare(declarations, &mut chat.tools);

    let logprobs = body.include.iter().flatten().any(|it| it == "message.output_text.logprobs");
    let alternatives = body.top_logprobs.map_or(0, |count| count.0);
    let request = Request {
        tool_choice: openai::tool_choice(body.tool_choice, &mut chat.tools)?,
        parallel_calls: body.parallel_tool_calls.unwrap_or(true),
        logprobs: (logprobs || alternatives > 0).then_some(alternatives),
        ..Request::new(Prompt::Chat(chat))
    };
    Ok((request, Box::new(Response::new(json, origins, recalled.keeper))))
}
