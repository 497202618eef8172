//! `run`: one answer, or a chat.

use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;

use console::style;
use indicatif::DecimalBytes;
use siskin::{Completion, ErrorKind, Event, Finish, GenerateOptions, Message, Model, Prompt};

use crate::arguments::{Run, Sampling};
use crate::{Result, input, models, note};

struct Session {
    model: Model,
    options: GenerateOptions,
    quiet: bool,
}

pub fn run(arguments: Run) -> Result {
    let Run { load, prompt, raw, system, messages: file, thinking, json_schema, quiet, sampling } =
        arguments;
    let mut options = generate_options(sampling);
    options.think = thinking.choice();
    options.json_schema = json_schema.map(input::schema).transpose()?;
    options.validate()?;

    let mut messages = Vec::from_iter(system.map(|system| Message::new("system", system)));
    messages.extend(file.as_deref().map(input::messages).transpose()?.into_iter().flatten());
    let piped = if file.is_some() { None } else { input::piped()? };
    let prompt = match (piped, prompt) {
        (Some(piped), Some(prompt)) if raw => Some(piped + &prompt),
        (Some(piped), Some(prompt)) => Some(format!("{}\n\n{prompt}", piped.trim_end())),
        (Some(piped), None) if !raw => Some(piped.trim_end().into()),
        (piped, prompt) => piped.or(prompt),
    };
    let chats = prompt.is_none() && file.is_none();
    if prompt.as_deref() == Some("") || chats && (raw || !io::stdin().is_terminal()) {
        return Err("there is no prompt. Give one as an argument, or pipe it in.".into());
    }

    let mut session = Session { model: models::load(&load, quiet)?, options, quiet };
    match prompt {
        None if chats => session.chat(messages),
        Some(text) if raw => session.answer(Prompt::Raw(&text)).map(drop),
        prompt => {
            messages.extend(prompt.map(|text| Message::new("user", text)));
            session.answer(Prompt::Chat(&messages)).map(drop)
        }
    }
}

fn generate_options(sampling: Sampling) -> GenerateOptions {
    let mut options = GenerateOptions::default();
    options.max_tokens = sampling.max_tokens;
    options.temperature = sampling.temperature;
    options.top_k = sampling.top_k;
    options.top_p = sampling.top_p;
    options.min_p = sampling.min_p;
    options.repeat_penalty = sampling.repeat_penalty;
    options.seed = sampling.seed;
    options.stop = sampling.stop;
    options
}

impl Session {
    fn chat(&mut self, mut messages: Vec<Message>) -> Result {
        let opening = messages.len();
        note("Type a message and press Enter. Ctrl-D ends the chat.");
        loop {
            write!(io::stderr(), "\n> ")?;
            let Some(line) = io::stdin().lines().next().transpose()? else {
                note("");
                return Ok(());
            };
            if line.trim().is_empty() {
                continue;
            }
            messages.push(Message::new("user", line));
            match self.answer(Prompt::Chat(&messages)) {
                Ok(text) => messages.push(Message::new("assistant", text)),
                Err(error)
                    if error.downcast_ref().map(siskin::Error::kind)
                        == Some(ErrorKind::ContextFull) =>
                {
                    note(format_args!(
                        "error: {error}\nThe next message begins a new conversation."
                    ));
                    messages.truncate(opening);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Streams any reasoning to standard error and the answer to standard output, and returns the
    /// answer.
    fn answer(&mut self, prompt: Prompt) -> Result<String> {
        let bar = models::progress_bar(
            "Reading the prompt {wide_bar} {pos}/{len} tokens {eta}",
            self.quiet,
        );
        let (mut out, mut written) = (io::stdout().lock(), Ok(()));
        let mut reasoning = ReasoningPrinter::default();
        let completion = self.model.generate(prompt, &self.options, |event| {
            match event {
                Event::Prefill { done, total, .. } => {
                    bar.set_length(total as u64);
                    bar.set_position(done as u64);
                    if done == total {
                        bar.finish_and_clear();
                    }
                }
                Event::Reasoning(text) => reasoning.print(text),
                Event::Text(text) => {
                    reasoning.end();
                    written = out.write_all(text.as_bytes()).and_then(|()| out.flush())
                }
                _ => {}
            }
            if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        bar.finish_and_clear();
        reasoning.end();
        written?;
        let completion = completion?;
        writeln!(out)?;

        if completion.finish == Finish::ContextFull {
            let context = self.model.plan().context;
            note(format_args!(
                "The answer filled the context of {context} tokens. Raise --context for more."
            ));
        }
        let only_reasoned = completion.text.is_empty() && !completion.reasoning.is_empty();
        if completion.finish == Finish::MaxTokens && only_reasoned {
            note("The model was still reasoning. Raise --max-tokens to get its answer.");
        }
        if !self.quiet {
            note(self.statistics(&completion));
        }
        Ok(completion.text)
    }

    fn statistics(&self, completion: &Completion) -> String {
        let Completion { prompt_tokens, cached_tokens, generated_tokens, .. } = *completion;
        let prefill =
            (prompt_tokens - cached_tokens) as f64 / completion.prefill_time.as_secs_f64();
        let cached =
            if cached_tokens > 0 { format!(" ({cached_tokens} cached)") } else { String::new() };
        let decode = match generated_tokens {
            0 | 1 => String::new(),
            _ => format!(
                " at {:.1}/s, {:.0}% expert hits",
                (generated_tokens - 1) as f64 / completion.decode_time.as_secs_f64(),
                100.0 * completion.hit_rate,
            ),
        };
        format!(
            "[prompt {prompt_tokens} tokens{cached} at {prefill:.1}/s; answer {generated_tokens}{decode}; {} read; {}]",
            DecimalBytes(completion.read_bytes),
            self.model.plan().device,
        )
    }
}

/// Writes to standard error, dimmed on a terminal. A failure there does not end the answer.
#[derive(Default)]
struct ReasoningPrinter {
    line_open: bool,
}

impl ReasoningPrinter {
    fn print(&mut self, text: &str) {
        self.line_open = true;
        // Each piece restores the style, so that Ctrl-C does not leave the terminal dim.
        let _ = write!(io::stderr(), "{}", style(text).for_stderr().dim());
    }

    /// Leaves a blank line before what comes next.
    fn end(&mut self) {
        if std::mem::take(&mut self.line_open) {
            note("\n");
        }
    }
}
