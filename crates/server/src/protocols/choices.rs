//! Several answers to one request: `n` of them for each of its prompts.

use std::iter::{once, repeat_n};

use serde::Deserialize;
use serde_json::Value;
use siskin_runtime::{InputSize, Prompt, Request, Served};

use super::expand;
use super::fields::values::Count;
use crate::json;
use crate::refusal::{Refusal, Result};

const MAX_ANSWERS: usize = 128;
/// What an answer takes whatever it says: its generation, its channel, and its place in the reply.
const ANSWER_BYTES: u64 = 16 << 10;

pub struct Choices {
    /// Those after the request's own.
    prompts: Vec<Prompt>,
    pub per_prompt: usize,
    /// Of the request without its prompts, if it has several answers.
    shared_size: Option<InputSize>,
}

impl Choices {
    pub fn read(mut body: Value, prompts: Vec<Prompt>, served: &Served) -> Result<Self> {
        #[derive(Deserialize)]
        struct Fields {
            n: Option<Count>,
            n_cmpl: Option<Count>,
        }
        let Fields { n, n_cmpl } = json::read(&body)?;
        let per_prompt = n.or(n_cmpl).map_or(1, |count| count.0);
        let mut choices = Self { prompts, per_prompt, shared_size: None };
        if !(1..=MAX_ANSWERS).contains(&choices.count()) {
            let field = if per_prompt == 1 { "prompt" } else { "n" };
            let problem = format_args!(
                "asks for {} answers, and a request can have 1 to {MAX_ANSWERS}.",
                choices.count()
            );
            return Err(Refusal::invalid(field, problem));
        } else if choices.count() > 1 {
            body["prompt"].take();
            let size = json::measure(body.to_string().as_bytes())?;
            choices.shared_size = Some(expand(&body, size, served).0);
        }
        Ok(choices)
    }

    pub fn count(&self) -> usize {
        self.per_prompt.saturating_mul(1 + self.prompts.len())
    }

    /// A request for each answer, with its size if there are several. Each is what it would be
    /// alone, and a prompt's answers have consecutive seeds.
    pub fn requests(
        self,
        mut request: Request,
    ) -> impl Iterator<Item = (Request, Option<InputSize>)> {
        let first = std::mem::replace(&mut request.prompt, Prompt::Tokens(Vec::new()));
        let prompts = once(first).chain(self.prompts);
        prompts.flat_map(move |it| repeat_n(it, self.per_prompt).zip(0..)).map(
            move |(prompt, choice)| {
                let own = InputSize { text: prompt_bytes(&prompt), structure: ANSWER_BYTES };
                let mut request = Request { prompt, ..request.clone() };
                request.sampling.seed = request.sampling.seed.map(|seed| seed.wrapping_add(choice));
                (request, self.shared_size.map(|shared| shared + own))
            },
        )
    }
}

/// What comes of a body's `prompt`.
fn prompt_bytes(prompt: &Prompt) -> u64 {
    (match prompt {
        Prompt::Raw(text) => text.len(),
        Prompt::Tokens(tokens) => size_of_val(&tokens[..]),
        Prompt::Infill(infill) => infill.prefix.len(),
        Prompt::Chat(_) => 0,
    }) as u64
}
