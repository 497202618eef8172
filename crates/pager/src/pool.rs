use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Instant;

use crate::readers::{Cause, Done, Job};
use crate::slot_table::SlotTable;
use crate::{Error, Readers, Result, Slot, Traffic};

/// Reads that may be ahead of their use. More would only flush the cache during a prefill.
const READ_AHEAD: usize = 32;
/// A copy to a card counts as ready at once. A batch has no more than this many, so that the card works
/// on one while the next is on its way.
const BATCH_FETCHES: usize = READ_AHEAD / 3;
/// The units of a fill between two chances to end it.
const FILL_STRIDE: usize = 16;

#[derive(Clone, Copy, Default)]
struct Unit {
    class: u8,
    score: f32,
    /// Added to the score, and never decayed.
    bonus: f32,
    hold: Hold,
    /// Whether it has been used again since it came into its slot, and so is likely to stay.
    settled: bool,
    /// Whether a read of it has begun that no request has used yet.
    fresh: bool,
    /// Whether its last use took a read.
    missed: bool,
}

impl Unit {
    /// What it costs to evict: first its hold, and then its score. The bits of a positive float sort
    /// as the float does.
    fn cost(self) -> u64 {
        (self.hold as u64) << 32 | u64::from((self.score + self.bonus).to_bits())
    }
}

/// Where a unit is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    OnDisk,
    /// In the host's memory behind a card.
    Backed,
    Resident,
}

/// A unit's part in the current request, from the easiest to evict to the hardest.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Hold {
    #[default]
    None,
    /// Its turn has not come. It is evicted only if nothing else could go on.
    Waiting,
    /// The same, but it was just prefetched, and would be read twice.
    Prefetched,
    /// It keeps its slot until it has been used.
    Leased,
    /// The same, and it was not in a slot when it was leased.
    Fetched,
}

/// Slots that cache units, and evict the one with the lowest frequency score.
///
/// The pool serves one request at a time. Units are leased strictly in the request's order, so
/// a request of any length completes with a single slot.
///
/// A card's slots may have a backing of slots in host memory. Reads pass through those and stay
/// there, so that a unit that the card has evicted comes back without the disk.
pub struct Pool<S> {
    readers: Arc<Readers<S>>,
    slots: SlotTable<S>,
    backing: SlotTable<S>,
    /// Slots from here on hold no memory.
    active: usize,
    units: Vec<Unit>,
    request: Vec<usize>,
    /// When the request came, which splits a prefetch's time into gained and lost.
    requested: Instant,
    /// Whether the readers' queued prefetches are this pool's to withdraw.
    prefetching: bool,
    /// Units of the request before this have been leased.
    admitted: usize,
    leases: usize,
    reads_ahead: usize,
    replies: (Sender<Done<S>>, Receiver<Done<S>>),
    traffic: Traffic,
}

impl<S: Slot> Pool<S> {
    pub fn new(readers: Arc<Readers<S>>, slots: Vec<S>) -> Self {
        Self::backed(readers, slots, Vec::new())
    }

    pub fn backed(readers: Arc<Readers<S>>, slots: Vec<S>, backing: Vec<S>) -> Self {
        let units = readers.unit_count();
        Self {
            units: vec![Unit::default(); units],
            readers,
            active: slots.len(),
            slots: SlotTable::new(slots, units),
            backing: SlotTable::new(backing, units),
            request: Vec::new(),
            requested: Instant::now(),
            prefetching: false,
            admitted: 0,
            leases: 0,
            reads_ahead: 0,
            replies: channel(),
            traffic: Traffic::default(),
        }
    }

    /// Lets each unit have only the slots of its own size class, in the backing too. Every class of
    /// unit needs a slot among those in use.
    pub fn with_classes(
        mut self,
        slots: &[u8],
        units: impl IntoIterator<Item = (usize, u8)>,
    ) -> Self {
        self.slots.set_classes(slots);
        self.backing.set_classes(slots);
        units.into_iter().for_each(|(unit, class)| self.units[unit].class = class);
        self
    }

    pub fn traffic(&self) -> Traffic {
        self.traffic
    }

