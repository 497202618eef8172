//! Runs many requests on one engine, with continuous batching.
//!
//! A request waits for a *slot*, which is one of the engine's sequences. A slot keeps its keys and
//! values when its request ends, and they go to the prefix cache only if they would be lost.
//!
//! The request alone decides its logits. Where a back end's phases round differently, a prompt's
//! positions are therefore always prefilled, and an answer's always decoded.

mod admission;
mod checkpoints;
mod decode;
mod embedding;
mod erasure;
mod eviction;
mod images;
mod reclaim;
mod scoring;
mod steps;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::SystemTime;

use siskin_engine::{Error, Profile, Runner, Share, Shortage, Shortlist};
use siskin_image::Image;
use siskin_model::Embedder;

use self::embedding::Embedding;
pub use self::embedding::EmbeddingJob;
use self::images::Images;
pub use self::reclaim::MemoryPressure;
use self::steps::{Lane, Prefill, TimeSlice};
use crate::prefix_cache::{CacheGuard, CacheStats, PrefixCache};
use crate::{ImageEncoder, Speculator};

/// A request, as the scheduler sees it.
pub trait Task {
    /// Whether nobody waits for it any more.
    fn is_abandoned(&self) -> bool;

    /// Whether nothing of it may be cached.
    fn is_private(&self) -> bool {
        false
    }

    /// Those whose tokens its prompt has, in their order.
    fn images(&self) -> &[Image] {
        &[]
    }

    /// Whether a token ends a message. Later prompts tend to diverge from this one just there.
    fn ends_message(&self, token: u32) -> bool;

    /// Called when it first gets a slot.
    fn begin(&mut self, reuse: Reuse);

    /// Reports prefill progress in tokens, with the reused ones.
    fn progress(&mut self, done: usize);

    /// The first position of its prompt whose logits it still wants for [`Self::score`], if any. From
    /// there on nothing is reused, since the cache has no logits.
    fn first_unscored(&self) -> Option<usize> {
        None
    }

    /// Takes that position's logits, and the prompt's token that follows it.
    fn score(&mut self, _logits: &[f32], _token: u32) {
        unreachable!("it wants none")
    }

    /// Samples the token that follows `tokens`, or ends the request. It must end it before `tokens`
    /// outgrows the context.
    fn next(&mut self, logits: &mut [f32], tokens: &[u32]) -> Option<u32>;

    /// Whether [`Self::next_from_shortlist`] can take the place of [`Self::next`], for all its tokens.
    fn takes_shortlists(&self) -> bool {
        false
    }

    fn next_from_shortlist(&mut self, _shortlist: &Shortlist, _tokens: &[u32]) -> Option<u32> {
        unreachable!("it takes none")
    }
}

/// How much of a request's prompt was cached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reuse {
    /// The tokens that need no computing.
    pub tokens: usize,
    /// The length of the longest cached prefix, which exceeds `tokens` if no checkpoint is near.
    pub matched: usize,
    pub from_disk: bool,
    /// The progress, in tokens, of an unfinished step that it took over.
    pub resumed: usize,
}

#[derive(Clone, Debug)]
pub enum Ending {
    Done,
    Abandoned,
    Failed(Arc<Error>),
    /// For one of its images.
    OutOfMemory(Shortage),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct SchedulerStats {
    pub waiting: usize,
    pub running: usize,
    /// The tokens sampled so far, without each request's first.
    pub decoded: u64,
    /// The drafted tokens that steps have verified, and those of them that were right.
    pub drafted: u64,
    pub accepted: u64,
    pub cache: CacheStats,
}

struct RequestState<T> {
    task: T,
    /// The prompt's, and those generated since.
    tokens: Vec<u32>,
    prompt_len: usize,
    /// Its place in the order of arrival.
    arrival: u64,
    has_started: bool,
    /// The tokens before this are prefilled or reused, and the others decoded.
    prefill_end: usize,
    images: Images,
    /// The most that has been reported.
    progress: usize,
}

impl<T: Task> RequestState<T> {
    fn prefilled(&self) -> &[u32] {
        &self.tokens[..self.prefill_end]
    }

    /// Until its answer has begun.
    fn report_progress(&mut self, done: usize) {
        if self.tokens.len() == self.prompt_len {
            self.progress = self.progress.max(done);
            self.task.progress(self.progress);
        }
    }

