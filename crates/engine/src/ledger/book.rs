//! The ledger's arithmetic: how one budget is divided among reservations and engines.

use std::cmp::Reverse;

use super::{Balance, Demand, HEADROOM_BYTES};

/// Engines evict in steps of this size, since each may cost them a read.
const STEP_BYTES: u64 = 4 << 20;
/// The threads and the heap's slack of each engine beyond the first.
const ENGINE_BYTES: u64 = 6 << 20;

pub(super) type Waker = Box<dyn Fn() + Send + Sync>;

#[derive(Default)]
pub(super) struct Book {
    pub reserved: u64,
    pub peak: u64,
    /// What reservations may have while there is no engine.
    pub vacant: u64,
    /// The budget of the largest plan since there was none.
    pub budget: u64,
    pub engines: Vec<Entry>,
    /// Orders uses and claims, and names the engines.
    pub clock: u64,
}

/// An engine's account.
#[derive(Default)]
pub(super) struct Entry {
    pub id: u64,
    pub demand: Demand,
    /// What it cannot give up now.
    pub floor: u64,
    /// What it may hold now. It follows its target at each rebalance.
    pub allowed: u64,
    /// A higher floor that it waits for, and since when.
    pub claim: Option<(u64, u64)>,
    /// Whether it is idle, so that all of its floor above its least is cached prompts.
    pub is_resting: bool,
    pub last_used: u64,
    pub waker: Option<Waker>,
    pub is_woken: bool,
}

impl Book {
    pub fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    pub fn entry(&self, id: u64) -> &Entry {
        self.engines.iter().find(|it| it.id == id).expect("a share has its entry")
    }

    pub fn entry_mut(&mut self, id: u64) -> &mut Entry {
        self.engines.iter_mut().find(|it| it.id == id).expect("a share has its entry")
    }

    fn total(&self) -> u64 {
        match self.engines.len() as u64 {
            0 => self.vacant,
            count => self.budget.saturating_sub((count - 1) * ENGINE_BYTES),
        }
    }

    fn sum(&self, bytes: impl Fn(&Entry) -> u64) -> u64 {
        self.engines.iter().map(bytes).sum()
    }

    fn working(&self) -> u64 {
        self.engines.iter().map(|it| it.demand.working).max().unwrap_or(self.vacant)
    }

    /// What no engine may hold.
    pub fn free(&self) -> u64 {
        self.total().saturating_sub(self.sum(|it| it.allowed))
    }

    /// What it takes for any one engine to be as busy as can be, while the others hold their least.
    fn guaranteed(&self) -> u64 {
        let busiest = self.engines.iter().map(|it| it.demand.busy - it.demand.least).max();
        self.sum(|it| it.demand.least) + busiest.unwrap_or(0)
    }

    /// The most that can ever be reserved beside these engines.
    pub fn capacity(&self) -> u64 {
        self.total().saturating_sub(self.guaranteed())
    }

    /// The most that can be reserved now.
    pub fn limit(&self) -> u64 {
        self.capacity().min(self.total().saturating_sub(self.sum(|it| it.floor)))
    }

    /// Whether every engine's requests can run, if need be in turns.
    pub fn fits(&self) -> bool {
        self.capacity() >= self.working().max(self.reserved)
    }

    /// What is lacking for an engine to have this floor.
    pub fn shortfall(&self, id: u64, floor: u64) -> u64 {
        let floors = self.sum(|it| if it.id == id { floor } else { it.floor });
        (floors + self.working().max(self.reserved)).saturating_sub(self.total())
    }

    /// The engine that has waited longest, and the floor that it waits for.
    pub fn first_claim(&self) -> Option<(u64, u64)> {
        let claims = self.engines.iter().filter_map(|it| Some((it.claim?, it.id)));
        claims.min_by_key(|((_, since), _)| *since).map(|((floor, _), id)| (id, floor))
    }

    /// The idle engine whose cached prompts must go for the first claim. None go if the claim would
    /// still have to wait for a busy engine.
    pub fn next_to_release(&self) -> Option<u64> {
        let (claimant, floor) = self.first_claim()?;
        let cached = |it: &Entry| match it.is_resting && it.id != claimant {
            true => it.floor.saturating_sub(it.demand.least),
            false => 0,
        };
        let holders = self.engines.iter().filter(|it| cached(it) > 0);
        let oldest = holders.min_by_key(|it| it.last_used)?;
        (1..=self.sum(cached)).contains(&self.shortfall(claimant, floor)).then_some(oldest.id)
    }

    /// What the engines should leave free. It keeps ahead of the reservations, so that one can grow
    /// a little without waiting.
    fn kept_free(&self) -> u64 {
        let lacking = (self.reserved + HEADROOM_BYTES).saturating_sub(self.working());
        (self.working() + lacking.next_multiple_of(STEP_BYTES)).min(self.limit().max(self.reserved))
    }

    /// Each engine has its floor. The rest holds weights, first those of the one that was used last.
    fn target(&self, entry: &Entry) -> u64 {
        let mut spare = self.total().saturating_sub(self.kept_free() + self.sum(|it| it.floor));
        let wanted =
            |it: &Entry| match (it.demand.most.saturating_sub(it.floor), self.engines.len()) {
                (rest, 1) if it.demand.weights > 0 => rest,
                (rest, _) => rest.min(it.demand.weights),
            };
        let rank = |it: &Entry| (Reverse(it.last_used), it.id);
        for earlier in self.engines.iter().filter(|it| rank(it) < rank(entry)) {
            spare = spare.saturating_sub(wanted(earlier));
        }
        entry.floor + wanted(entry).min(spare)
    }

    /// An engine's target, as far as the others have freed the memory for it.
    pub fn next_allowed(&self, entry: &Entry) -> u64 {
        self.target(entry).min(entry.allowed + self.free().saturating_sub(self.kept_free()))
    }

    /// Wakes the engines that have something to do, each once until it has rebalanced.
    pub fn wake(&mut self) {
        let releaser = self.next_to_release();
        let claimant = self.first_claim().filter(|&(id, floor)| self.shortfall(id, floor) == 0);
        for at in 0..self.engines.len() {
            let entry = &self.engines[at];
            let is_due = self.next_allowed(entry) != entry.allowed
                || [releaser, claimant.map(|it| it.0)].contains(&Some(entry.id));
            if let Some(wake) = entry.waker.as_ref().filter(|_| is_due && !entry.is_woken) {
                wake();
                self.engines[at].is_woken = true;
            }
        }
    }

    pub fn balance(&self) -> Balance {
        let (working, Self { reserved, peak, .. }) = (self.working(), self);
        // What an engine has no weights for was not taken from it.
        let reclaimed = self.free().min(self.kept_free()).saturating_sub(working);
        Balance { reserved: *reserved, peak: *peak, capacity: self.capacity(), working, reclaimed }
    }
}
