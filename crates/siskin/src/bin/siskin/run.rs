//! `run`: one answer, or a chat.

use std::io::{self, IsTerminal};

use siskin::{ErrorKind, GenerateOptions, Message, Prompt};

use crate::answer::Answerer;
use crate::arguments::{Run, SamplingFlags};
use crate::{Result, chat, input, models};

pub fn run(arguments: Run) -> Result {
    let Run { load, prompt, raw, system, messages: file, thinking, json_schema, quiet, sampling } =
        arguments;
    let mut options = generate_options(sampling);
    options.think = thinking.choice();
    options.json_schema = json_schema.map(input::schema).transpose()?;
    options.validate()?;

    let mut messages = Vec::from_iter(system.map(|system| Message::new("system", system)));
    messages.extend(file.as_deref().map(input::messages).transpose()?.into_iter().flatten());
    // Raw text is continued exactly as it is.
    let piped =
        input::piped()?.map(|text| if raw { text } else { text.trim_end().replace("\r\n", "\n") });
    let prompt = match (piped, prompt) {
        (Some(piped), Some(prompt)) if raw => Some(piped + &prompt),
        (Some(piped), Some(prompt)) => Some(piped + "\n\n" + &prompt),
        (piped, prompt) => piped.or(prompt),
    };
    input::check_size(&messages, prompt.as_deref())?;
    // A saved conversation that ends with an answer goes on as a chat.
    let is_answered = messages.last().is_some_and(|last| last.role == "assistant");
    let chats = prompt.is_none() && (file.is_none() || is_answered);
    if prompt.as_deref() == Some("") || chats && (raw || !io::stdin().is_terminal()) {
        return Err(match file {
            Some(_) => {
                "the messages end with an answer. Give the next one as an argument, or pipe it in."
            }
            None => "there is no prompt. Give one as an argument, or pipe it in.",
        }
        .into());
    }

    let mut loading = load.options()?;
    loading.checkpoints = chats;
    let mut answerer =
        Answerer { model: models::load(&load.model, &loading, quiet)?, options, quiet };
    match prompt {
        None if chats => chat::chat(answerer, &load.model, messages),
        Some(text) if raw => answerer.answer_once(Prompt::Raw(&text)),
        prompt => {
            messages.extend(prompt.map(|text| Message::new("user", text)));
            answer_conversation(answerer, messages)
        }
    }
}

/// A conversation that fits is taken whole. One that does not forgets, as a chat does.
fn answer_conversation(mut answerer: Answerer, mut messages: Vec<Message>) -> Result {
    let outcome = answerer.answer_once(Prompt::Chat(&messages));
    let kind = outcome.as_ref().err().and_then(|it| it.downcast_ref()).map(siskin::Error::kind);
    if kind != Some(ErrorKind::ContextFull) || !messages.iter().any(|it| it.role == "assistant") {
        return outcome;
    }
    answerer.make_room(&mut messages)?;
    answerer.answer_once(Prompt::Chat(&messages))
}

fn generate_options(sampling: SamplingFlags) -> GenerateOptions {
    let mut options = GenerateOptions::default();
    options.max_tokens = sampling.max_tokens;
    options.temperature = sampling.temperature;
    options.top_k = sampling.top_k;
    options.top_p = sampling.top_p;
    options.min_p = sampling.min_p;
    options.repeat_penalty = sampling.repeat_penalty;
    options.seed = sampling.seed.and_then(|seed| seed.try_into().ok());
    options.stop = sampling.stop;
    options
}