    /// The last token runs even if it is cached, because its logits are needed.
    fn reusable(&self) -> &[u32] {
        let needed = self.task.first_unscored().unwrap_or(self.tokens.len() - 1);
        &self.tokens[..self.prefill_end.min(needed)]
    }
}

struct Slot<T> {
    request: Option<RequestState<T>>,
    last_used: SystemTime,
    /// Where the last message of its latest prompt ends.
    message_end: usize,
    /// The lengths to save before the sequence grows too long to be truncated to them, ascending.
    checkpoints: Vec<usize>,
    /// The longest checkpoint that has been saved.
    last_checkpoint: usize,
    /// Nothing of it is saved, and it is emptied as soon as it is free.
    to_erase: bool,
}

pub struct Scheduler<T> {
    runner: Box<dyn Runner>,
    share: Arc<Share>,
    /// The part of the plan's KV capacity that other engines leave it.
    kv_limit: u64,
    pressure: Option<MemoryPressure>,
    /// Without it, a request can still continue what a slot holds.
    cache: Option<PrefixCache>,
    /// If not, every prompt is computed whole.
    reuse_enabled: bool,
    slots: Vec<Slot<T>>,
    waiting: VecDeque<RequestState<T>>,
    arrivals: u64,
    /// The arrival number of the first request since the cache was cleared.
    first_kept: u64,
    guard: CacheGuard,
    speculator: Option<Speculator>,
    image_encoder: Option<ImageEncoder>,
    current_image: Option<images::Current>,
    /// With the width of its rows.
    embedder: Option<(Embedder, usize)>,
    embeddings: VecDeque<Embedding>,
    decoded: u64,
    drafted: u64,
    accepted: u64,
    /// The unfinished step of each prefill lane.
    prefills: [Option<Prefill>; Lane::PREFILLS.len()],
    slice: TimeSlice,
    ended: Vec<(T, Ending)>,
}

impl<T: Task> Scheduler<T> {
    pub fn new(runner: Box<dyn Runner>) -> Self {
        let slot = |_| Slot {
            request: None,
            last_used: SystemTime::UNIX_EPOCH,
            message_end: 0,
            checkpoints: Vec::new(),
            last_checkpoint: 0,
            to_erase: false,
        };
        let share = Share::alone(runner.plan().working_bytes, runner.plan().reclaimable_bytes);
        Self {
            share: share.into(),
            kv_limit: u64::MAX,
            pressure: None,
            slots: (0..runner.plan().sequences).map(slot).collect(),
            runner,
            cache: None,
            reuse_enabled: true,
            waiting: VecDeque::new(),
            arrivals: 0,
            first_kept: 0,
            guard: CacheGuard::default(),
            speculator: None,
            image_encoder: None,
            current_image: None,
            embedder: None,
            embeddings: VecDeque::new(),
            decoded: 0,
            drafted: 0,
            accepted: 0,
            prefills: [None, None],
            slice: TimeSlice::default(),
            ended: Vec::new(),
        }
    }

    /// With none, every prompt is computed whole.
    pub fn with_cache(self, cache: Option<PrefixCache>) -> Self {
        Self { reuse_enabled: cache.is_some(), cache, ..self }
    }

    pub fn runner(&self) -> &dyn Runner {
        &*self.runner
    }

    /// For running steps directly, while there is no request.
    pub fn runner_mut(&mut self) -> &mut dyn Runner {
        self.cancel_prefills();
        for slot in &mut self.slots {
            slot.checkpoints.clear();
        }
        &mut *self.runner
    }

    /// Where the engine's time has gone since the last call.
    pub fn take_profile(&mut self) -> Profile {
        self.runner.take_profile()
    }

    /// The prompt must have one token at least, and fit the context and the vocabulary.
    pub fn submit(&mut self, tokens: Vec<u32>, task: T) {
        let prompt_len = tokens.len();
        let request = RequestState {
            images: Images::new(self.image_encoder.as_ref(), task.images(), &tokens),
            progress: 0,
            task,
            tokens,
            prompt_len,
            arrival: self.arrivals,
            has_started: false,
            prefill_end: prompt_len,
        };
        self.waiting.push_back(request);
        self.arrivals += 1;
    }

