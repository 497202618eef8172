//! The seam between the forward loop and a device.
//!
//! The types give the order of the calls. A [`Backend`] is loaded and becomes a [`Compute`]. In each
//! layer its mixer returns a [`FeedForward`], which may open an [`ExpertSum`], and must be finished
//! before the next layer can begin. After the last layer comes the [`Head`].
//!
//! Activations stay inside the back end, which may fuse kernels as it likes. Weights come to it in
//! slots that it allocated and the engine filled. A slot may be refilled as soon as the call that
//! got it returns.
//!
//! A row's result may depend on its position and on the batch's [`Phase`](crate::Phase), but never
//! on the other rows or on the order in which experts run. The budget and the other requests decide
//! both, and must not change the answer.

use std::ops::Range;
use std::sync::Arc;

use siskin_model::graph::Value;
use siskin_model::{CacheLayout, Graph, Spec, VocabSlice};
use siskin_pager::Slot;

use crate::{Batch, Choice, Footprint, Plan, Result};

/// A device that a model can be planned for.
pub trait Backend: Footprint {
    type Compute: Compute;

    /// Whether a row has the same bits in both phases. If not, decoded positions are never reused
    /// for a prompt, and a preempted request decodes its answer again.
    const PHASES_AGREE: bool;

    /// Whether it has [`Head::shortlists`].
    const HAS_SHORTLISTS: bool = false;

    /// For a batch's rotations.
    fn cos_sin(angle: f32) -> [f32; 2] {
        let (sine, cosine) = angle.sin_cos();
        [cosine, sine]
    }

    /// The same device for another model.
    fn for_spec(&self, spec: Arc<Spec>) -> Result<Self>
    where
        Self: Sized;

    /// Takes the model's small tensors, and sets up the plan's scratch and KV caches.
    fn load(self, vectors: Vec<Vec<f32>>, plan: &Plan) -> Result<Self::Compute>;
}

/// The caches of the plan's sequences, numbered as in [`Spec::caches`].
pub trait KvStore {
    /// The entries that a cache holds before it wraps around.
    fn entries(&self, layout: CacheLayout) -> usize;

    /// Copies positions out of a cache, as entries of its [`CacheLayout`].
    fn snapshot(
        &mut self,
        sequence: usize,
        cache: usize,
        positions: Range<usize>,
        bytes: &mut [u8],
    ) -> Result<()>;

    fn restore(
        &mut self,
        sequence: usize,
        cache: usize,
        positions: Range<usize>,
        bytes: &[u8],
    ) -> Result<()>;

    /// Takes back a sequence's last `rows`, but not its first, of the decode batch that has just run.
    /// That batch had [`LOGIT_ROWS`](crate::LOGIT_ROWS) rows at most. Keys and values need nothing
    /// done, since later rows overwrite them.
    fn rewind(&mut self, sequence: usize, rows: usize);

    /// Says that a sequence needs `length` positions, before any of them is written. With none, nothing
    /// is left of what it held.
    fn resize(&mut self, sequence: usize, length: usize) -> Result<()>;
}

/// A back end with a model loaded.
pub trait Compute: KvStore + Send {
    type Slot: Slot;

    fn footprint(&self) -> &dyn Footprint;

    /// Makes a slot of each size, side by side as far as the device allows.
    fn slots(&mut self, sizes: &[usize], purpose: Purpose) -> Result<Vec<Self::Slot>>;

    /// Makes paged slots in the KV cache's own memory, for as many of the first sizes as fit.
    fn lend_slots(&mut self, _sizes: &[usize]) -> Vec<Self::Slot> {
        Vec::new()
    }

    /// How many of the first of those the caches leave free at their present sizes.
    fn lent_slots(&self) -> usize {
        0
    }

    /// Whether a slot is filled from its backing while other work runs, so that doing it early pays.
    fn overlaps_copies(&self) -> bool {
        false
    }

    /// Starts a batch, or returns to one that was paused.
    fn begin(&mut self, batch: &Batch) -> Result<()>;

    /// Copies out the first rows of the residual or of a carried value. These are all that passes
    /// from one layer to the next.
    fn read_rows(&mut self, value: Value, rows: &mut [f32]) -> Result<()>;

    fn write_rows(&mut self, value: Value, first_row: usize, rows: &[f32]) -> Result<()>;

    /// Runs a prologue or an epilogue. `slot` has its unit, if it has one.
    fn run_graph(&mut self, graph: &Graph, slot: Option<&Self::Slot>, batch: &Batch) -> Result<()>;