    /// The slots in use.
    pub fn size(&self) -> usize {
        self.active
    }

    pub fn is_backed(&self) -> bool {
        self.backing.len() > 0
    }

    /// Uses `size` slots at most, and gives back the memory of the others. Ends the request.
    pub fn resize(&mut self, size: usize) {
        self.abandon();
        let size = size.min(self.slots.len());
        if size < self.active {
            self.settle();
        }
        for index in size..self.active {
            self.slots.vacate(index);
            self.slots.slot_mut(index).into_iter().for_each(S::release);
        }
        self.active = size;
    }

    /// Adds to a unit's frequency score.
    pub fn count_uses(&mut self, unit: usize, amount: f32) {
        self.units[unit].score += amount;
    }

    /// Sets what is added to a unit's score until the next call.
    pub fn set_bonus(&mut self, unit: usize, bonus: f32) {
        self.units[unit].bonus = bonus;
    }

    /// Decays every frequency score.
    pub fn decay_uses(&mut self, factor: f32) {
        for unit in &mut self.units {
            // Denormal numbers are slow.
            unit.score = if unit.score > 1e-20 { unit.score * factor } else { 0.0 };
        }
    }

    /// Starts to read these distinct units, in order. Ends the last request.
    pub fn request(&mut self, units: impl IntoIterator<Item = usize>) {
        self.start_request(units);
        self.admit();
    }

    /// Reads what the next request will likely name, likeliest first, for as long as the disk
    /// is idle and that request has not come. What the backing has is copied at once. Ends the last request.
    ///
    /// Prefetches take the slots that misses would take, the least used, and half of their class at most.
    pub fn prefetch(&mut self, units: impl IntoIterator<Item = usize>) {
        self.start_request(units);
        self.prefetching = true;
        let (held, absent): (Vec<usize>, Vec<_>) =
            self.request.iter().partition(|&&unit| self.slots.has(unit));
        let Some(&first) = absent.first() else { return };
        let slots = self.slots.of_class(self.active, self.units[first].class);
        let free = (slots / 2).saturating_sub(held.len()).min(READ_AHEAD);
        for unit in absent.into_iter().take(free) {
            let Some(index) = self.victim(unit, Hold::None) else { return };
            if !self.copy(unit, index) {
                self.start_read(unit, index, Cause::Prefetch);
            }
        }
    }