    /// Sends the youngest request that is between two steps back to wait, and tells whether there
    /// was one. Its slot can then be emptied.
    pub fn preempt(&mut self) -> bool {
        let movable = self.running().filter(|&(index, _)| self.in_step(index).is_none());
        let Some((index, _)) = movable.max_by_key(|(_, request)| request.arrival) else {
            return false;
        };
        let mut request = self.slots[index].request.take().expect("the slot is taken");
        // Otherwise its answer so far must be decoded again, which is slower.
        if self.runner.phases_agree() {
            request.prefill_end = request.tokens.len();
        }
        self.slots[index].last_used = SystemTime::now();
        self.waiting.push_front(request);
        true
    }

    pub fn stats(&self) -> SchedulerStats {
        SchedulerStats {
            waiting: self.waiting.len(),
            running: self.running().count() + self.embeddings.len(),
            decoded: self.decoded,
            drafted: self.drafted,
            accepted: self.accepted,
            cache: self.cache.as_ref().map(PrefixCache::stats).unwrap_or_default(),
        }
    }

    /// The longest prefix of these tokens that any slot holds. `None` if reuse is off.
    pub fn longest_match(&self, tokens: &[u32]) -> Option<usize> {
        let shared =
            (0..self.slots.len()).map(|index| self.runner.sequence(index).common_prefix(tokens));
        self.reuse_enabled.then(|| shared.fold(0, usize::max))
    }

    /// The latest prompt with its answer, if that answer must be prefilled before it can be reused.
    pub fn needs_prefill(&self) -> Option<&[u32]> {
        let idle = (0..self.slots.len()).filter(|&index| self.slots[index].request.is_none());
        let sequence = self.runner.sequence(idle.max_by_key(|&index| self.slots[index].last_used)?);
        (sequence.reusable().len() < sequence.tokens.len()).then_some(&sequence.tokens)
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running().next().is_none() && self.embeddings.is_empty()
    }

    /// Runs a layer of a prefill, or a token of every request that decodes. Returns the requests
    /// that have ended.
    pub fn tick(&mut self) -> Vec<(T, Ending)> {
        self.end_all(Ending::Abandoned, T::is_abandoned);
        self.drop_unwanted_image();
        self.step_embedding();
        if let Err(error) = self.try_tick() {
            // Any step may be left half done, and the error does not say whose it was, so all fail.
            let ending = Ending::Failed(Arc::new(error));
            self.cancel_prefills();
            for index in Vec::from_iter(self.running().map(|(index, _)| index)) {
                self.end(index, ending.clone());
                let _ = self.clear(index);
            }
        }
        self.drop_unwanted_image();
        std::mem::take(&mut self.ended)
    }

    fn try_tick(&mut self) -> siskin_engine::Result<()> {
        self.erase()?;
        self.rebalance()?;
        self.admit()?;
        self.step()?;
        self.erase()
    }

    /// Gives up every request.
    pub fn abandon(&mut self) -> Vec<(T, Ending)> {
        self.end_all(Ending::Abandoned, |_| true);
        self.embeddings.clear();
        self.current_image = None;
        std::mem::take(&mut self.ended)
    }

    fn end_all(&mut self, ending: Ending, which: impl Fn(&T) -> bool) {
        for index in 0..self.slots.len() {
            if self.slots[index].request.as_ref().is_some_and(|request| which(&request.task)) {
                self.end(index, ending.clone());
            }
        }
        while let Some(at) = self.waiting.iter().position(|request| which(&request.task)) {
            let request = self.waiting.remove(at).expect("it was just found");
            self.ended.push((request.task, ending.clone()));
        }
    }

    fn end(&mut self, index: usize, ending: Ending) {
        let slot = &mut self.slots[index];
        slot.last_used = SystemTime::now();
        if let Some(request) = slot.request.take() {
            self.ended.push((request.task, ending));
        }
    }

    /// The running requests, each with its slot's index.
    fn running(&self) -> impl Iterator<Item = (usize, &RequestState<T>)> {
        self.slots
            .iter()
            .enumerate()
            .filter_map(|(index, slot)| Some((index, slot.request.as_ref()?)))
    }

    fn request(&self, index: usize) -> &RequestState<T> {
        self.slots[index].request.as_ref().expect("the slot is taken")
    }

    fn request_mut(&mut self, index: usize) -> &mut RequestState<T> {
        self.slots[index].request.as_mut().expect("the slot is taken")
    }
}
