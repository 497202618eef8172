//! What a plan puts in each tier at a given moment.

use super::{Plan, Tier};
use crate::Footprint;
use crate::batch::capacity_for;

/// Dense units in flight when they are streamed: this layer's two, and the next layer's first.
const STREAM_SLOTS: usize = 3;

/// Where a tier's budget goes at one moment, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Breakdown {
    /// With the working memory.
    pub program: u64,
    pub text: u64,
    pub kv: u64,
    pub scratch: u64,
    pub dense: u64,
    /// The slots through which the other dense weights pass.
    pub stream: u64,
    pub experts: u64,
    /// Dense units that stay in memory, counted in the plan's order.
    pub resident_units: usize,
    pub stream_slots: usize,
    pub expert_slots: usize,
}

impl Breakdown {
    pub fn weights(&self) -> u64 {
        self.dense + self.stream + self.experts
    }

    pub fn total(&self) -> u64 {
        self.program + self.text + self.kv + self.scratch + self.weights()
    }

    /// Fills the least budget in whole MiB that holds these parts and their page tables.
    pub(super) fn rounded_up(mut self, tier: Tier) -> Self {
        let page_tables = if tier == Tier::Host { self.total() / 511 + 1 } else { 0 };
        self.program += (self.total() + page_tables).next_multiple_of(1 << 20) - self.total();
        self
    }
}

impl Plan {
    /// The compute tier's division while decoding at the end of the context.
    pub fn decoding(&self, device: &dyn Footprint) -> Breakdown {
        self.during(device, self.kv_bytes(device), 1)
    }

    /// The same during the largest prefill.
    pub fn prefilling(&self, device: &dyn Footprint) -> Breakdown {
        self.during(device, self.kv_bytes(device), self.chunk)
    }

    /// The same during a step of `rows`, while the caches and reservations take `held` bytes.
    pub(crate) fn during(&self, device: &dyn Footprint, held: u64, rows: usize) -> Breakdown {
        let budget = self.budget(self.compute_tier());
        match device.is_elastic() {
            true => self.divide(device, budget, held, capacity_for(rows)),
            false => self.divide(device, budget, self.kv_bytes(device), self.chunk),
        }
    }

    /// The host's division, if there is a card. Its slots back the card's: first for the dense
    /// weights that are streamed, and then for experts.
    pub fn behind_card(&self, device: &dyn Footprint) -> Option<Breakdown> {
        let (budget, card) = (self.card_budget.and(Some(self.host_budget))?, self.decoding(device));
        let mut parts = self.host_parts(self.chunk);
        parts.program += host_page_table_bytes(budget);
        let slots = |parts: &Breakdown, bytes: usize, wanted: usize| {
            let count = wanted.min((budget - parts.total()) as usize / bytes.max(1));
            (count, (count * bytes) as u64)
        };
        // A token needs one slice of an embedding, so streaming only those comes after experts.
        let streamed = self.dense.len() - card.resident_units;
        let slot_bytes =
            self.dense[card.resident_units..].iter().map(|unit| unit.1).max().unwrap_or(0);
        let wanted = if card.resident_units < self.per_token_units { streamed } else { 0 };
        (parts.stream_slots, parts.stream) = slots(&parts, slot_bytes, wanted);
        if !self.fixes_experts(device) {
            parts.expert_slots = self.classes.fitting(budget - parts.total());
            parts.experts = self.classes.bytes(parts.expert_slots);
        }
        if card.resident_units >= self.per_token_units {
            (parts.stream_slots, parts.stream) = slots(&parts, slot_bytes, streamed);
        }
        Some(parts)
    }

    /// The slots for streamed dense weights that any moment needs, even while reservations take all that they can.
    pub(crate) fn most_stream_slots(&self, device: &dyn Footprint) -> usize {
        if device.is_elastic() { STREAM_SLOTS } else { self.prefilling(device).stream_slots }
    }

    /// Whether every expert is read at the start, into a slot that it keeps.
    pub(crate) fn fixes_experts(&self, device: &dyn Footprint) -> bool {
        !device.is_elastic() && self.decoding(device).expert_slots == self.expert_count
    }

