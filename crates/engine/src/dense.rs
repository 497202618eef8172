use std::time::Instant;

use siskin_model::UnitId;
use siskin_pager::{Pool, Slot, Traffic};

use crate::{Breakdown, Plan, Result};

/// The weights that every token uses. A fixed subset stays in memory, and the others are read
/// ahead of their turn: any cache that adapts would miss every time on such a cycle.
pub struct DenseWeights<S> {
    /// Slot `i` is sized for, and only ever holds, `order[i]`.
    homes: Pool<S>,
    order: Vec<usize>,
    filled: usize,
    stream: Pool<S>,
    /// The streamed units that were announced, and how many have been used.
    upcoming: Vec<usize>,
    used: usize,
}

impl<S: Slot> DenseWeights<S> {
    pub fn new(plan: &Plan, homes: Pool<S>, stream: Pool<S>) -> Self {
        Self {
            homes,
            order: plan.dense.iter().map(|(unit, _)| unit.0).collect(),
            filled: 0,
            stream,
            upcoming: Vec::new(),
            used: 0,
        }
    }

    /// Frees what this division has no room for. What it adds is read by [`Self::fill`].
    pub fn resize(&mut self, division: &Breakdown) {
        self.stream.resize(division.stream_slots);
        self.homes.resize(division.resident_units);
        self.filled = self.filled.min(self.homes.size());
    }

    pub fn fill(&mut self) -> Result<()> {
        if self.filled < self.homes.size() {
            self.filled = 0;
            // Emptied after a failure, so that the next attempt meets the slots in order.
            self.homes.fill(self.order.iter().copied()).inspect_err(|_| self.homes.resize(0))?;
            self.filled = self.homes.size();
        }
        Ok(())
    }

    /// Names the units that will be used next, in order, and starts to read the streamed ones.
    pub fn announce(&mut self, units: impl Iterator<Item = UnitId>) {
        let streamed = units.map(|unit| unit.0).filter(|&unit| self.homes.resident(unit).is_none());
        self.upcoming = streamed.collect();
        self.used = 0;
        self.stream.request(self.upcoming.iter().copied());
    }

    /// A unit that the plan never streams.
    pub fn resident(&self, unit: UnitId) -> &S {
        self.homes.resident(unit.0).expect("the unit is resident")
    }

    pub fn with(&mut self, unit: UnitId, mut work: impl FnMut(&S) -> Result<()>) -> Result<()> {
        if let Some(slot) = self.homes.resident(unit.0) {
            return work(slot);
        }
        assert_eq!(self.upcoming[self.used], unit.0, "units are used as they were announced");
        self.used += 1;
        self.stream.consume(self.used - 1..self.used, |ready| work(ready[0].1))
    }

    /// Reads up to `count` units again, and returns the bytes a second.
    pub fn bandwidth(&mut self, count: usize) -> Result<f64> {
        if self.stream.size() > 0 {
            return Ok(self.stream.bandwidth(&self.order[..count.min(self.order.len())])?);
        }
        let (size, before) = (self.homes.size(), self.homes.traffic());
        self.filled = size.saturating_sub(count);
        self.homes.resize(self.filled);
        self.homes.resize(size);
        let start = Instant::now();
        self.fill()?;
        Ok((self.homes.traffic() - before).read_bytes as f64 / start.elapsed().as_secs_f64())
    }

    pub fn residents(&self) -> Vec<&S> {
        self.order.iter().filter_map(|&unit| self.homes.resident(unit)).collect()
    }

    pub fn traffic(&self) -> Traffic {
        self.homes.traffic() + self.stream.traffic()
    }
}
