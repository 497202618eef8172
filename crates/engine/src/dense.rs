use std::time::Instant;

use siskin_model::UnitId;
use siskin_pager::{Pool, Slot, Traffic};

use crate::{Breakdown, Plan, Result};

/// The weights that every token uses. A fixed subset stays in memory, and the others are read
/// ahead of their turn: any cache that adapts would miss every time on such a cycle.
pub struct DenseWeights<S> {
    /// Slot `i` is sized for, and only ever holds, `order[i]`.
    resident: Pool<S>,
    order: Vec<usize>,
    filled: usize,
    streamed: Pool<S>,
    /// The streamed units that were announced, and how many have been used.
    upcoming: Vec<usize>,
    used: usize,
}

impl<S: Slot> DenseWeights<S> {
    pub fn new(plan: &Plan, resident: Pool<S>, streamed: Pool<S>) -> Self {
        Self {
            resident,
            order: plan.dense.iter().map(|(unit, _)| unit.0).collect(),
            filled: 0,
            streamed,
            upcoming: Vec::new(),
            used: 0,
        }
    }

    /// Frees what this division has no room for. What it adds is read by [`Self::fill`].
    pub fn resize(&mut self, division: &Breakdown) {
        self.streamed.resize(division.stream_slots);
        self.resident.resize(division.resident_units);
        self.filled = self.filled.min(self.resident.size());
    }

    pub fn fill(&mut self) -> Result<()> {
        if self.filled < self.resident.size() {
            self.filled = 0;
            // Emptied after a failure, so that the next attempt meets the slots in order.
            self.resident
                .fill(self.order.iter().copied())
                .inspect_err(|_| self.resident.resize(0))?;
            self.filled = self.resident.size();
        }
        Ok(())
    }

    /// Names the units that will be used next, and starts to read the streamed ones.
    pub fn announce(&mut self, units: impl Iterator<Item = UnitId>) {
        let streamed =
            units.map(|unit| unit.0).filter(|&unit| self.resident.resident(unit).is_none());
        self.upcoming = streamed.collect();
        self.used = 0;
        self.streamed.request(self.upcoming.iter().copied());
    }

    /// A unit that the plan never streams.
    pub fn resident(&self, unit: UnitId) -> &S {
        self.resident.resident(unit.0).expect("the unit is resident")
    }

    /// Waits for a unit, and passes its slot to `work`.
    pub fn with<T>(&mut self, unit: UnitId, work: impl FnOnce(&S) -> Result<T>) -> Result<T> {
        if let Some(slot) = self.resident.resident(unit.0) {
            return work(slot);
        }
        assert_eq!(self.upcoming[self.used], unit.0, "units are used as they were announced");
        self.used += 1;
        self.streamed.consume_one(self.used - 1, work)
    }

    /// Reads up to `count` units again, and returns the bytes a second.
    pub fn bandwidth(&mut self, count: usize) -> Result<f64> {
        // Only those that are streamed are sure to fit a card's backing.
        let streamed = &self.order[self.resident.size()..];
        if !streamed.is_empty() {
            return Ok(self.streamed.bandwidth(&streamed[..count.min(streamed.len())])?);
        }
        let (size, before) = (self.resident.size(), self.resident.traffic());
        self.filled = size.saturating_sub(count);
        self.resident.resize(self.filled);
        self.resident.resize(size);
        let start = Instant::now();
        self.fill()?;
        Ok((self.resident.traffic() - before).read_bytes as f64 / start.elapsed().as_secs_f64())
    }

    pub fn residents(&self) -> Vec<&S> {
        self.order.iter().filter_map(|&unit| self.resident.resident(unit)).collect()
    }

    pub fn traffic(&self) -> Traffic {
        self.resident.traffic() + self.streamed.traffic()
    }
}
