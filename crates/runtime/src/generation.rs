//! One request's answer: turns logits into tokens, and tokens into events.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use siskin_engine::{Reservation, Shortage, Shortlist, is_image};
use siskin_image::Image;
use siskin_text::{Chat, Constraint, Message, Output, Reply, Text};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::echo::Echo;
use crate::logprobs::Logprobs;
use crate::memory::{Needs, RequestMemory};
use crate::{
    Ending, Event, Events, Finish, InputSize, Preparer, Prompt, Request, Reuse, Sampler,
    SharedReservation, Summary, Task, share_reservation,
};

type Observer = Box<dyn FnOnce(&Summary) + Send>;

enum Logits<'a> {
    All(&'a mut [f32]),
    Short(&'a Shortlist),
}

pub struct Generation {
    /// Whether the worker submitted it by itself, and no client waits for it.
    pub(crate) is_background: bool,
    observer: Option<Observer>,
    text: Arc<Text>,
    context: usize,
    request: Request,
    /// In the prompt's order.
    pub(crate) images: Vec<Image>,
    sampler: Sampler,
    constraint: Option<Constraint>,
    reply: Reply,
    logprobs: Logprobs,
    /// Until the prompt has been repeated.
    echo: Option<Echo>,
    /// The latest that was chosen.
    token: Option<u32>,
    /// What is left of the tokens that end the reasoning once its budget is spent.
    closing_tokens: Option<VecDeque<u32>>,
    /// A benchmark's tokens, which replace the sampled ones.
    forced_tokens: VecDeque<u32>,
    answer: String,
    calls: usize,
    has_reasoned: bool,
    summary: Summary,
    /// When the stretch of time that is not yet in the summary began.
    lap: Instant,
    events: UnboundedSender<Event>,
    pub(crate) memory: Option<RequestMemory>,
}

impl Generation {
    pub(crate) fn new(
        preparer: &Preparer,
        request: Request,
        prompt: &[u32],
        reply: Reply,
        constraint: Option<Constraint>,
    ) -> (Self, Events) {
        let (events, receiver) = unbounded_channel();
        let seed = request.sampling.seed.unwrap_or_else(|| fastrand::u64(..));
        let generation = Self {
            is_background: false,
            observer: None,
            text: preparer.text.clone(),
            context: preparer.context,
            sampler: Sampler::new(request.sampling.resolve(preparer.text.sampling), seed),
            echo: request.echoes.then(|| Echo::new(&preparer.text, &request.prompt, prompt)),
            token: None,
            request,
            images: Vec::new(),
            constraint,
            reply,
            logprobs: Logprobs::default(),
            closing_tokens: None,
            forced_tokens: VecDeque::new(),
            answer: String::new(),
            calls: 0,
            has_reasoned: false,
            summary: Summary { prompt_tokens: prompt.len(), ..Summary::default() },
            lap: Instant::now(),
            events,
            memory: None,
        };
        (generation, receiver)
    }

    /// As [`share_reservation`], for a request with one answer.
    pub fn attach_reservation(
        &mut self,
        reservation: Reservation,
        size: InputSize,
        other_bytes: u64,
    ) -> Result<SharedReservation, Shortage> {
        share_reservation([(self, size)], reservation, other_bytes)
    }

    /// What it takes from now until its answer has begun, if its input has this size.
    pub fn expected_bytes(&self, size: InputSize) -> u64 {
        self.needs(size).total()
    }

    pub(crate) fn needs(&self, size: InputSize) -> Needs {
        let lengths = [self.summary.prompt_tokens, self.context];
        Needs::new(size, &self.request, lengths, self.echo.as_ref(), self.grammar_bytes())
    }

    /// For benchmarks: each token is sampled as usual, and then replaced by the next of these. A stop
    /// token among them does not end the answer.
    pub fn force_tokens(&mut self, tokens: Vec<u32>) {
        self.forced_tokens = tokens.into();
    }

    pub(crate) fn max_tokens(&self) -> usize {
        self.request.max_tokens.unwrap_or(usize::MAX)
    }

    /// The size of its request, with the answer so far.
    pub fn size(&self) -> InputSize {
        let request = self.memory.as_ref().map(|memory| memory.size).unwrap_or_default();
        InputSize { text: request.text + self.answer.len() as u64, ..request }
    }

    fn grammar_bytes(&self) -> u64 {
        self.constraint.as_ref().map_or(0, Constraint::bytes)
    }

    /// The conversation with its answer, if it is now the user's turn.
    pub fn conversation(&self) -> Option<Chat> {
        let Prompt::Chat(chat) = &self.request.prompt else { return None };
        let is_answered = matches!(
            self.summary.finish,
            Finish::EndOfTurn | Finish::StopString(_) | Finish::MaxTokens
        );
        (is_answered && !self.answer.is_empty() && self.request.earlier_tokens.is_empty()).then(
            || {
                let mut chat = chat.clone();
                let opening = chat.opening.take().unwrap_or_default().content;
                chat.messages.push(Message::new("assistant", opening + &self.answer));
                chat
            },
        )
    }

    /// Has `observer` called with the summary, just before that is sent as the last event.
    pub fn on_end(&mut self, observer: impl FnOnce(&Summary) + Send + 'static) {
        self.observer = Some(Box::new(observer));
    }

    /// Sends the summary as the last event, and returns it.
    pub fn end(mut self, ending: Ending) -> Summary {
        match ending {
            Ending::Failed(error) => self.summary.finish = Finish::Failed(error),
            Ending::OutOfMemory(shortage) => self.summary.finish = Finish::OutOfMemory(shortage),
            Ending::Done | Ending::Abandoned => {}
        }
        if let Some(observer) = self.observer {
            observer(&self.summary);
        }
        let _ = self.events.send(Event::Ended(self.summary.clone()));
        self.summary
    }

    fn step(&mut self, logits: Logits, tokens: &[u32]) -> Option<u32> {
        if self.echo.take().is_some() {
            let prompt = Echo::text(&self.text, &self.request.prompt, tokens);
            self.send(Event::Output(Output::Answer(prompt)));
        }
        self.token = None;
        let outcome = self.advance(logits, tokens);
        let time = self.lap();
        if tokens.len() == self.summary.prompt_tokens {
            self.summary.prefill_time = time;
        } else {
            self.summary.decode_time += time;
        }
        let finish = match outcome {
            Ok(token) => return Some(token),
            Err(finish) => finish,
        };
        let outputs = self.reply.finish(!matches!(finish, Finish::EndOfTurn));
        self.emit(outputs);
        for token in self.logprobs.release(0) {
            self.send(token);
        }
        if self.request.returns_tokens {
            let text = tokens.iter().copied().filter(|&token| !is_image(token));
            self.summary.tokens = text.chain(self.token).collect();
        }
        self.summary.finish = match (finish, self.reply.stop()) {
            (_, Some(stop)) => Finish::StopString(stop.into()),
            (Finish::EndOfTurn, _) if self.calls > 0 => Finish::Calls,
            (finish, _) => finish,
        };
        None
    }

    /// Returns the token to go on from, or why the answer has ended.
    fn advance(&mut self, logits: Logits, tokens: &[u32]) -> Result<u32, Finish> {
        let max_tokens = self.request.max_tokens.unwrap_or(usize::MAX);
        if max_tokens == 0 {
            return Err(Finish::MaxTokens);
        }
        let grammar_bytes = self.grammar_bytes();
        if let Some(memory) = &mut self.memory {
            if self.request.returns_tokens {
                memory.count_returned_token();
            }
            memory.cover(grammar_bytes).map_err(Finish::OutOfMemory)?;
        }
        let unenforceable = |error: siskin_text::Error| Finish::Unenforceable(error.to_string());
        let original = match (&logits, self.request.logprobs) {
            (Logits::All(logits), Some(count)) => Some((logits.to_vec(), count)),
            _ => None,
        };
        let token = match (self.next_closing_token(tokens).map_err(unenforceable)?, logits) {
            (Some(token), _) => token,
            (None, Logits::All(logits)) => self.choose(logits, tokens).map_err(unenforceable)?,
            (None, Logits::Short(shortlist)) => self.sampler.sample_shortlist(shortlist),
        };
        self.summary.generated_tokens += 1;
        let forced = self.forced_tokens.pop_front();
        let token = *self.token.insert(forced.unwrap_or(token));
        if forced.is_none() && self.stop_tokens().any(|stop| stop == token) {
            // Evaluations ask for one token, and take all but the last entry for the prompt's.
            if let Some((logits, count)) = original.filter(|_| self.request.echoes) {
                self.logprobs.push(&self.text, &logits, token, count);
            }
            return Err(Finish::EndOfTurn);
        }
        if let Some(constraint) = &mut self.constraint {
            constraint.accept(token).map_err(unenforceable)?;
        }

        let outputs = self.reply.push(token);
        self.summary.reasoning_tokens += usize::from(self.reply.was_reasoning());
        if let Some((logits, count)) = original
            && self.reply.was_answering()
        {
            self.logprobs.push(&self.text, &logits, token, count);
        }
        self.emit(outputs);
        match self.reply.stop() {
            Some(stop) => Err(Finish::StopString(stop.into())),
            None if self.calls > 0 && !self.request.parallel_calls => Err(Finish::EndOfTurn),
            None if self.summary.generated_tokens == max_tokens => Err(Finish::MaxTokens),
            None if self.ends_line_in_overtime(token) => Err(Finish::MaxTokens),
            None if tokens.len() == self.context => Err(Finish::ContextFull),
            None => Ok(token),
        }
    }

    fn ends_line_in_overtime(&self, token: u32) -> bool {
        self.request.max_decode_time.is_some_and(|limit| self.summary.decode_time > limit)
            && self.text.tokenizer.bytes(token).contains(&b'\n')
    }

    fn stop_tokens(&self) -> impl Iterator<Item = u32> {
        self.text.stop_tokens.iter().chain(&self.request.stop_tokens).copied()
    }

    /// The next of the tokens that close the reasoning, once its budget is spent.
    fn next_closing_token(&mut self, tokens: &[u32]) -> siskin_text::Result<Option<u32>> {
        if let Some(token) = self.closing_tokens.as_mut().and_then(VecDeque::pop_front) {
            return Ok(Some(token));
        }
        let budget = self.request.reasoning_budget.unwrap_or(usize::MAX);
        let ends_character = |&last: &u32| str::from_utf8(&self.text.tokenizer.bytes(last)).is_ok();
        if self.summary.reasoning_tokens < budget
            || !self.reply.is_reasoning()
            || !tokens.last().is_some_and(ends_character)
        {
            return Ok(None);
        }
        // A model that reasons again after the first time must answer.
        let has_tools =
            matches!(&self.request.prompt, Prompt::Chat(chat) if !chat.tools.is_empty());
        let closing = self.text.end_of_reasoning(has_tools && self.closing_tokens.is_none())?;
        Ok(self.closing_tokens.insert(closing.into()).pop_front())
    }

    fn choose(&mut self, logits: &mut [f32], tokens: &[u32]) -> siskin_text::Result<u32> {
        let sampling = &self.request.sampling;
        let start = tokens.len().saturating_sub(sampling.penalty_window.unwrap_or(usize::MAX));
        let prompt = self.summary.prompt_tokens.saturating_sub(start);
        self.sampler.penalise(logits, &tokens[start..], prompt);
        for &(token, bias) in &sampling.biases {
            logits[token as usize] += bias;
        }
        if self.summary.generated_tokens < self.request.min_tokens {
            // Not infinity, so that a grammar that allows nothing else can still end.
            for stop in self.stop_tokens() {
                if let Some(logit) = logits.get_mut(stop as usize) {
                    *logit = f32::MIN;
                }
            }
        }
        match &mut self.constraint {
            Some(constraint) => constraint.draw(logits, |logits| self.sampler.sample(logits)),
            None => Ok(self.sampler.sample(logits)),
        }
    }

    fn emit(&mut self, outputs: Vec<Output>) {
        let withheld = match self.reply.stop() {
            Some(_) => {
                self.logprobs.cut(self.reply.withheld());
                0
            }
            None => self.reply.withheld(),
        };
        for token in self.logprobs.release(withheld) {
            self.send(token);
        }
        for mut output in outputs {
            if self.request.hides_reasoning
                && let Output::Reasoning(text) = &mut output
            {
                text.clear();
                if std::mem::replace(&mut self.has_reasoned, true) {
                    continue;
                }
            }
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

    fn send(&mut self, event: Event) {
        if let Some(memory) = &mut self.memory {
            memory.count(&event);
        }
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

    fn is_private(&self) -> bool {
        self.request.is_private
    }

    fn images(&self) -> &[Image] {
        &self.images
    }

    fn ends_message(&self, token: u32) -> bool {
        self.text.ends_message(token)
    }

    fn begin(&mut self, reuse: Reuse) {
        self.summary.reuse = reuse;
        self.summary.wait_time = self.lap();
        let prompt_tokens = self.summary.prompt_tokens;
        self.send(Event::Begun { prompt_tokens, cached_tokens: reuse.tokens });
        if let (Some(echo), Some(_)) = (&mut self.echo, self.request.logprobs) {
            let (token, likeliest) = echo.first(&self.text);
            self.send(Event::Token(token, likeliest));
        }
    }

    fn progress(&mut self, done: usize) {
        let cached = self.summary.reuse.tokens;
        let total = self.summary.prompt_tokens - cached;
        self.send(Event::Prefill { done: done.saturating_sub(cached), total });
    }

    fn first_unscored(&self) -> Option<usize> {
        let echo = self.request.logprobs.and(self.echo.as_ref())?;
        let next = echo.reported.max(1);
        (next < self.summary.prompt_tokens).then_some(next - 1)
    }

    fn score(&mut self, logits: &[f32], token: u32) {
        let (echo, count) =
            self.echo.as_mut().zip(self.request.logprobs).expect("it asked for this");
        let (token, likeliest) = echo.next(&self.text, logits, token, count);
        self.send(Event::Token(token, likeliest));
    }

    fn next(&mut self, logits: &mut [f32], tokens: &[u32]) -> Option<u32> {
        self.step(Logits::All(logits), tokens)
    }

    fn takes_shortlists(&self) -> bool {
        let Request { logprobs, min_tokens, sampling, .. } = &self.request;
        let is_plain = logprobs.is_none() && *min_tokens == 0 && sampling.biases.is_empty();
        is_plain && self.constraint.is_none() && self.sampler.takes_shortlists()
    }

    fn next_from_shortlist(&mut self, shortlist: &Shortlist, tokens: &[u32]) -> Option<u32> {
        self.step(Logits::Short(shortlist), tokens)
    }
}
