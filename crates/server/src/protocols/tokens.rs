//! What the model sees: Anthropic's `count_tokens`, and `/apply-template`, `/tokenize` and
//! `/detokenize` as llama.cpp has them.

use serde::Deserialize;
use serde_json::json;
use siskin_runtime::{InputSize, Prompt, Served};

use super::fields::values::Count;
use super::responses::Recalled;
use super::{Endpoint, Reading};
use crate::answers::Input;
use crate::json;
use crate::refusal::{Names, Refusal, Result};

/// Each token of the answer takes many times its text.
const MAX_TOKENIZED_BYTES: usize = 1 << 20;

/// What [`tokenize`] takes beyond any request: each byte may be merged, and then be a piece.
pub fn tokenizing_bytes(size: InputSize) -> u64 {
    64 * size.text.min(MAX_TOKENIZED_BYTES as u64)
}

/// The prompt of a body, as the model would get it.
fn prompt(endpoint: Endpoint, input: Input, served: &Served) -> Result<(Prompt, Names)> {
    let images = input.images.for_model(served.preparer.sight);
    let Reading { mut request, names, .. } =
        endpoint.read(input.body, &images, served, Recalled::default())?;
    let completed = served.preparer.complete_prompt(&mut request);
    completed.map_err(|error| Refusal::unprepared(error, &names))?;
    Ok((request.prompt, names))
}

pub fn count(input: Input, served: &Served) -> Result<String> {
    let (prompt, names) = prompt(Endpoint::Messages, input, served)?;
    let count =
        served.preparer.count(prompt).map_err(|error| Refusal::unprepared(error, &names))?;
    Ok(json!({ "input_tokens": count }).to_string())
}

pub fn apply_template(input: Input, served: &Served) -> Result<String> {
    let (Prompt::Chat(chat), names) = prompt(Endpoint::Chat, input, served)? else {
        unreachable!("it is a chat completion")
    };
    let (prompt, _) =
        served.preparer.render(chat).map_err(|error| Refusal::unprepared(error, &names))?;
    Ok(json!({ "prompt": served.preparer.text.tokenizer.unescape(&prompt) }).to_string())
}

pub fn tokenize(Input { body, .. }: Input, served: &Served) -> Result<String> {
    #[derive(Deserialize)]
    struct Body {
        content: String,
        add_special: Option<bool>,
        parse_special: Option<bool>,
        with_pieces: Option<bool>,
    }
    let (body, text) = (json::read::<Body>(&body)?, &served.preparer.text);
    if body.content.len() > MAX_TOKENIZED_BYTES {
        return Err(Refusal::invalid("content", "is larger than 1 MiB. Send it in parts."));
    }
    let tokens = match body.parse_special {
        Some(false) => text.tokenizer.encode_escaped(&text.tokenizer.escape(&body.content)),
        _ => text.tokenizer.encode(&body.content),
    };
    let mut tokens =
        tokens.map_err(|it| Refusal::invalid("content", format_args!("cannot be served: {it}")))?;
    if body.add_special == Some(true) {
        text.add_start(&mut tokens);
    }
    let with_piece = |id| match String::from_utf8(text.spelled(id)) {
        Ok(piece) => json!({ "id": id, "piece": piece }),
        Err(error) => json!({ "id": id, "piece": error.into_bytes() }),
    };
    // As one value, the list would take ten times its text.
    let mut answer = String::from(r#"{"tokens":["#);
    for (index, id) in tokens.into_iter().enumerate() {
        answer += if index == 0 { "" } else { "," };
        answer +=
            &if body.with_pieces == Some(true) { with_piece(id) } else { id.into() }.to_string();
    }
    Ok(answer + "]}")
}

pub fn detokenize(Input { body, .. }: Input, served: &Served) -> Result<String> {
    #[derive(Deserialize)]
    struct Body {
        tokens: Vec<Count>,
    }
    let tokens = json::read::<Body>(&body)?.tokens.into_iter().map(|id| id.0 as u32);
    siskin_engine::check_known(tokens.clone(), served.preparer.vocabulary)
        .map_err(|error| Refusal::invalid("tokens", format_args!("cannot be served: {error}")))?;
    let bytes = Vec::from_iter(tokens.flat_map(|token| served.preparer.text.spelled(token)));
    Ok(json!({ "content": String::from_utf8_lossy(&bytes) }).to_string())
}
