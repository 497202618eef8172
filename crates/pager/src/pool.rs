use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Instant;

use crate::readers::{Cause, Done, Job};
use crate::{Error, Readers, Result, Slot, Traffic};

/// Reads that may be ahead of their use. More would only flush the cache during a prefill.
const READ_AHEAD: usize = 32;

struct Entry<S> {
    /// Away while a read thread fills it.
    slot: Option<S>,
    unit: Option<usize>,
}

#[derive(Clone, Copy, Default)]
struct Unit {
    entry: Option<usize>,
    heat: f32,
    claim: Claim,
}

/// A unit's part in the current request, from the easiest to evict to the hardest.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Claim {
    #[default]
    None,
    /// Its turn has not come. It is evicted only if nothing else could go on.
    Waiting,
    /// The same, but it was just read on a guess, and would be read twice.
    Guessed,
    /// It keeps its slot until it has been used.
    Leased { missed: bool },
}

/// Slots that cache units, and evict the one with the least heat.
///
/// The pool serves one request at a time. Units are leased strictly in the request's order, so
/// a request of any length completes with a single slot.
pub struct Pool<S> {
    readers: Arc<Readers<S>>,
    entries: Vec<Entry<S>>,
    /// Entries from here on hold no memory.
    active: usize,
    units: Vec<Unit>,
    request: Vec<usize>,
    /// When the request came, which splits a guess's time into gained and lost.
    requested: Instant,
    /// Whether the readers' queued guesses are this pool's to withdraw.
    guessing: bool,
    /// Units of the request before this have been leased.
    admitted: usize,
    leases: usize,
    reads_ahead: usize,
    replies: (Sender<Done<S>>, Receiver<Done<S>>),
    traffic: Traffic,
}

impl<S: Slot> Pool<S> {
    pub fn new(readers: Arc<Readers<S>>, slots: Vec<S>) -> Self {
        Self {
            units: vec![Unit::default(); readers.unit_count()],
            readers,
            active: slots.len(),
            entries: slots.into_iter().map(|slot| Entry { slot: Some(slot), unit: None }).collect(),
            request: Vec::new(),
            requested: Instant::now(),
            guessing: false,
            admitted: 0,
            leases: 0,
            reads_ahead: 0,
            replies: channel(),
            traffic: Traffic::default(),
        }
    }

    pub fn traffic(&self) -> Traffic {
        self.traffic
    }

    /// The slots in use.
    pub fn size(&self) -> usize {
        self.active
    }

    /// Uses `size` slots at most, and gives back the memory of the others. Ends the request.
    pub fn resize(&mut self, size: usize) {
        self.abandon();
        let size = size.min(self.entries.len());
        if size < self.active {
            self.settle();
        }
        for index in size..self.active {
            self.vacate(index);
            self.entries[index].slot.iter_mut().for_each(S::release);
        }
        self.active = size;
    }

    /// Counts uses of a unit.
    pub fn heat(&mut self, unit: usize, amount: f32) {
        self.units[unit].heat += amount;
    }

    /// Lets all past uses fade.
    pub fn cool(&mut self, factor: f32) {
        for unit in &mut self.units {
            // Denormal numbers are slow.
            unit.heat = if unit.heat > 1e-20 { unit.heat * factor } else { 0.0 };
        }
    }

    /// Starts to read these distinct units, in order. Ends the last request.
    pub fn request(&mut self, units: impl IntoIterator<Item = usize>) {
        self.claim(units);
        self.admit();
    }

