//! The seam between the forward loop and a device.
//!
//! The calls are block-sized. Activations stay inside the back end, and weights come to it in
//! slots that it allocated and the engine filled. A slot may be refilled as soon as the call that
//! got it returns.
//!
//! A row's result may depend on the step's [`Phase`](crate::Phase), but never on the other rows
//! of the step or on the order of calls to [`Backend::experts`]. The budget decides both, and
//! must not change the answer.

use siskin_model::Slab;
use siskin_pager::{Extent, Slot};

use crate::{Result, Step};

/// The most rows whose logits exist at once.
pub const LOGIT_ROWS: usize = 8;

/// The expert outputs that a back end holds between two calls to [`Backend::fold`]: enough for
/// any one expert of a large step, and for all the experts of a small one.
pub fn staged_rows(capacity: usize, top: usize) -> usize {
    capacity.max(top * capacity.min(16))
}

/// What a back end will take from the budget, known before it takes anything.
pub trait Footprint {
    /// Threads, drivers and the like.
    fn overhead_bytes(&self) -> u64;

    fn slot_bytes(&self, unit: &[Extent]) -> usize;

    /// One sequence's KV cache, once it holds `length` positions.
    fn cache_bytes(&self, length: usize) -> u64;

    /// Activations for a step of this capacity.
    fn scratch_bytes(&self, capacity: usize) -> u64;

    /// The largest capacity that the device can address.
    fn max_capacity(&self) -> usize;

    /// Whether slots, caches and scratch take memory only while in use, so that the engine can
    /// move it between them.
    fn is_elastic(&self) -> bool;
}

/// One expert, and the rows routed to it.
pub struct ExpertWork<'a, S> {
    pub slot: &'a S,
    pub rows: &'a [u32],
    /// The outputs go to the staged rows from this one on.
    pub first_staged: usize,
}

pub trait Backend: Footprint + Send {
    type Slot: Slot;
    /// One sequence's keys and values, and the state of its delta nets.
    type Cache: Send;

    /// Takes the model's small tensors, and the largest capacity that a step will have.
    fn prepare(&mut self, vectors: Vec<Vec<f32>>, capacity: usize) -> Result<()>;

    /// Makes a slot of each size, or of the first `required` and as many more as fit.
    fn slots(&mut self, sizes: &[usize], required: usize) -> Result<Vec<Self::Slot>>;

    fn cache(&mut self, context: usize) -> Result<Self::Cache>;

    fn begin(&mut self, step: &Step) -> Result<()>;

    /// Starts the stream of each `(row of the step, row of the slab)`.
    fn embed(&mut self, slab: &Slab, slot: &Self::Slot, rows: &[(u32, u32)]) -> Result<()>;

    /// Adds the layer's attention or delta net to the stream.
    fn mix(
        &mut self,
        layer: usize,
        slot: &Self::Slot,
        step: &Step,
        caches: &mut [Self::Cache],
    ) -> Result<()>;

    /// Returns each row's router logits, unscaled. No other call of a layer waits for the device.
    /// It comes after the layer's mixer, and may come before it too, for a guess.
    fn route(&mut self, layer: usize, slot: &Self::Slot) -> Result<&[f32]>;

    fn dense(&mut self, layer: usize, slot: &Self::Slot) -> Result<()>;

    /// Norms the experts' input and clears their sum.
    fn begin_experts(&mut self, layer: usize) -> Result<()>;

    /// Runs experts, which come in the order of their staged rows.
    fn experts(&mut self, layer: usize, work: &[ExpertWork<Self::Slot>]) -> Result<()>;

    /// Adds `shares[i]` times staged row `i` to the sum of `rows[i]`, in that order.
    fn fold(&mut self, rows: &[u32], shares: &[f32]) -> Result<()>;

    /// Adds the dense MLP and the experts, whichever the layer has, to the stream.
    fn merge(&mut self, layer: usize) -> Result<()>;

    /// Norms the head's input, for at most [`LOGIT_ROWS`] rows.
    fn begin_head(&mut self, rows: &[u32]) -> Result<()>;

    fn head(&mut self, slab: &Slab, slot: &Self::Slot) -> Result<()>;

    /// Returns the logits of the head's rows, one row after another.
    fn logits(&mut self) -> Result<&mut [f32]>;

    /// The bytes a second at which the device can merely read these slots, if it can tell.
    fn bandwidth(&self, _slots: &[&Self::Slot]) -> Option<f64> {
        None
    }
}
