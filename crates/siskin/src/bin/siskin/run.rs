//! `run`: one answer, or a chat.

use std::io::{self, IsTerminal};
use std::sync::atomic::AtomicBool;

use siskin::{Conversation, ErrorKind, GenerateOptions, Message, Prompt, Store};

use crate::answer::Answerer;
use crate::arguments::{Run, SamplingFlags};
use crate::chat::Chat;
use crate::engine::Engine;
use crate::{Result, input, models, vision};

pub fn run(arguments: Run) -> Result {
    let Run {
        model,
        prompt,
        continues,
        attach,
        image,
        raw,
        system,
        messages: file,
        thinking,
        json_schema,
        quiet,
        load,
        sampling,
    } = arguments;
    let mut options = generate_options(sampling);
    options.think = thinking.choice();
    options.json_schema = json_schema.map(input::schema).transpose()?;
    options.validate()?;

    let files = attach.iter().map(|path| input::attachment(path)).collect::<Result<Vec<_>>>()?;
    let mut images = Vec::new();
    image.iter().try_for_each(|path| input::add_image(&mut images, path))?;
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
    // The least budget has no room for the copies that this makes of a huge text.
    let prompt = prompt.map(|text| match files.is_empty() {
        true => text,
        false => Conversation::question(&text, &files, &[]).content,
    });
    input::check_size(&messages, prompt.as_deref())?;
    // A saved conversation that ends with an answer goes on as a chat.
    let is_answered = messages.last().is_some_and(|last| last.role == "assistant");
    let chats = prompt.is_none() && (file.is_none() || is_answered);
    if continues && !io::stdin().is_terminal() {
        return Err(
            "--continue needs a terminal. A script can give the conversation to --messages.".into(),
        );
    } else if !files.is_empty() && prompt.is_none() && !chats {
        return Err("--attach needs a message. Give one as an argument, or pipe it in.".into());
    } else if !images.is_empty() && prompt.is_none() && !(chats && io::stdin().is_terminal()) {
        return Err("--image needs a message. Give one as an argument, or pipe it in.".into());
    } else if prompt.as_deref() == Some("") || chats && (raw || !io::stdin().is_terminal()) {
        return Err(match file {
            Some(_) => {
                "the messages end with an answer. Give the next one as an argument, or pipe it in."
            }
            None => "there is no prompt. Give one as an argument, or pipe it in.",
        }
        .into());
    }

    let saved = continues.then(latest_conversation).transpose()?;
    let model = model.or_else(|| saved.as_ref()?.model().map(String::from));
    let model = model.ok_or("that chat has no answer yet. Name a model for it.")?;
    let path = models::find_for_answers(&model, quiet)?;
    let sees = load.vision || !images.is_empty() || messages.iter().any(|it| !it.images.is_empty());
    if sees {
        vision::provide(&path, quiet, &AtomicBool::new(false))?;
    }
    let (engine, default_system) = Engine::open(&path, &load, chats, sees, quiet)?;
    if saved.is_none() && messages.first().is_none_or(|first| first.role != "system") {
        messages.splice(..0, default_system.map(|text| Message::new("system", text)));
    }
    let mut answerer = Answerer { engine, options, quiet, is_private: !chats };
    match prompt {
        None if chats => Chat::new(answerer, load, path, saved, messages, files, images).run(),
        Some(text) if raw => answerer.answer_once(Prompt::Raw(&text)),
        prompt => {
            if let Some(text) = prompt {
                let mut question = Message::new("user", text);
                question.images = images;
                messages.push(question);
            }
            answer_conversation(answerer, messages)
        }
    }
}

fn latest_conversation() -> Result<Conversation> {
    Ok(Conversation::latest(&Store::open()?)?
        .ok_or("there is no chat to continue. Leave --continue out.")?)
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