    /// Reads what the next request will likely name, likeliest first, for as long as the disk
    /// is idle and that request has not come. Ends the last request.
    ///
    /// Guesses take the slots that misses would take, the coldest, and half the pool at most.
    pub fn guess(&mut self, units: impl IntoIterator<Item = usize>) {
        self.claim(units);
        self.guessing = true;
        let (held, absent): (Vec<_>, Vec<_>) =
            self.request.iter().partition(|&&unit| self.units[unit].entry.is_some());
        let room = (self.active / 2).saturating_sub(held.len()).min(READ_AHEAD);
        for unit in absent.into_iter().take(room) {
            let Some(index) = self.victim(Claim::None) else { return };
            self.start_read(unit, index, Cause::Guess);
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
            let batch: Vec<_> =
                remaining.iter().filter_map(|&at| Some((at, self.ready(at)?))).collect();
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

    /// A unit that is in a slot now.
    pub fn resident(&self, unit: usize) -> Option<&S> {
        self.entries[self.units[unit].entry?].slot.as_ref()
    }

    /// Loads the first of these units, as many as there are slots. Empty slots fill in order.
    pub fn fill(&mut self, units: impl IntoIterator<Item = usize>) -> Result<()> {
        self.read_all(units.into_iter().take(self.active))
    }

    /// Reads these distinct units with the queue kept full, and returns the bytes a second of the
    /// best quarter. Shrinks the pool, so that the time does not go to touching fresh memory.
    pub fn bandwidth(&mut self, units: &[usize]) -> Result<f64> {
        self.resize(self.active.min(READ_AHEAD));
        self.settle();
        (0..self.active).for_each(|index| self.vacate(index));
        let mut best = 0.0;
        for part in units.chunks(units.len().div_ceil(4)) {
            let (start, before) = (Instant::now(), self.traffic);
            self.read_all(part.iter().copied())?;
            let bytes = (self.traffic - before).read_bytes as f64;
            best = f64::max(best, bytes / start.elapsed().as_secs_f64());
        }
        Ok(best)
    }

    fn read_all(&mut self, units: impl Iterator<Item = usize>) -> Result<()> {
        self.request(units);
        self.consume(0..self.request.len(), |_| Ok(()))
    }

    fn claim(&mut self, units: impl IntoIterator<Item = usize>) {
        self.abandon();
        self.request.extend(units);
        self.requested = Instant::now();
        for &unit in &self.request {
            self.units[unit].claim = Claim::Waiting;
        }
    }

    fn ready(&self, position: usize) -> Option<&S> {
        self.resident(self.request[position]).filter(|_| position < self.admitted)
    }

    fn admit(&mut self) {
        while let Some(&unit) = self.request.get(self.admitted) {
            let missed = self.units[unit].entry.is_none();
            if missed {
                let stuck = self.leases == 0 && !self.is_reading();
                let limit = if stuck { Claim::Guessed } else { Claim::None };
                let victim = (self.reads_ahead < READ_AHEAD).then(|| self.victim(limit));
                let Some(index) = victim.flatten() else { return };
                self.start_read(unit, index, Cause::Demand);
            }
            self.traffic.uses += 1;
            self.traffic.misses += u64::from(missed);
            self.units[unit].claim = Claim::Leased { missed };
            self.reads_ahead += usize::from(missed);
            self.leases += 1;
            self.admitted += 1;
        }
    }

    fn victim(&self, limit: Claim) -> Option<usize> {
        let cost = |(index, entry): (usize, &Entry<S>)| {
            let unit = entry.unit.map(|unit| self.units[unit]);
            // The bits of a positive float sort as the float does.
            let cost = unit.map(|unit| (unit.claim, unit.heat.to_bits()));
            (entry.slot.is_some() && unit.is_none_or(|unit| unit.claim <= limit))
                .then_some((cost, index))
        };
        self.entries[..self.active]
            .iter()
            .enumerate()
            .filter_map(cost)
            .min()
            .map(|(_, index)| index)
    }

    fn start_read(&mut self, unit: usize, index: usize, cause: Cause) {
        self.vacate(index);
        self.entries[index].unit = Some(unit);
        self.units[unit].entry = Some(index);
        let slot = self.entries[index].slot.take().expect("a victim is not being read into");
        self.readers.submit(Job { unit, slot, index, cause }, self.replies.0.clone());
    }

    fn is_reading(&self) -> bool {
        self.entries.iter().any(|entry| entry.slot.is_none())
    }

    /// Waits for the reads of requests that have ended.
    fn settle(&mut self) {
        while self.is_reading() {
            // A read that failed leaves its slot empty, and nobody needs it.
            let _ = self.await_read();
        }
    }

    fn await_read(&mut self) -> Result<()> {
        assert!(self.is_reading(), "no read to wait for");
        let start = Instant::now();
        let done = self.replies.1.recv().expect("the pool holds a sender");
        self.traffic.stalled += start.elapsed();
        self.receive(done)
    }

    fn receive(&mut self, Done { job, time, outcome }: Done<S>) -> Result<()> {
        let Job { unit, slot, index, cause } = job;
        self.entries[index].slot = Some(slot);
        let (claim, bytes) = (self.units[unit].claim, self.readers.unit_bytes(unit));
        self.traffic.read_bytes += bytes;
        let asked = self.requested.clamp(time.start, time.end);
        match (cause, claim) {
            (Cause::Demand, _) => {}
            (Cause::Guess, Claim::None) => {
                self.traffic.wasted_bytes += bytes;
                self.traffic.lost += time.end - asked;
            }
            (Cause::Guess, _) => {
                self.units[unit].claim = claim.max(Claim::Guessed);
                self.traffic.misses += u64::from(outcome.is_ok());
                self.traffic.gained += asked - time.start;
            }
        }
        if outcome.is_err() {
            self.vacate(index);
        }
        if claim > Claim::Guessed { outcome } else { Ok(()) }
    }

    fn vacate(&mut self, index: usize) {
        if let Some(unit) = self.entries[index].unit.take() {
            self.units[unit].entry = None;
        }
    }

    fn end_lease(&mut self, position: usize) {
        if let Claim::Leased { missed } =
            std::mem::take(&mut self.units[self.request[position]].claim)
        {
            self.leases -= 1;
            self.reads_ahead -= usize::from(missed);
        }
    }

    fn abandon(&mut self) {
        if std::mem::take(&mut self.guessing) {
            for Job { slot, index, .. } in self.readers.withdraw_guesses() {
                self.entries[index].slot = Some(slot);
                self.vacate(index);
            }
        }
        (0..self.request.len()).for_each(|position| self.end_lease(position));
        self.request.clear();
        self.admitted = 0;
    }
}
