//! Adds to the smallest plan what its budgets can hold.

use super::{Breakdown, CHUNKS, Plan, PlanRequest, Tier};
use crate::Footprint;

/// A GPU takes its whole KV cache at once, so its default context stops here.
const LONGEST_GPU_CONTEXT: usize = 32768;

impl Plan {
    pub(super) fn grow(
        &mut self,
        request: &PlanRequest,
        max_context: usize,
        device: &dyn Footprint,
    ) {
        if request.context.is_none() && !self.is_encoder {
            self.grow_context(max_context, device);
        }
        if !self.is_encoder {
            self.grow_chunk(device);
        }
        if !device.is_elastic() {
            self.optional_working_bytes =
                self.cheap_bytes(16, device).min(request.wanted_working_bytes);
            self.working_bytes += self.optional_working_bytes;
        }
        if request.shared && self.is_encoder {
            // They are only places in its queue, since each step is whole.
            self.sequences = if device.is_elastic() { request.sequences } else { 1 };
        } else if request.shared {
            self.add_sequences(request.sequences, device);
            self.spare_bytes = self.cheap_bytes(4, device).min(self.host_budget / 4);
        }
        self.reclaimable_bytes = match device.is_elastic() {
            true => self.surplus(Tier::Host, device).unwrap_or(0),
            false => self.host_budget - self.host(device).parts.total(),
        };
    }

    /// Doubles the context while that takes at most a quarter of the memory for experts, or memory
    /// that they have no use for. A GPU that holds all the experts keeps them, and one that would
    /// pay for a context never used gives up an eighth.
    fn grow_context(&mut self, longest: usize, device: &dyn Footprint) {
        let limit = if device.is_elastic() { longest } else { longest.min(LONGEST_GPU_CONTEXT) };
        let kept_eighths = if device.is_elastic() { 6 } else { self.kept_eighths(6, device) };
        let first = self.decoding(device);
        while self.context < limit {
            let longer = Self { context: limit.min(2 * self.context), ..self.clone() };
            let with = longer.prefilling(device);
            if !longer.holds(&with, device)
                || with.resident_units < self.per_token_units
                || 8 * with.expert_slots < kept_eighths * first.expert_slots
                || !device.can_address(longer.context, longer.guaranteed_sequences)
            {
                return;
            }
            *self = longer;
        }
    }

    /// Doubles the chunk while it fits. Scratch that is never given back gets a small share.
    fn grow_chunk(&mut self, device: &dyn Footprint) {
        let most_scratch =
            self.budget(self.compute_tier()) / if device.is_elastic() { 4 } else { 16 };
        while self.chunk < CHUNKS[1].min(self.context * self.sequences) {
            let larger = Self { chunk: (self.chunk + 1).next_power_of_two(), ..self.clone() };
            let with = larger.prefilling(device);
            if larger.chunk > device.max_capacity()
                || !larger.holds(&with, device)
                || with.scratch > most_scratch
                || self.fixes_experts(device) && with.expert_slots < self.expert_count
            {
                return;
            }
            *self = larger;
        }
    }

    /// How much of its expert slots a GPU keeps from a larger KV cache.
    fn kept_eighths(&self, if_lent: usize, device: &dyn Footprint) -> usize {
        match device.lends_cache() {
            _ if self.fixes_experts(device) => 8,
            true => if_lent,
            false => 7,
        }
    }

    /// Where each sequence has a whole cache, they may displace half of the experts once they are full.
    fn add_sequences(&mut self, wanted: usize, device: &dyn Footprint) {
        if device.is_elastic() {
            self.sequences = wanted;
        }
        let (first, kept_eighths) = (self.decoding(device), self.kept_eighths(4, device));
        while self.sequences < wanted {
            let sequences = self.sequences + 1;
            let more = Self { sequences, guaranteed_sequences: sequences, ..self.clone() };
            let with = more.decoding(device);
            if !more.holds(&with, device)
                || !device.can_address(self.context, sequences)
                || with.resident_units < first.resident_units
                || 8 * with.expert_slots < kept_eighths * first.expert_slots
            {
                return;
            }
            *self = more;
        }
    }

    /// Whether the compute tier holds this division, and every tier its least.
    fn holds(&self, parts: &Breakdown, device: &dyn Footprint) -> bool {
        parts.total() <= self.budget(self.compute_tier())
            && self.tiers().all(|tier| self.fits(tier, device))
    }

    /// The host's memory that no weights have a use for, and one in `divisor` of its expert slots
    /// unless they hold all the experts.
    fn cheap_bytes(&self, divisor: usize, device: &dyn Footprint) -> u64 {
        let parts = self.host(device).parts;
        let slots = parts.expert_slots.saturating_sub(self.least_expert_slots);
        let yielded = if parts.expert_slots == self.expert_count { 0 } else { slots / divisor };
        let cheap = self.host_budget - parts.total() + (yielded * self.expert_slot_bytes) as u64;
        cheap.min(self.surplus(Tier::Host, device).unwrap_or(0))
    }
}
