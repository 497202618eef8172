//! The memory that a back end takes, by arithmetic.

use siskin_model::Spec;
use siskin_model::graph::{Place, Value};
use siskin_pager::Extent;

/// The most rows whose logits exist at once.
pub const LOGIT_ROWS: usize = 8;
/// The most rows of a batch whose experts' outputs are all staged at once.
pub const SMALL_BATCH: usize = 16;
/// The rows of a batch whose experts are predicted. They name more than can be prefetched.
pub const PREDICTED_ROWS: usize = 128;

/// What a back end will take from the budget, known before it takes anything.
pub trait Footprint {
    /// The host's memory for threads, drivers and the like.
    fn overhead_bytes(&self) -> u64;

    /// The part of that which a second model on the same device does not take again.
    fn driver_bytes(&self) -> u64 {
        0
    }

    /// What a card loses by rounding allocations up.
    fn slack_bytes(&self) -> u64 {
        0
    }

    fn slot_bytes(&self, unit: &[Extent]) -> usize;

    /// One sequence's KV cache, once it holds `length` positions.
    fn cache_bytes(&self, length: usize) -> u64;

    /// What each sequence takes from the start, to say where its pages are.
    fn page_table_bytes(&self, _context: usize) -> u64 {
        0
    }

    /// Activations for a batch of this capacity.
    fn scratch_bytes(&self, capacity: usize) -> u64;

    /// The largest capacity that the device can address.
    fn max_capacity(&self) -> usize;

    /// Whether it can address this many KV caches of this length.
    fn can_address(&self, _context: usize, _sequences: usize) -> bool {
        true
    }

    /// The most of the host's memory that it can work on, if it has such a limit.
    fn working_set_bytes(&self) -> Option<u64> {
        None
    }

    /// Whether the KV cache, which it takes at once, holds experts wherever it is not in use.
    fn lends_cache(&self) -> bool {
        false
    }

    /// Whether slots, caches and scratch take memory only while in use, so that the engine can
    /// move it between them.
    fn is_elastic(&self) -> bool;
}

/// The floats of the activations that every back end needs for a batch.
#[derive(Clone, Copy)]
pub struct ScratchSizes {
    /// The expert outputs that are staged at once: enough for any one expert of a large batch, and
    /// for all the experts of a small one.
    pub staged_rows: usize,
    /// The residual, and each other activation with a row of the hidden size for every token.
    pub residual: usize,
    pub staged: usize,
    /// Projections side by side: gate and up, or all of a mixer's.
    pub projected: usize,
    /// The input of an MLP's down projection, or of a mixer's output projection.
    pub intermediate: usize,
    pub router_logits: usize,
    /// The carried values, and then the temporary ones of a graph.
    pub values: usize,
    carried: usize,
    capacity: usize,
    ubatch: usize,
}

impl ScratchSizes {
    /// Mixers and the dense MLP are wide, so they take at most `ubatch` of the rows at a time.
    pub fn new(spec: &Spec, capacity: usize, ubatch: usize) -> Self {
        let ubatch = ubatch.min(capacity);
        let staged_rows = match spec.top_k() {
            0 => 0,
            top_k => capacity.max(top_k * capacity.min(SMALL_BATCH)),
        };
        let mlp = spec.widest_mlp(ubatch, staged_rows);
        let [projected, mixed] = spec.widest_mixer();
        // Attention takes a block whole.
        let attended = ubatch.max(spec.longest_block.min(capacity));
        let attention = spec.most(|it| it.mixer.attention().map_or(0, |it| it.output.columns));
        let carried = capacity * spec.carried_floats();
        let temporary = spec.graphs().map(|graph| graph.temporary_floats).max().unwrap_or(0);
        Self {
            values: carried + ubatch * temporary,
            carried,
            capacity,
            ubatch,
            staged_rows,
            residual: capacity * spec.hidden_size,
            staged: staged_rows * spec.hidden_size,
            projected: (2 * mlp).max(attended * projected),
            intermediate: mlp.max(ubatch * mixed).max(attended * attention),
            router_logits: capacity * spec.most_experts().max(1),
        }
    }

    /// Where a value has the first row of a ubatch: in the residual, among the `values`, or in its vector.
    pub fn start(&self, Value { place, width }: Value, first_row: usize) -> usize {
        match place {
            Place::Residual => first_row * width,
            Place::Carried(before) => before * self.capacity + first_row * width,
            Place::Temporary(before) => self.carried + before * self.ubatch,
            Place::Vector(_) => 0,
        }
    }
}
