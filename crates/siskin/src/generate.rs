use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use siskin_engine::{Phase, Sampler, Sampling};
use siskin_text::{Piece, Reply, SamplingDefaults, Text, Turn};

use crate::error::Internal;
use crate::{Error, ErrorKind, Model, Result};

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: String,
    /// Plain text. It cannot spell a control token.
    pub content: String,
}

impl Message {
    /// A message of this role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

/// What a model is to answer or continue.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Prompt<'a> {
    /// A conversation, which goes through the model's chat template.
    Chat(&'a [Message]),
    /// Text that is taken as it is, control tokens included. What follows it is not split into
    /// reasoning and answer.
    Raw(&'a str),
}

/// How to choose tokens, and when to stop. What is left out comes from the model's own files.
///
/// Top-p, top-k and min-p filter the model's own distribution, and temperature then shapes the
/// draw among what is left.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// Counts the reasoning too. By default, until the model stops or the context is full.
    pub max_tokens: Option<usize>,
    /// Zero is greedy. So is a model that asks for nothing else, unless a filter is set.
    pub temperature: Option<f32>,
    /// Keeps this many tokens. Zero keeps all.
    pub top_k: Option<usize>,
    /// Keeps the fewest tokens whose probabilities reach this.
    pub top_p: Option<f32>,
    /// Drops tokens less likely than this share of the most likely one.
    pub min_p: Option<f32>,
    /// Above one, makes tokens that are in the context less likely.
    pub repeat_penalty: Option<f32>,
    /// Makes the draws repeatable.
    pub seed: Option<u64>,
    /// The answer ends before the first of these. They are not looked for in the reasoning.
    pub stop: Vec<String>,
}

impl GenerateOptions {
    /// Checks the ranges, as [`Model::generate`] does, without needing a model.
    pub fn validate(&self) -> Result<()> {
        let ranges = [
            ("--temperature", self.temperature, 0.0..=100.0),
            ("--top-p", self.top_p, 0.0..=1.0),
            ("--min-p", self.min_p, 0.0..=1.0),
            ("--repeat-penalty", self.repeat_penalty, 0.01..=100.0),
        ];
        for (name, value, range) in ranges {
            if let Some(value) = value.filter(|value| !range.contains(value)) {
                let message = format!(
                    "{name} is {value}, and must be from {} to {}.",
                    range.start(),
                    range.end()
                );
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
        }
        Ok(())
    }

    fn sampling(&self, defaults: SamplingDefaults) -> Sampling {
        let filtered = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        Sampling {
            temperature: self.temperature.or(defaults.temperature).unwrap_or(if filtered {
                1.0
            } else {
                0.0
            }),
            top_k: self.top_k.or(defaults.top_k).unwrap_or(0),
            top_p: self.top_p.or(defaults.top_p).unwrap_or(1.0),
            min_p: self.min_p.or(defaults.min_p).unwrap_or(0.0),
            repeat_penalty: self.repeat_penalty.or(defaults.repeat_penalty).unwrap_or(1.0),
        }
    }
}

/// What happens while a model answers.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The prompt is being read.
    #[non_exhaustive]
    Prefill {
        /// Tokens' worth of work done.
        done: usize,
        /// The tokens that were not already in the KV cache.
        total: usize,
    },
    /// More of what the model thinks before it answers, in whole characters.
    Reasoning(&'a str),
    /// More of the answer, in whole characters.
    Text(&'a str),
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model ended it.
    EndOfTurn,
    /// A stop string appeared.
    StopString,
    /// It reached [`GenerateOptions::max_tokens`].
    MaxTokens,
    /// The context has no room for more.
    ContextFull,
    /// The callback asked to stop.
    Cancelled,
}

/// An answer, and what it took.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Completion {
    /// All the [`Event::Text`]s, joined. This alone goes back into a conversation.
    pub text: String,
    /// All the [`Event::Reasoning`]s, joined. Empty for a model that does not reason.
    pub reasoning: String,
    /// Why it ended.
    pub finish: Finish,
    /// The tokens in the prompt.
    pub prompt_tokens: usize,
    /// Those of them that were already in the KV cache.
    pub cached_tokens: usize,
    /// The tokens chosen, with the one that ended the answer.
    pub generated_tokens: usize,
    /// Until the first token's logits.
    pub prefill_time: Duration,
    /// For the tokens after the first.
    pub decode_time: Duration,
    /// The share of those tokens' experts that were in memory.
    pub hit_rate: f64,
    /// Read from disk for the prompt and the answer.
    pub read_bytes: u64,
}

impl Model {
    /// Answers a prompt. `on_event` sees the answer as it comes, and may stop it.
    pub fn generate(
        &mut self,
        prompt: Prompt,
        options: &GenerateOptions,
        mut on_event: impl FnMut(Event) -> ControlFlow<()>,
    ) -> Result<Completion> {
        options.validate()?;
        let tokens = self.encode(prompt)?;
        let (start, before) = (Instant::now(), self.runner.statistics());
        // The last token runs even if it is cached, because its logits are needed.
        let shared = self.runner.tokens(0).iter().zip(&tokens[..tokens.len() - 1]);
        let cached_tokens = self.rewind(shared.take_while(|(held, new)| held == new).count())?;
        let total = tokens.len() - cached_tokens;
        let row = self
            .prefill(&tokens[cached_tokens..], |done| on_event(Event::Prefill { done, total }))?;

        let prefilled = self.runner.statistics();
        let mut completion = Completion {
            text: String::new(),
            reasoning: String::new(),
            finish: Finish::Cancelled,
            prompt_tokens: tokens.len(),
            cached_tokens,
            generated_tokens: 0,
            prefill_time: start.elapsed(),
            decode_time: Duration::ZERO,
            hit_rate: 0.0,
            read_bytes: 0,
        };
        if let Some(row) = row {
            let text = self.text.clone()?;
            let reply = match prompt {
                Prompt::Chat(_) => Reply::to_chat(&text, &tokens, &options.stop),
                Prompt::Raw(_) => Reply::to_raw(&text, &options.stop),
            };
            Answer::new(&text, reply, options, tokens, &mut completion).decode(
                self,
                row,
                &mut on_event,
            )?;
        }
        let after = self.runner.statistics();
        completion.hit_rate = after.since(&prefilled).experts.hit_rate();
        completion.read_bytes = after.since(&before).total().read_bytes;
        Ok(completion)
    }