    /// The dense weights that this division reads again for every token.
    pub fn streamed_bytes(&self, parts: &Breakdown) -> u64 {
        self.bytes_of(self.per_token_units).saturating_sub(parts.dense)
    }

    /// What a tier holds at the worst moment if no weight stays that can be streamed.
    pub(super) fn least(&self, tier: Tier, device: &dyn Footprint) -> Breakdown {
        match tier == self.compute_tier() {
            true => self.divide(device, 0, self.kv_bytes(device), self.chunk),
            false => self.host_parts(self.chunk),
        }
    }

    /// A tier's budget beyond its least, or `None` if it does not hold even that.
    pub(super) fn surplus(&self, tier: Tier, device: &dyn Footprint) -> Option<u64> {
        let page_tables =
            if tier == Tier::Host { host_page_table_bytes(self.host_budget) } else { 0 };
        self.budget(tier).checked_sub(self.least(tier, device).total() + page_tables)
    }

    pub(super) fn fits(&self, tier: Tier, device: &dyn Footprint) -> bool {
        self.surplus(tier, device).is_some()
    }

    /// Divides a budget for the compute tier. Keeps the dense weights first, since each of their
    /// bytes is used for every token, and gives the rest to experts. Exceeds the budget if even the
    /// least does not fit.
    fn divide(&self, device: &dyn Footprint, budget: u64, kv: u64, capacity: usize) -> Breakdown {
        let mut host = Breakdown::default();
        if self.compute_tier() == Tier::Host {
            host = self.host_parts(capacity);
            host.program += host_page_table_bytes(budget);
        }
        let mut parts = Breakdown {
            program: host.program + device.slack_bytes(),
            scratch: host.scratch
                + device.scratch_bytes(capacity)
                + self.card_vector_bytes
                + self.sequences as u64 * device.page_table_bytes(self.context),
            text: host.text,
            kv,
            resident_units: self.dense.len(),
            dense: self.bytes_of(self.dense.len()),
            experts: self.classes.bytes(self.least_expert_slots),
            ..Breakdown::default()
        };
        let stream = (STREAM_SLOTS * self.stream_slot_bytes) as u64;
        // A token reads one row of an embedding, so any expert is a better use of the memory.
        let others = self.classes.bytes(self.expert_count) - parts.experts;
        let crowded = others > 0 && parts.total() + others > budget;
        let saves = |units: usize| self.bytes_of(units) + stream < parts.dense;
        let most = if crowded && saves(self.per_token_units) {
            self.per_token_units
        } else {
            self.dense.len()
        };
        if most < self.dense.len() || parts.total() > budget && saves(self.routers) {
            (parts.stream, parts.stream_slots) = (stream, STREAM_SLOTS);
            while parts.resident_units > if parts.total() > budget { self.routers } else { most } {
                parts.resident_units -= 1;
                parts.dense -= self.dense[parts.resident_units].1 as u64;
            }
        }
        parts.expert_slots =
            self.classes.fitting(parts.experts + budget.saturating_sub(parts.total()));
        parts.experts = self.classes.bytes(parts.expert_slots);
        parts
    }

    /// What stays with the host, whatever the device.
    fn host_parts(&self, capacity: usize) -> Breakdown {
        let (program, text) = (self.program_bytes + self.working_bytes, self.text_bytes);
        let scratch = capacity as u64 * self.row_bytes;
        let kv = self.spare_bytes + capacity as u64 * self.paused_row_bytes;
        Breakdown { program, text, scratch, kv, ..Breakdown::default() }
    }

    /// In the compute tier.
    fn kv_bytes(&self, device: &dyn Footprint) -> u64 {
        let on_host = self.compute_tier() == Tier::Host;
        let beside = if on_host { self.host_parts(self.chunk).kv } else { 0 };
        self.guaranteed_sequences as u64 * device.cache_bytes(self.context) + beside
    }

    pub(super) fn bytes_of(&self, units: usize) -> u64 {
        self.dense[..units].iter().map(|unit| unit.1 as u64).sum()
    }
}

/// The kernel charges a process eight bytes for each page that it maps.
fn host_page_table_bytes(budget: u64) -> u64 {
    budget / 512
}
