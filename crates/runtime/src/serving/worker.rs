//! The loop on the engine's thread, which takes jobs and ticks the scheduler.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime};

use siskin_engine::{Result, Share};

use super::background::BackgroundPrefill;
use super::floor::Floor;
use super::model::{Job, LoadedModel};
use crate::{EmbeddingJob, Ending, Generation, Scheduler, Task};

/// How long the engine is idle before a background prefill starts. A program sends its next request
/// at once, and that is done sooner in one step than in two.
const BACKGROUND_DELAY: Duration = Duration::from_millis(300);
/// How long it then waits for other engines to evict weights.
const FLOOR_WAIT: Duration = Duration::from_millis(100);
/// How often it checks whether the model's files have changed, or the cache has been cleared.
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);

pub struct Worker {
    scheduler: Scheduler<Generation>,
    jobs: Receiver<Job>,
    model: Arc<LoadedModel>,
    background: BackgroundPrefill,
    floor: Floor,
    /// Requests for which other engines have the memory, the oldest first.
    unbooked: VecDeque<Request>,
    /// Those for which they are freeing it, each with the limit for the KV from then on.
    booked: Vec<(Request, u64)>,
}

enum Request {
    Generate(Vec<u32>, Box<Generation>),
    Embed(EmbeddingJob),
}

impl Request {
    /// The most that its sequence can grow to.
    fn tokens(&self) -> usize {
        match self {
            Self::Generate(tokens, generation) => {
                tokens.len().saturating_add(generation.max_tokens())
            }
            Self::Embed(_) => usize::MAX,
        }
    }

    fn is_abandoned(&self) -> bool {
        match self {
            Self::Generate(_, generation) => generation.is_abandoned(),
            Self::Embed(job) => job.reply.is_closed(),
        }
    }

    fn into_generation(self) -> Option<Generation> {
        if let Self::Generate(_, generation) = self { Some(*generation) } else { None }
    }
}

impl Worker {
    /// The model's jobs wait until [`Self::run`]. The scheduler must have this share.
    pub fn new(
        scheduler: Scheduler<Generation>,
        share: Arc<Share>,
        (model, jobs): (Arc<LoadedModel>, Receiver<Job>),
    ) -> Self {
        let waker = model.jobs.clone();
        share.set_waker(move || drop(waker.send(Job::Rebalance)));
        model.activity.lock().draw(scheduler.runner(), false);
        Self {
            floor: Floor::new(share, scheduler.runner()),
            scheduler,
            jobs,
            model,
            background: BackgroundPrefill::default(),
            unbooked: VecDeque::new(),
            booked: Vec::new(),
        }
    }

    /// Fills the expert cache, unless `goes_on` ends that early.
    pub fn warm(&mut self, goes_on: &dyn Fn() -> bool) -> Result<()> {
        self.rest();
        self.scheduler.warm(goes_on)
    }

    /// Runs jobs until [`Job::Stop`], and then saves the prefix cache. A change to the model's files
    /// ends it with an error.
    pub fn run(mut self) -> Result<()> {
        let outcome = self.run_jobs();
        let Self { mut scheduler, jobs, model, floor, unbooked, booked, .. } = self;
        floor.share.withdraw();
        let unsubmitted = unbooked.into_iter().chain(booked.into_iter().map(|it| it.0));
        let unsubmitted =
            unsubmitted.filter_map(|it| Some((it.into_generation()?, Ending::Abandoned)));
        for (generation, ending) in scheduler.abandon().into_iter().chain(unsubmitted) {
            let change = scheduler.guard().files.check().err();
            generation.end(change.map_or(ending, |error| Ending::Failed(Arc::new(error.into()))));
        }
        // This ends the requests that are still queued, which need not wait for the disk.
        drop(jobs);
        let outcome = outcome.and_then(|()| scheduler.persist());
        *model.scheduler_stats.lock() = scheduler.stats();
        outcome
    }

    fn run_jobs(&mut self) -> Result<()> {
        let (mut last_refresh, mut last_work) = (Instant::now(), Instant::now());
        loop {
            if last_refresh.elapsed() >= REFRESH_INTERVAL {
                last_refresh = Instant::now();
                self.refresh()?;
                if self.scheduler.is_idle() && self.model.health.lock().needs_probe() {
                    self.background.enqueue_probe();
                }
            }
            self.admit()?;
            let is_idle = self.scheduler.is_idle();
            let is_waiting = !self.unbooked.is_empty() || !self.booked.is_empty();
            let timeout = if is_idle {
                match self.background.has_work() && !is_waiting {
                    true => BACKGROUND_DELAY.saturating_sub(last_work.elapsed()),
                    false => REFRESH_INTERVAL,
                }
            } else {
                last_work = Instant::now();
                Duration::ZERO
            };
            self.model.activity.lock().draw(self.scheduler.runner(), !is_idle);
            match self.jobs.recv_timeout(timeout.min(self.scheduler.until_rebalance())) {
                Ok(Job::Generate(tokens, generation)) => {
                    self.background.yield_to(&tokens);
                    self.unbooked.push_back(Request::Generate(tokens, generation));
                }
                Ok(Job::Embed(job)) => self.unbooked.push_back(Request::Embed(job)),
                Ok(Job::Refresh(_done)) => self.refresh()?,
                Ok(Job::Rebalance) => {}
                Ok(Job::Stop) | Err(RecvTimeoutError::Disconnected) => return Ok(()),
                Err(_) if !is_idle => self.tick(),
                Err(_) if is_waiting || last_work.elapsed() < BACKGROUND_DELAY => {}
                Err(_) => {
                    self.prefill_in_background();
                    last_work = Instant::now();
                }
            }
        }
    }