    fn encode(&self, prompt: Prompt) -> Result<Vec<u32>> {
        let tokens = match prompt {
            Prompt::Raw(text) => self.tokenize(text)?,
            Prompt::Chat([]) => Vec::new(),
            Prompt::Chat(messages) => {
                let turns = Vec::from_iter(
                    messages.iter().map(|it| Turn { role: &it.role, content: &it.content }),
                );
                let text = self.text_for(turns.iter().map(|turn| turn.content.len()).sum())?;
                text.encode_chat(&turns).map_err(Internal::public)?
            }
        };
        if tokens.is_empty() {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "the prompt is empty. Give some text.",
            ));
        }
        self.check_fits(tokens.len()).map(|()| tokens)
    }
}

/// An answer in the making.
struct Answer<'a> {
    text: &'a Text,
    sampler: Sampler,
    reply: Reply<'a>,
    max_tokens: usize,
    /// The prompt's, and the answer's so far.
    tokens: Vec<u32>,
    completion: &'a mut Completion,
}

impl<'a> Answer<'a> {
    fn new(
        text: &'a Text,
        reply: Reply<'a>,
        options: &GenerateOptions,
        tokens: Vec<u32>,
        completion: &'a mut Completion,
    ) -> Self {
        let seed = options.seed.unwrap_or_else(|| fastrand::u64(..));
        Self {
            text,
            sampler: Sampler::new(options.sampling(text.sampling), seed),
            reply,
            max_tokens: options.max_tokens.unwrap_or(usize::MAX),
            tokens,
            completion,
        }
    }

    fn decode(
        mut self,
        model: &mut Model,
        mut row: u32,
        on_event: &mut impl FnMut(Event) -> ControlFlow<()>,
    ) -> Result<()> {
        let mut emit = |completion: &mut Completion, Piece { reasoning, answer }| {
            if !reasoning.is_empty() {
                completion.reasoning += &reasoning;
                on_event(Event::Reasoning(&reasoning))?;
            }
            if !answer.is_empty() {
                completion.text += &answer;
                on_event(Event::Text(&answer))?;
            }
            ControlFlow::Continue(())
        };
        self.completion.finish = loop {
            let (start, generated) = (Instant::now(), self.completion.generated_tokens);
            if generated == self.max_tokens {
                break Finish::MaxTokens;
            } else if self.tokens.len() > model.plan().context {
                break Finish::ContextFull;
            } else if generated > 0 {
                model.step(Phase::Decode, &self.tokens[self.tokens.len() - 1..])?;
                row = 0;
            }
            let token = self.sampler.sample(model.logits(&[row])?, &self.tokens);
            self.tokens.push(token);
            self.completion.generated_tokens += 1;
            match generated {
                0 => self.completion.prefill_time += start.elapsed(),
                _ => self.completion.decode_time += start.elapsed(),
            }

            if self.text.stop_tokens.contains(&token) {
                break Finish::EndOfTurn;
            } else if emit(self.completion, self.reply.push(token)).is_break() {
                self.completion.finish = Finish::Cancelled;
                return Ok(());
            } else if self.reply.stopped() {
                break Finish::StopString;
            }
        };
        let _ = emit(self.completion, self.reply.finish());
        Ok(())
    }
}