    /// Hands the request's units at `positions` to `work`, in batches as they become ready,
    /// each with its position. All earlier positions must have been consumed.
    pub fn consume<E: From<Error>>(
        &mut self,
        positions: Range<usize>,
        mut work: impl FnMut(&[(usize, &S)]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut remaining: Vec<usize> = positions.collect();
        while !remaining.is_empty() {
            while let Ok(done) = self.replies.1.try_recv() {
                self.receive(done)?;
            }
            self.admit();
            let ready = remaining.iter().filter_map(|&at| Some((at, self.ready(at)?)));
            let mut fetched = 0;
            let batch = Vec::from_iter(ready.take_while(|&(at, _)| {
                fetched += usize::from(self.units[self.request[at]].hold == Hold::Fetched);
                fetched <= BATCH_FETCHES
            }));
            if batch.is_empty() {
                self.await_read()?;
            } else {
                work(&batch)?;
                let used: Vec<_> = batch.iter().map(|&(at, _)| at).collect();
                remaining.retain(|at| !used.contains(at));
                used.into_iter().for_each(|at| self.end_lease(at));
            }
        }
        self.admit();
        Ok(())
    }

    /// The same for a single unit.
    pub fn consume_one<T, E: From<Error>>(
        &mut self,
        position: usize,
        work: impl FnOnce(&S) -> Result<T, E>,
    ) -> Result<T, E> {
        let (mut work, mut result) = (Some(work), None);
        self.consume(position..position + 1, |ready| {
            result = work.take().map(|work| work(ready[0].1)).transpose()?;
            Ok::<_, E>(())
        })?;
        Ok(result.expect("the unit was consumed"))
    }

    /// A unit that is in a slot now.
    pub fn resident(&self, unit: usize) -> Option<&S> {
        self.slots.slot_of(unit)
    }

    pub fn presence(&self, unit: usize) -> Presence {
        match (self.slots.has(unit), self.backing.has(unit)) {
            (true, _) => Presence::Resident,
            (_, true) => Presence::Backed,
            _ => Presence::OnDisk,
        }
    }

    /// Whether a unit's last use took a read.
    pub fn missed(&self, unit: usize) -> bool {
        self.units[unit].missed
    }

    /// Loads the first of these units, as many as there are slots. Empty slots fill in order.
    pub fn fill(&mut self, units: impl IntoIterator<Item = usize>) -> Result<()> {
        self.request(units.into_iter().take(self.active.max(self.backing.len())));
        self.await_request(&|| true)
    }

    /// Loads the first of these units that are on disk, as many as there are empty slots. It asks now
    /// and then whether to go on.
    pub fn fill_empty(
        &mut self,
        units: impl IntoIterator<Item = usize>,
        goes_on: &dyn Fn() -> bool,
    ) -> Result<()> {
        let count_empty = |class| {
            self.slots
                .empty(self.active, class)
                .count()
                .max(self.backing.empty(self.backing.len(), class).count())
        };
        let mut empty = HashMap::new();
        let absent = units.into_iter().filter(|&unit| self.presence(unit) == Presence::OnDisk);
        let absent = Vec::from_iter(absent.filter(|&unit| {
            let left =
                empty.entry(self.units[unit].class).or_insert_with_key(|&class| count_empty(class));
            std::mem::replace(left, left.saturating_sub(1)) > 0
        }));
        self.request(absent);
        self.await_request(goes_on)
    }

    fn await_request(&mut self, goes_on: &dyn Fn() -> bool) -> Result<()> {
        let count = self.request.len();
        let mut starts = (0..count).step_by(FILL_STRIDE).take_while(|_| goes_on());
        starts.try_for_each(|start| self.consume(start..count.min(start + FILL_STRIDE), |_| Ok(())))
    }

    /// Reads these distinct units with the queue kept full, and returns the bytes a second of the
    /// best quarter. Shrinks the pool, so that the time does not go to touching fresh memory.
    pub fn bandwidth(&mut self, units: &[usize]) -> Result<f64> {
        self.resize(self.active.min(READ_AHEAD));
        self.settle();
        (0..self.active).for_each(|index| self.slots.vacate(index));
        (0..self.backing.len()).for_each(|index| self.backing.vacate(index));
        let mut best = 0.0;
        for part in units.chunks(units.len().div_ceil(4)) {
            let (start, before) = (Instant::now(), self.traffic);
            self.request(part.iter().copied());
            self.consume(0..part.len(), |_| Ok::<_, Error>(()))?;
            let bytes = (self.traffic - before).read_bytes as f64;
            best = f64::max(best, bytes / start.elapsed().as_secs_f64());
        }
        Ok(best)
    }

    fn start_request(&mut self, units: impl IntoIterator<Item = usize>) {
        self.abandon();
        self.request.extend(units);
        self.requested = Instant::now();
        for &unit in &self.request {
            self.units[unit].hold = Hold::Waiting;
        }
    }

    fn ready(&self, position: usize) -> Option<&S> {
        self.resident(self.request[position]).filter(|_| position < self.admitted)
    }

    fn admit(&mut self) {
        while let Some(&unit) = self.request.get(self.admitted) {
            let missed = !self.slots.has(unit);
            if missed {
                let stuck = self.leases == 0 && !self.slots.is_reading();
                let limit = if stuck { Hold::Prefetched } else { Hold::None };
                let victim = (self.reads_ahead < READ_AHEAD).then(|| self.victim(unit, limit));
                let Some(index) = victim.flatten() else { return };
                if !self.copy(unit, index) {
                    self.traffic.misses += 1;
                    self.start_read(unit, index, Cause::Demand);
                }
            }
            self.traffic.uses += 1;
            let state = &mut self.units[unit];
            (state.hold, state.settled) =
                (if missed { Hold::Fetched } else { Hold::Leased }, !missed);
            state.missed = std::mem::take(&mut state.fresh);
            self.reads_ahead += usize::from(missed);
            self.leases += 1;
            self.admitted += 1;
        }
    }

    fn victim(&self, newcomer: usize, limit: Hold) -> Option<usize> {
        self.slots.victim(self.active, self.units[newcomer].class, |unit| {
            let state = self.units[unit];
            (state.hold <= limit).then_some(state.cost())
        })
    }

    /// A backing that cannot hold everything first drops what the card looks set to keep.
    fn backing_victim(&self, newcomer: usize) -> Option<usize> {
        self.backing.victim(self.backing.len(), self.units[newcomer].class, |unit| {
            let state = self.units[unit];
            let needed = !(state.settled && self.slots.has(unit));
            Some(u64::from(needed) << 40 | state.cost())
        })
    }

    /// Fills a slot from the backing, if that has the unit.
    fn copy(&mut self, unit: usize, index: usize) -> bool {
        let Some(source) = self.backing.slot_of(unit) else { return false };
        let mut slot = self.slots.take_out(index, unit);
        slot.copy_from(source);
        self.slots.take_back(index, slot, true);
        self.traffic.copied_bytes += self.readers.unit_bytes(unit);
        true
    }

    fn start_read(&mut self, unit: usize, index: usize, cause: Cause) {
        self.units[unit].fresh = true;
        let slot = self.slots.take_out(index, unit);
        let via =
            self.backing_victim(unit).map(|index| (index, self.backing.take_out(index, unit)));
        self.readers.submit(Job { unit, slot, index, via, cause }, self.replies.0.clone());
    }

    fn take_back(&mut self, Job { slot, index, via, .. }: Job<S>, filled: bool) {
        self.slots.take_back(index, slot, filled);
        if let Some((index, slot)) = via {
            self.backing.take_back(index, slot, filled);
        }
    }

    /// Waits for the reads of requests that have ended.
    fn settle(&mut self) {
        while self.slots.is_reading() {
            // A read that failed leaves its slot empty, and nobody needs it.
            let _ = self.await_read();
        }
    }

    fn await_read(&mut self) -> Result<()> {
        assert!(self.slots.is_reading(), "no read to wait for");
        let start = Instant::now();
        let done = self.replies.1.recv().expect("the pool holds a sender");
        self.traffic.stalled += start.elapsed();
        self.receive(done)
    }

    fn receive(&mut self, Done { job, time, outcome }: Done<S>) -> Result<()> {
        let Job { unit, cause, index, .. } = job;
        self.take_back(job, outcome.is_ok());
        let (hold, bytes) = (self.units[unit].hold, self.readers.unit_bytes(unit));
        self.traffic.read_bytes += bytes;
        let asked = self.requested.clamp(time.start, time.end);
        match (cause, hold) {
            (Cause::Demand, _) => {}
            (Cause::Prefetch, Hold::None) => {
                self.units[unit].fresh = false;
                self.traffic.wasted_bytes += bytes;
                self.traffic.lost += time.end - asked;
            }
            (Cause::Prefetch, _) => {
                self.units[unit].hold = hold.max(Hold::Prefetched);
                self.traffic.misses += u64::from(outcome.is_ok());
                self.traffic.gained += asked - time.start;
            }
        }
        match outcome {
            // What failed for an earlier request may work now, and must not fail this one.
            Err(_) if hold > Hold::Prefetched && time.start < self.requested => {
                self.start_read(unit, index, Cause::Demand);
                Ok(())
            }
            outcome if hold > Hold::Prefetched => outcome,
            _ => Ok(()),
        }
    }

    fn end_lease(&mut self, position: usize) {
        let hold = std::mem::take(&mut self.units[self.request[position]].hold);
        self.leases -= usize::from(hold >= Hold::Leased);
        self.reads_ahead -= usize::from(hold == Hold::Fetched);
    }

    fn abandon(&mut self) {
        if std::mem::take(&mut self.prefetching) {
            for job in self.readers.withdraw_prefetches() {
                self.take_back(job, false);
            }
        }
        (0..self.request.len()).for_each(|position| self.end_lease(position));
        self.request.clear();
        self.admitted = 0;
    }
}
