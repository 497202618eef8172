//! Evicts weights to free memory for the ledger's reservations, other engines and other programs.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use siskin_engine::{InputSpan, Ledger, Phase, Reservation, Result, Share, Shortage};

use super::{Scheduler, Task};

/// Another program is taken to fill memory no faster than this.
const BYTES_PER_SECOND: f64 = 8e9;
/// The shortest and the longest time between two looks at the system's memory.
const MIN_INTERVAL: Duration = Duration::from_millis(10);
const MAX_INTERVAL: Duration = Duration::from_millis(500);

/// Watches the memory that the system has left.
pub struct MemoryPressure {
    available: Box<dyn FnMut() -> u64 + Send>,
    /// What should stay available.
    margin: u64,
    due: Instant,
}

impl MemoryPressure {
    pub fn new(margin: u64, available: impl FnMut() -> u64 + Send + 'static) -> Self {
        Self { available: Box::new(available), margin, due: Instant::now() }
    }

    /// The bytes available beyond the margin, if it is time to look.
    fn surplus(&mut self) -> Option<i64> {
        let now = Instant::now();
        if now < self.due {
            return None;
        }
        let available = (self.available)();
        let exhaustion = Duration::from_secs_f64(available as f64 / BYTES_PER_SECOND);
        self.due = now + exhaustion.clamp(MIN_INTERVAL, MAX_INTERVAL);
        Some(available as i64 - self.margin as i64)
    }
}

impl<T: Task> Scheduler<T> {
    /// Keeps to this share of a ledger from now on.
    pub fn set_share(&mut self, share: Arc<Share>) {
        self.share = share;
    }

    /// Keeps the slots and the prefix cache within this. It must hold what they have now, and any
    /// one request.
    pub fn limit_kv(&mut self, bytes: u64) {
        self.kv_limit = bytes;
    }

    pub(super) fn kv_capacity(&self) -> u64 {
        self.runner.kv_capacity().min(self.kv_limit)
    }

    /// Gives up all that an idle scheduler keeps of prompts, to the disk if there is one.
    pub fn release(&mut self) -> Result<()> {
        let saved = self.persist();
        (0..self.slots.len()).try_for_each(|index| self.clear(index))?;
        while let Some(cache) = self.cache.as_mut().filter(|it| it.lowest_priority().is_some()) {
            cache.spill(&mut *self.runner)?;
        }
        saved
    }

    /// Scratch keeps the size of the latest step, so this runs the smallest. The slots must be empty.
    pub fn shrink_scratch(&mut self) -> Result<()> {
        let stepped = self.runner.step(Phase::Decode, &[InputSpan { sequence: 0, tokens: &[0] }]);
        self.runner.clear(0).and(stepped)
    }

    /// Has the expert cache shrink while the system is short of memory.
    pub fn set_pressure(&mut self, pressure: MemoryPressure) {
        self.pressure = Some(pressure);
    }

    pub fn ledger(&self) -> &Arc<Ledger> {
        self.share.ledger()
    }

    /// Evicts weights for new reservations, and takes back what has been released. Every tick
    /// begins with this.
    pub fn rebalance(&mut self) -> Result<()> {
        if let Some(surplus) = self.pressure.as_mut().and_then(MemoryPressure::surplus) {
            self.runner.limit_experts(surplus)?;
        }
        self.share.rebalance(|bytes| self.runner.reserve_for_ledger(bytes))
    }

    /// Fills the empty slots of the expert cache, as far as the system has memory for them.
    pub fn warm(&mut self, goes_on: &dyn Fn() -> bool) -> Result<()> {
        loop {
            self.rebalance()?;
            // Each slice ends when it is time for another look at the system's memory.
            let (start, slice) = (Instant::now(), self.until_rebalance());
            let is_cut_short = Cell::new(false);
            self.runner.warm(&|| {
                is_cut_short.set(start.elapsed() >= slice);
                !is_cut_short.get() && goes_on()
            })?;
            if !is_cut_short.get() || !goes_on() {
                return Ok(());
            }
        }
    }

    /// Adds to a reservation from the engine's own thread. The bytes may be used at once.
    pub fn reserve(&mut self, memory: &mut Reservation, bytes: u64) -> Result<(), Shortage> {
        memory.reserve(bytes)?;
        self.rebalance_idle();
        if memory.is_granted() || self.share.is_alone() {
            return Ok(());
        }
        // The memory is another engine's.
        memory.shrink_to(memory.bytes() - bytes);
        Err(Shortage::Busy)
    }

    /// [`Self::rebalance`] outside a tick. Only reading weights back can fail, and the next step tries
    /// that again and reports it.
    pub fn rebalance_idle(&mut self) {
        let _ = self.rebalance();
    }

    /// How long an idle scheduler may go without [`Self::rebalance`], unless its ledger wakes it.
    pub fn until_rebalance(&self) -> Duration {
        let until = |it: &MemoryPressure| it.due.saturating_duration_since(Instant::now());
        self.pressure.as_ref().map_or(Duration::MAX, until)
    }
}
