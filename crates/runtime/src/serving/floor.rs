//! Keeps an engine's floor in the ledger in step with its requests.
//!
//! A plan allows its requests a whole context and more. Beside other models an engine claims only
//! what the requests that it has could take, so that a short one displaces little.

use std::sync::Arc;

use siskin_engine::{Result, Runner, Share};

use crate::{Generation, Scheduler};

/// Scratch is sized in multiples of this many rows.
const ROW_STEP: usize = 64;
/// A request's own sequence, and what it may move to the prefix cache or save as checkpoints.
const KV_COPIES: u64 = 3;

/// What some requests can grow to.
#[derive(Clone, Copy, Default)]
struct Load {
    tokens: usize,
    kv_bytes: u64,
}

pub struct Floor {
    pub share: Arc<Share>,
    /// What the engine has while it decodes, which its least counts.
    least_scratch: u64,
    /// What it had cached when it was last idle.
    resting: Cached,
    /// The requests since then.
    load: Load,
}

#[derive(Clone, Copy, Default)]
struct Cached {
    kv_bytes: u64,
    /// A prefill that was abandoned leaves it large.
    scratch_bytes: u64,
}

impl Floor {
    /// For an engine that has run nothing yet.
    pub fn new(share: Arc<Share>, runner: &dyn Runner) -> Self {
        let least_scratch = runner.usage().scratch;
        Self { share, least_scratch, resting: Cached::default(), load: Load::default() }
    }

    /// Claims the memory for one more request of up to this many tokens. If it is booked, returns
    /// the limit for the scheduler's KV, which holds once the share has its floor.
    pub fn claim(&mut self, runner: &dyn Runner, tokens: usize, waits: bool) -> Option<u64> {
        let (demand, plan) = (self.share.demand(), runner.plan());
        let tokens = tokens.min(plan.context);
        let load = Load {
            tokens: self.load.tokens + tokens,
            kv_bytes: self.load.kv_bytes + KV_COPIES * runner.sequence_bytes(tokens),
        };
        let kv_bytes = runner.kv_capacity().min(self.resting.kv_bytes + load.kv_bytes);
        let most_scratch = (demand.busy - demand.least).saturating_sub(runner.kv_capacity());
        let rows = load.tokens.next_multiple_of(ROW_STEP).min(plan.chunk);
        let scratch =
            self.resting.scratch_bytes.max(most_scratch * rows as u64 / plan.chunk as u64);
        let floor = demand.least + kv_bytes + scratch;
        let (floor, kv_limit) = match floor >= demand.busy || self.share.is_alone() {
            true => (demand.busy, u64::MAX),
            false => (floor, kv_bytes),
        };
        let is_booked = if waits { self.share.claim(floor) } else { self.share.try_claim(floor) };
        is_booked.then(|| {
            self.load = load;
            kv_limit
        })
    }

    /// For a scheduler that is idle. It gives up its cached prompts if another engine waits for them.
    pub fn rest(&mut self, scheduler: &mut Scheduler<Generation>) -> Result<()> {
        self.measure(scheduler);
        if !self.share.must_release() {
            return Ok(());
        }
        let mut outcome = scheduler.release();
        if self.resting.scratch_bytes > 0 {
            outcome = outcome.and_then(|()| scheduler.shrink_scratch());
        }
        self.measure(scheduler);
        self.share.rest(0);
        outcome
    }

    fn measure(&mut self, scheduler: &mut Scheduler<Generation>) {
        let (usage, demand) = (scheduler.runner().usage(), self.share.demand());
        let scratch_bytes = usage.scratch.saturating_sub(self.least_scratch);
        (self.resting, self.load) = (Cached { kv_bytes: usage.kv, scratch_bytes }, Load::default());
        // A GPU's floor is always that of a busy one.
        if demand.least < demand.busy {
            scheduler.limit_kv(usage.kv);
        }
        self.share.rest(usage.kv + scratch_bytes);
    }
}
