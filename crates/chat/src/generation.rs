//! An answer in the making: turns logits into tokens, and tokens into events.

use std::sync::Arc;
use std::time::{Duration, Instant};

use siskin_engine::{Ending, Reuse, Sampler, Task, log_sum_exp};
use siskin_text::{Chat, Constraint, Message, Output, Reply, Text};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::{Event, Events, Finish, Logprob, Preparer, Prompt, Request, Summary};

pub struct Generation {
    /// The route by which a client asked for it, if one did.
    pub route: Option<&'static str>,
    text: Arc<Text>,
    context: usize,
    request: Request,
    sampler: Sampler,
    constraint: Option<Constraint>,
    reply: Reply,
    answer: String,
    calls: usize,
    summary: Summary,
    /// When the stretch of time that is not yet in the summary began.
    lap: Instant,
    events: UnboundedSender<Event>,
}

impl Generation {
    pub(crate) fn new(
        preparer: &Preparer,
        request: Request,
        prompt_tokens: usize,
        reply: Reply,
        constraint: Option<Constraint>,
    ) -> (Self, Events) {
        let (events, receiver) = unbounded_channel();
        let seed = request.sampling.seed.unwrap_or_else(|| fastrand::u64(..));
        let generation = Self {
            route: None,
            text: preparer.text.clone(),
            context: preparer.context,
            sampler: Sampler::new(request.sampling.or(preparer.text.sampling), seed),
            request,
            constraint,
            reply,
            answer: String::new(),
            calls: 0,
            summary: Summary { prompt_tokens, ..Summary::default() },
            lap: Instant::now(),
            events,
        };
        (generation, receiver)
    }

    /// The conversation with its answer, if it is now the user's turn.
    pub fn conversation(&self) -> Option<Chat> {
        let Prompt::Chat(chat) = &self.request.prompt else { return None };
        let is_answered = matches!(
            self.summary.finish,
            Finish::EndOfTurn | Finish::StopString(_) | Finish::MaxTokens
        );
        (is_answered && !self.answer.is_empty()).then(|| {
            let mut chat = chat.clone();
            chat.messages
                .push(Message::new("assistant", std::mem::take(&mut chat.opening) + &self.answer));
            chat
        })
    }

    /// Shows the summary to `record`, and then sends it as the last event.
    pub fn end<T>(mut self, ending: Ending, record: impl FnOnce(&Summary) -> T) -> T {
        if let Ending::Failed(error) = ending {
            self.summary.finish = Finish::Failed(error);
        }
        let recorded = record(&self.summary);
        let _ = self.events.send(Event::Ended(self.summary));
        recorded
    }

    /// Returns the token to go on from, or why the answer has ended.
    fn advance(&mut self, logits: &mut [f32], tokens: &[u32]) -> Result<u32, Finish> {
        let most = self.request.max_tokens.unwrap_or(usize::MAX);
        if most == 0 {
            return Err(Finish::MaxTokens);
        }
        let unenforceable = |error: siskin_text::Error| Finish::Unenforceable(error.to_string());
        let original = self.request.logprobs.map(|count| (logits.to_vec(), count));
        let token = self.choose(logits, tokens).map_err(unenforceable)?;
        self.summary.generated_tokens += 1;
        if self.text.stop_tokens.contains(&token) {
            return Err(Finish::EndOfTurn);
        }
        self.constraint.iter_mut().try_for_each(|it| it.accept(token)).map_err(unenforceable)?;

        let outputs = self.reply.push(token);
        self.summary.reasoning_tokens += usize::from(self.reply.was_reasoning());
        if let Some((logits, count)) = original.filter(|_| self.reply.was_answering()) {
            self.send(self.weigh(&logits, token, count));
        }
        self.emit(outputs);
        match self.reply.stop() {
            Some(stop) => Err(Finish::StopString(stop.into())),
            None if self.calls > 0 && !self.request.parallel_calls => Err(Finish::EndOfTurn),
            None if self.summary.generated_tokens == most => Err(Finish::MaxTokens),
            None if tokens.len() == self.context => Err(Finish::ContextFull),
            None => Ok(token),
        }
    }