    /// Submits the requests for which there is memory. Every change in the ledger that could let
    /// one in wakes the worker.
    fn admit(&mut self) -> Result<()> {
        if self.scheduler.is_idle() && self.booked.is_empty() {
            // This lets the ledger wake it again, and so comes before any look at it.
            self.scheduler.rebalance_idle();
            self.rest();
        } else if self.unbooked.is_empty() && self.booked.is_empty() {
            return Ok(());
        }
        self.scheduler.rebalance_idle();
        while let Some(request) = self.unbooked.pop_front() {
            if request.is_abandoned() {
                if let Some(generation) = request.into_generation() {
                    generation.end(Ending::Abandoned);
                }
                if self.unbooked.is_empty() {
                    self.floor.share.withdraw();
                }
                continue;
            }
            let most = request.tokens();
            let Some(kv_limit) = self.floor.claim(self.scheduler.runner(), most, true) else {
                self.unbooked.push_front(request);
                break;
            };
            self.booked.push((request, kv_limit));
            self.scheduler.rebalance_idle();
        }
        if self.booked.is_empty() || !self.floor.share.has_floor() {
            return Ok(());
        }
        // They are submitted even after a failure, so that their clients get the error.
        let refreshed = self.refresh();
        for (request, kv_limit) in self.booked.drain(..) {
            self.scheduler.limit_kv(kv_limit);
            match request {
                Request::Generate(tokens, generation) => self.scheduler.submit(tokens, *generation),
                Request::Embed(job) => self.scheduler.submit_embedding(job),
            }
        }
        refreshed
    }

    fn rest(&mut self) {
        if let Err(error) = self.floor.rest(&mut self.scheduler) {
            tracing::warn!(
                "cannot put the cached prompts of {} aside: {error}",
                self.model.served.name
            );
        }
    }

    /// It never waits for memory, and so never takes another model's cached prompts.
    fn prefill_in_background(&mut self) {
        let Some(tokens) = self.background.next_length() else { return };
        let kv_limit = self.floor.claim(self.scheduler.runner(), tokens + 1, false);
        self.scheduler.rebalance_idle();
        let start = Instant::now();
        while kv_limit.is_some() && !self.floor.share.has_floor() && start.elapsed() < FLOOR_WAIT {
            std::thread::sleep(FLOOR_WAIT / 20);
            self.scheduler.rebalance_idle();
        }
        match kv_limit.filter(|_| self.floor.share.has_floor()) {
            Some(kv_limit) => {
                self.scheduler.limit_kv(kv_limit);
                self.background.start(&self.model.served.preparer, &mut self.scheduler);
            }
            None => self.background = BackgroundPrefill::default(),
        }
    }

    /// Only a change of the files is an error. The next request fails for any other.
    fn refresh(&mut self) -> Result<()> {
        match self.scheduler.refresh(SystemTime::now()) {
            Err(error) if error.is_change() => return Err(error),
            Ok(false) => {}
            Ok(true) | Err(_) => self.background = BackgroundPrefill::default(),
        }
        self.model.scheduler_stats.lock().cache = self.scheduler.stats().cache;
        Ok(())
    }

    fn tick(&mut self) {
        let (start, traffic_before) = (Instant::now(), self.scheduler.runner().statistics());
        let (decoded_before, was_erasing) =
            (self.scheduler.stats().decoded, self.scheduler.is_erasing());
        let ended = self.scheduler.tick();
        let (stats, traffic) = (self.scheduler.stats(), self.scheduler.runner().statistics());

        let (model, decoded) = (&self.model, stats.decoded - decoded_before);
        model.activity.lock().record(start.elapsed(), decoded, traffic.since(&traffic_before));
        model.health.lock().record(decoded, ended.iter().map(|(_, ending)| ending));
        *model.traffic.lock() = Some(traffic);
        let published = std::mem::replace(&mut *model.scheduler_stats.lock(), stats);
        if stats.cache.failures > published.cache.failures {
            tracing::warn!("a file of the prompt cache was damaged, gone or could not be written");
        }

        for (generation, ending) in ended {
            if generation.is_background {
                self.background.end();
            } else {
                self.end(generation, ending, stats.waiting == 0 && !was_erasing);
            }
        }
    }

    /// Ends a client's request, and queues a background prefill of its next turn if that is allowed.
    fn end(&mut self, generation: Generation, ending: Ending, may_prefill: bool) {
        // Its step may be paused for a retry, and must not be pushed out.
        if matches!(ending, Ending::Abandoned) {
            self.background = BackgroundPrefill::default();
        }
        // The conversation must be rendered again, which is left out if memory is short.
        let bytes = self.model.served.preparer.preparation_bytes(generation.size());
        let mut memory = self.scheduler.ledger().reservation();
        let prefills = may_prefill
            && !generation.is_private()
            && matches!(ending, Ending::Done)
            && self.scheduler.reserve(&mut memory, bytes).is_ok();
        let chat = prefills.then(|| generation.conversation()).flatten();
        generation.end(ending);
        if prefills {
            self.background.enqueue(chat.as_ref(), &self.model.served.preparer, &self.scheduler);
        }
    }
}
