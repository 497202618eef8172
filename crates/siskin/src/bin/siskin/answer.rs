//! Streams an answer: its text to standard output, and all else to standard error.

use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};

use console::style;
use indicatif::DecimalBytes;
use serde::de::IgnoredAny;
use siskin::{Completion, Event, Finish, GenerateOptions, Message, Prompt};

use crate::engine::Engine;
use crate::{Result, models, note};

pub struct Answerer {
    pub engine: Engine,
    pub options: GenerateOptions,
    pub quiet: bool,
    /// Whether a server must keep nothing of the prompts.
    pub is_private: bool,
}

impl Answerer {
    pub fn answer_once(&mut self, prompt: Prompt) -> Result {
        let completion = self.answer(prompt, &AtomicBool::new(false))?;
        if !self.quiet {
            dim_note(format_args!("[{}; {}]", self.statistics(&completion), self.engine.device()));
        }
        // A script would take what was written for the JSON that it asked for.
        let remedy = match completion.finish {
            _ if self.options.json_schema.is_none() => return Ok(()),
            Finish::MaxTokens => "Raise --max-tokens.",
            Finish::ContextFull => "Raise --context.",
            Finish::StopString => "Leave --stop out.",
            _ => return Ok(()),
        };
        match serde_json::from_str::<IgnoredAny>(&completion.text) {
            // A number may go on.
            Ok(_) if !completion.text.ends_with(|last: char| last.is_ascii_digit()) => Ok(()),
            _ => Err(format!("the answer was cut short, so it does not meet the schema. {remedy}")
                .into()),
        }
    }

    /// Fits a conversation into the context, and says what that took. A server does so itself.
    pub fn make_room(&self, messages: &mut Vec<Message>) -> Result {
        let Engine::Own(model) = &self.engine else { return Ok(()) };
        let before = Vec::from_iter(messages.iter().map(|it| it.content.len()));
        let dropped = model.make_room(messages)?;
        let mut kept = messages.iter().rev().take_while(|it| it.role != "system").enumerate();
        let is_shortened = kept.any(|(at, it)| it.content.len() < before[before.len() - 1 - at]);
        note_forgetting(dropped, is_shortened, model.plan().context);
        Ok(())
    }

    /// Ends early once `stop` is set.
    pub fn answer(&mut self, prompt: Prompt, stop: &AtomicBool) -> Result<Completion> {
        let template = "Reading the prompt {wide_bar} {pos}/{len} tokens {eta}";
        let bar = models::progress_bar(template, self.quiet);
        let (mut out, mut written) = (io::stdout().lock(), Ok(()));
        let (mut reasoning, on_terminal) = (ReasoningPrinter::default(), out.is_terminal());
        let answer = self.engine.generate(prompt, &self.options, self.is_private, |event| {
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
                    let text = if on_terminal { &inert(text) } else { text };
                    written = out.write_all(text.as_bytes()).and_then(|()| out.flush())
                }
                _ => {}
            }
            let goes_on = written.is_ok() && !stop.load(Ordering::Relaxed);
            if goes_on { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        bar.finish_and_clear();
        reasoning.end();
        written?;
        let (completion, forgotten) = answer?;
        writeln!(out)?;
        let context = self.engine.context();
        forgotten.into_iter().for_each(|(count, in_part)| note_forgetting(count, in_part, context));

        if completion.finish == Finish::ContextFull {
            note(format_args!(
                "The answer filled the context of {context} tokens. Raise --context for more."
            ));
        }
        let only_reasoned = completion.text.is_empty() && !completion.reasoning.is_empty();
        if completion.finish == Finish::MaxTokens && only_reasoned {
            note("The model was still reasoning. Raise --max-tokens to get its answer.");
        }
        Ok(completion)
    }

    pub fn statistics(&self, completion: &Completion) -> String {
        let Completion { prompt_tokens, cached_tokens, generated_tokens, .. } = *completion;
        let mut line = format!("prompt {prompt_tokens} tokens");
        if cached_tokens > 0 {
            line += &format!(" ({cached_tokens} cached)");
        }
        if !completion.prefill_time.is_zero() {
            let speed =
                (prompt_tokens - cached_tokens) as f64 / completion.prefill_time.as_secs_f64();
            line += &format!(" at {speed:.1}/s");
        }
        line += &format!("; answer {generated_tokens}");
        if generated_tokens > 1 {
            let speed = (generated_tokens - 1) as f64 / completion.decode_time.as_secs_f64();
            line += &format!(" at {speed:.1}/s");
        }
        if let Engine::Own(_) = self.engine {
            if generated_tokens > 1 {
                line += &format!(", {:.0}% expert hits", 100.0 * completion.hit_rate);
            }
            if completion.drafted_tokens > 0 {
                line += &format!(", {} drafted", completion.drafted_tokens);
            }
            line += &format!("; {} read", DecimalBytes(completion.read_bytes));
        }
        line
    }
}

fn note_forgetting(dropped: usize, is_shortened: bool, context: usize) {
    let loss = match (dropped, is_shortened) {
        (0, false) => return,
        (0, true) => "a part of the latest exchange".into(),
        (_, false) => format!("the oldest {dropped} messages"),
        (_, true) => format!("the oldest {dropped} messages and a part of the latest exchange"),
    };
    dim_note(format_args!(
        "The context of {context} tokens is full, so the model forgets {loss}. Raise --context \
             to keep more."
    ));
}

/// A note that is dimmed on a terminal.
pub fn dim_note(line: impl std::fmt::Display) {
    note(style(line).for_stderr().dim());
}

/// Without the control characters by which a model's text could drive the terminal.
fn inert(text: &str) -> String {
    text.replace(|it: char| it.is_control() && !matches!(it, '\n' | '\t'), "")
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
        let _ = write!(io::stderr(), "{}", style(inert(text)).for_stderr().dim());
    }

    /// Leaves a blank line before what comes next.
    fn end(&mut self) {
        if std::mem::take(&mut self.line_open) {
            note("\n");
        }
    }
}