    /// Starts the residual, as wide as the slice, of each `(row of the batch, row of the slice)`.
    fn embed(&mut self, slice: &VocabSlice, slot: &Self::Slot, rows: &[(u32, u32)]) -> Result<()>;

    /// Runs a layer's router ahead of its mixer, to tell which experts to prefetch. Returns its logits,
    /// for the first [`PREDICTED_ROWS`](crate::PREDICTED_ROWS) rows at least.
    fn predict_experts(&mut self, layer: usize, router: &Self::Slot) -> Result<Vec<f32>>;

    /// Runs a layer's mixer on the residual, and returns the rest of the layer.
    fn mix<'a>(
        &'a mut self,
        layer: usize,
        slot: &Self::Slot,
        batch: &Batch,
    ) -> Result<impl FeedForward<Self::Slot> + use<'a, Self>>;

    /// Starts the logits of at most [`LOGIT_ROWS`](crate::LOGIT_ROWS) rows.
    fn head<'a>(
        &'a mut self,
        head: &'a siskin_model::Head,
        rows: &[u32],
    ) -> Result<impl Head<'a, Self::Slot> + use<'a, Self>>;

    /// The bytes a second at which the device can merely read these slots, if it can tell.
    fn bandwidth(&self, _slots: &[&Self::Slot]) -> Option<f64> {
        None
    }
}

/// The second half of a layer: a dense MLP, routed experts, or both on the same input.
pub trait FeedForward<S> {
    /// Runs the router. No other call of a layer waits for the device.
    fn route(&mut self, router: &S, residency: Residency<S>) -> Result<Routed>;

    /// In place of [`Self::route`], for an engine that chooses the experts by itself.
    fn router_logits(&mut self, router: &S) -> Result<Vec<f32>>;

    fn dense(&mut self, slot: &S) -> Result<()>;

    /// Starts the sum of the chosen experts.
    fn experts(&mut self) -> impl ExpertSum<S>;

    /// Adds the dense MLP and the experts, whichever the layer has, to the residual.
    fn finish(self) -> Result<()>;
}

/// Where a layer's experts are.
pub enum Residency<'a, S> {
    /// In a row of fixed slots, of which these are the first and the last.
    Fixed([&'a S; 2]),
    /// In a cache. If the next layer's will be predicted, a device may do that now, with its router.
    Paged { next_router: Option<&'a S> },
}

pub enum Routed {
    /// Each row's experts in turn, which the engine must supply.
    Choices(Vec<Choice>),
    /// The experts were resident, and the device runs them without telling the host which.
    OnDevice,
}

/// The weighted sum of each row's experts. Their outputs are staged, and then added in a fixed order.
pub trait ExpertSum<S> {
    /// How many outputs can be staged at once.
    fn staged_rows(&self) -> usize;

    /// Runs experts, which come in the order of their staged rows.
    fn run(&mut self, work: &[ExpertWork<S>]) -> Result<()>;

    /// Adds `weights[i]` times staged row `i` to the sum of `rows[i]`, in that order.
    fn accumulate(&mut self, rows: &[u32], weights: &[f32]) -> Result<()>;
}

/// One expert, and the rows routed to it.
pub struct ExpertWork<'a, S> {
    pub slot: &'a S,
    pub rows: &'a [u32],
    /// The outputs go to the staged rows from this one on.
    pub first_staged: usize,
}

/// The output projection, a slice of the vocabulary at a time.
pub trait Head<'a, S>: Sized {
    fn project(&mut self, slice: &VocabSlice, slot: &S) -> Result<()>;

    /// Returns the logits, one row after another.
    fn finish(self) -> Result<&'a mut [f32]>;

    /// In place of [`Self::finish`], for a device from which all the logits would be slow to come.
    fn shortlists(self) -> Result<Vec<Shortlist>> {
        unreachable!("this back end has none")
    }
}

/// What a sampler with a small top-k needs of a row of logits.
pub struct Shortlist {
    /// The likeliest tokens and some others, in ascending order.
    pub tokens: Vec<u32>,
    pub logits: Vec<f32>,
    /// The sum of `exp(logit - highest logit)` over the whole vocabulary.
    pub total_weight: f64,
}

impl Shortlist {
    /// It has this many of the likeliest tokens.
    pub const LEAST: usize = 64;
}

/// What slots are for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Each keeps its unit for as long as a step runs.
    Fixed,
    /// Units come and go.
    Paged,
    /// Host memory, from which a card's paged slots are filled.
    Backing,
}
