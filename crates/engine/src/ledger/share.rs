//! An engine's part of a ledger.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::book::Entry;
use super::{Ledger, heap};

/// What an engine needs of a ledger, in bytes. Its plan's budget is `working + most`, and whatever
/// the process takes outside the ledger.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    /// What its plan keeps free for reservations.
    pub working: u64,
    /// What it holds while idle, with no cached prompt and no weight that can be streamed.
    pub least: u64,
    /// The same while its requests take all that its plan allows them.
    pub busy: u64,
    /// What its plan allows it.
    pub most: u64,
    /// The weights that it could hold beyond its least, and evict again.
    pub weights: u64,
}

/// An engine's account. It has a *floor* that it cannot give up, and holds weights in whatever
/// else it is allowed. Drop it after the engine.
pub struct Share {
    ledger: Arc<Ledger>,
    id: u64,
    /// What the engine was last told to leave free of its plan.
    left_free: AtomicU64,
}

impl Share {
    /// For an engine that is yet to be planned, and so holds nothing. `budget` is the ledger's part
    /// of its budget, of which it will leave `working` free.
    pub fn open(ledger: &Arc<Ledger>, budget: u64, working: u64) -> Self {
        let id = ledger.change(|book| {
            let (id, most) = (book.tick(), budget.saturating_sub(working));
            book.budget = if book.engines.is_empty() { budget } else { book.budget.max(budget) };
            let demand = Demand { working, most, ..Demand::default() };
            book.engines.push(Entry { id, demand, last_used: id, ..Entry::default() });
            id
        });
        Self { ledger: ledger.clone(), id, left_free: 0.into() }
    }

    /// For an engine that has a ledger to itself, and is always free to be busy.
    pub fn alone(working: u64, reclaimable: u64) -> Self {
        let share = Self::open(&Ledger::new(0), working + reclaimable, working);
        share.ledger.change(|book| {
            let entry = book.entry_mut(share.id);
            (entry.demand.weights, entry.allowed) = (reclaimable, reclaimable);
        });
        share
    }

    pub fn ledger(&self) -> &Arc<Ledger> {
        &self.ledger
    }

    pub fn demand(&self) -> Demand {
        self.ledger.book.borrow().entry(self.id).demand
    }

    pub fn is_alone(&self) -> bool {
        self.ledger.book.borrow().engines.len() == 1
    }

    /// Records its plan, unless that would leave some engine's requests without the memory to run.
    pub fn try_plan(&self, demand: Demand) -> bool {
        self.ledger.change(|book| {
            let before = std::mem::replace(&mut book.entry_mut(self.id).demand, demand);
            let fits = book.fits();
            let entry = book.entry_mut(self.id);
            entry.demand = if fits { demand } else { before };
            // A plan may keep more working memory free than was left when the floor was claimed.
            entry.floor = entry.floor.min(entry.demand.most);
            fits
        })
    }

    /// `wake` is called when an idle engine should [`rebalance`](Self::rebalance), repeat its
    /// [`claim`](Self::claim), or see whether it [`must_release`](Self::must_release).
    pub fn set_waker(&self, wake: impl Fn() + Send + Sync + 'static) {
        self.ledger.change(|book| book.entry_mut(self.id).waker = Some(Box::new(wake)));
    }

    /// Asks for a floor for new work, and tells whether it is booked. If not, the claim keeps its
    /// place in line until it is repeated with success, or [withdrawn](Self::withdraw). The work
    /// may begin once the share [`has_floor`](Self::has_floor).
    pub fn claim(&self, floor: u64) -> bool {
        self.book(floor, true)
    }

    /// The same for work that is not worth a wait, or another engine's cached prompts.
    pub fn try_claim(&self, floor: u64) -> bool {
        self.book(floor, false)
    }

    fn book(&self, floor: u64, waits: bool) -> bool {
        self.ledger.change(|book| {
            let now = book.tick();
            let is_first = book.first_claim().is_none_or(|(id, _)| id == self.id);
            let floor = floor.max(book.entry(self.id).floor);
            let is_booked = is_first && book.shortfall(self.id, floor) == 0;
            let entry = book.entry_mut(self.id);
            if is_booked {
                (entry.floor, entry.claim, entry.is_resting) = (floor, None, false);
                entry.last_used = now;
            } else if waits {
                entry.claim = Some((floor, entry.claim.map_or(now, |(_, since)| since)));
            }
            is_booked
        })
    }

    pub fn withdraw(&self) {
        self.ledger.change(|book| book.entry_mut(self.id).claim = None);
    }

    /// Whether the other engines have freed its floor, as of its last rebalance.
    pub fn has_floor(&self) -> bool {
        let book = self.ledger.book.borrow();
        book.entry(self.id).allowed >= book.entry(self.id).floor
    }

    /// Lowers the floor of an engine that has no work, to its least and what it has cached.
    pub fn rest(&self, cached: u64) {
        self.ledger.change(|book| {
            let entry = book.entry_mut(self.id);
            (entry.floor, entry.is_resting) = (entry.floor.min(entry.demand.least + cached), true);
        });
    }

    /// Whether another engine waits for the memory of this one's cached prompts.
    pub fn must_release(&self) -> bool {
        self.ledger.book.borrow().next_to_release() == Some(self.id)
    }

    /// For the engine's thread. If the engine should leave more or less of its plan free, calls
    /// `leave_free` with the new amount.
    pub fn rebalance<E>(&self, leave_free: impl FnOnce(u64) -> Result<(), E>) -> Result<(), E> {
        let (mut before, mut allowed, mut wanted) = (0, 0, 0);
        // An increase is recorded before the engine takes it, and a decrease after it is free.
        self.ledger.book.send_if_modified(|book| {
            allowed = book.next_allowed(book.entry(self.id));
            let entry = book.entry_mut(self.id);
            (before, wanted) = (entry.allowed, entry.demand.most.saturating_sub(allowed));
            (entry.allowed, entry.is_woken) = (allowed.max(before), false);
            false
        });
        let has_changed = self.left_free.swap(wanted, Relaxed) != wanted;
        let outcome = if has_changed { leave_free(wanted) } else { Ok(()) };
        if allowed < before {
            self.ledger.change(|book| book.entry_mut(self.id).allowed = allowed);
        }
        outcome
    }

    /// [`Self::rebalance`] while there is no engine yet.
    pub fn rebalance_unloaded(&self) {
        self.ledger.change(|book| {
            let allowed = book.next_allowed(book.entry(self.id));
            book.entry_mut(self.id).allowed = allowed;
        });
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        heap::trim();
        self.ledger.change(|book| book.engines.retain(|it| it.id != self.id));
    }
}