    /// Draws a second time, under the grammar's mask, only if the first draw breaks it.
    fn choose(&mut self, logits: &mut [f32], tokens: &[u32]) -> siskin_text::Result<u32> {
        self.sampler.penalise(logits, tokens, self.summary.prompt_tokens);
        self.request
            .sampling
            .biases
            .iter()
            .for_each(|&(token, bias)| logits[token as usize] += bias);
        let token = self.sampler.sample(logits);
        let Some(constraint) = &mut self.constraint else { return Ok(token) };
        if constraint.allows(token)? {
            return Ok(token);
        }
        constraint.mask(logits)?;
        Ok(self.sampler.sample(logits))
    }

    fn weigh(&self, logits: &[f32], token: u32, count: usize) -> Event {
        let (total, mut best) = (log_sum_exp(logits), Vec::<u32>::new());
        for (candidate, &logit) in (0..).zip(logits) {
            let place =
                best.iter().rposition(|&it| logits[it as usize] >= logit).map_or(0, |at| at + 1);
            if place < count {
                best.truncate(count - 1);
                best.insert(place, candidate);
            }
        }
        let describe = |token: u32| {
            let tokenizer = &self.text.tokenizer;
            let shown = Some(tokenizer.bytes(token)).filter(|bytes| !bytes.is_empty());
            let bytes =
                shown.or_else(|| Some(tokenizer.spelling(token)?.into())).unwrap_or_default();
            Logprob { bytes, logprob: (f64::from(logits[token as usize]) - total) as f32 }
        };
        Event::Token(describe(token), best.into_iter().map(describe).collect())
    }

    fn emit(&mut self, outputs: Vec<Output>) {
        for output in outputs {
            if self.calls == 0 || self.request.parallel_calls {
                match &output {
                    Output::Answer(text) => self.answer += text,
                    Output::Call(_) => self.calls += 1,
                    Output::Reasoning(_) => {}
                }
                self.send(Event::Output(output));
            }
        }
    }

    fn send(&self, event: Event) {
        // The scheduler will find that it is abandoned.
        let _ = self.events.send(event);
    }

    fn lap(&mut self) -> Duration {
        std::mem::replace(&mut self.lap, Instant::now()).elapsed()
    }
}

impl Task for Generation {
    fn is_abandoned(&self) -> bool {
        self.events.is_closed()
    }

    fn ends_message(&self, token: u32) -> bool {
        self.text.ends_message(token)
    }

    fn begin(&mut self, reuse: Reuse) {
        (self.summary.reuse, self.summary.wait_time) = (reuse, self.lap());
        let prompt_tokens = self.summary.prompt_tokens;
        self.send(Event::Begun { prompt_tokens, cached_tokens: reuse.tokens });
    }

    fn progress(&mut self, done: usize) {
        let cached = self.summary.reuse.tokens;
        let total = self.summary.prompt_tokens - cached;
        self.send(Event::Prefill { done: done.saturating_sub(cached), total });
    }

    fn next(&mut self, logits: &mut [f32], tokens: &[u32]) -> Option<u32> {
        let (outcome, time) = (self.advance(logits, tokens), self.lap());
        match tokens.len() == self.summary.prompt_tokens {
            true => self.summary.prefill_time = time,
            false => self.summary.decode_time += time,
        }
        let finish = match outcome {
            Ok(token) => return Some(token),
            Err(finish) => finish,
        };
        let outputs = self.reply.finish(!matches!(finish, Finish::EndOfTurn));
        self.emit(outputs);
        self.summary.finish = match (finish, self.reply.stop()) {
            (_, Some(stop)) => Finish::StopString(stop.into()),
            (Finish::EndOfTurn, _) if self.calls > 0 => Finish::Calls,
            (finish, _) => finish,
        };
        None
    }
}
