//! What an [`Engine`](crate::Engine) does, whatever its back end: one trait for each job.

use std::ops::Range;

use siskin_model::Coordinates;
use siskin_pager::{Access, Presence, Traffic};

use crate::{Breakdown, LayerGroup, Phase, Plan, Profile, Result, Sequence, Shortlist};

/// Tokens to append to a sequence.
#[derive(Clone, Copy)]
pub struct InputSpan<'a> {
    pub sequence: usize,
    pub tokens: &'a [u32],
}

/// What an encoder has made for some [image tokens](crate::image_tokens) of a step.
#[derive(Clone, Copy)]
pub struct ImageRows<'a> {
    pub first_row: usize,
    pub rows: &'a [f32],
}

/// Totals since the engine was loaded.
#[derive(Clone, Copy, Debug)]
pub struct Statistics {
    pub experts: Traffic,
    pub dense: Traffic,
}

impl Statistics {
    pub fn since(&self, earlier: &Self) -> Self {
        Self { experts: self.experts - earlier.experts, dense: self.dense - earlier.dense }
    }

    pub fn total(&self) -> Traffic {
        self.experts + self.dense
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertState {
    pub presence: Presence,
    /// If its layer's last step used it: whether that took a read. It may have been evicted since.
    pub missed: Option<bool>,
}

/// An engine with its back end's type erased.
pub trait Runner: Executor + Encode + KvCache + HostMemory + Monitor + Send {}

impl<T: Executor + Encode + KvCache + HostMemory + Monitor + Send> Runner for T {}

/// Runs steps. A step is one forward pass over a batch, and advances a layer at a time.
pub trait Executor {
    fn plan(&self) -> &Plan;

    /// As [`Backend::PHASES_AGREE`](crate::Backend::PHASES_AGREE).
    fn phases_agree(&self) -> bool;

    /// Starts a step of one to [`Plan::chunk`] rows, with at most one span for each sequence.
    /// A sequence whose last step was left unfinished must be truncated first.
    ///
    /// An unfinished step of other sequences is paused. A shared plan has memory for two such.
    fn begin(&mut self, phase: Phase, spans: &[InputSpan], images: &[ImageRows]) -> Result<()>;

    /// Returns to the unfinished step that a sequence is in.
    fn resume(&mut self, sequence: usize) -> Result<()>;

    /// Gives up the unfinished step that a sequence is in, if there is one.
    fn cancel(&mut self, sequence: usize);

    /// Runs the step's next layer, and tells whether more remain.
    fn advance(&mut self) -> Result<bool>;

    fn has_drafter(&self) -> bool;

    /// Runs the drafter on the last token of each span, as a step with a row for each. A span has the token
    /// that was sampled after its sequence's last step, and those that the calls since have drafted.
    fn draft(&mut self, spans: &[InputSpan]) -> Result<()>;

    /// The logits of up to [`LOGIT_ROWS`](crate::LOGIT_ROWS) rows of the finished step.
    fn logits(&mut self, rows: &[u32]) -> Result<&mut [f32]>;

    /// As [`Backend::HAS_SHORTLISTS`](crate::Backend::HAS_SHORTLISTS).
    fn has_shortlists(&self) -> bool;

    /// Like [`Self::logits`], for a back end that has them.
    fn shortlists(&mut self, rows: &[u32]) -> Result<Vec<Shortlist>>;

    /// Runs a whole step.
    fn step(&mut self, phase: Phase, spans: &[InputSpan]) -> Result<()> {
        self.begin(phase, spans, &[])?;
        while self.advance()? {}
        Ok(())
    }
}

/// Begins and ends the steps of an [encoder](siskin_model::Encoder), which [advance](Executor::advance)
/// like any others. They have up to [`Plan::chunk`] rows, and no input exceeds the context.
pub trait Encode {
    fn begin_texts(&mut self, texts: &[Vec<u32>]) -> Result<()>;

    /// Starts on one tile of an image. `pixels` writes the values of a patch.
    fn begin_patches(
        &mut self,
        patches: &[Coordinates],
        pixels: &dyn Fn(Coordinates, &mut [f32]),
    ) -> Result<()>;

    /// Copies out the result of the finished step.
    fn read_encoding(&mut self, rows: &mut [f32]) -> Result<()>;
}

/// Truncates, snapshots and restores the sequences' caches.
pub trait KvCache {
    fn layer_groups(&self) -> &[LayerGroup];

    fn sequence(&self, index: usize) -> &Sequence;

    /// Makes a sequence stand for these tokens. Returns, for each layer group, the positions that
    /// must be [restored](Self::restore) before its next step.
    fn restore_prefix(&mut self, sequence: usize, tokens: &[u32]) -> Result<Vec<Range<usize>>>;

    /// Copies positions out of a layer, as entries of its [`CacheLayout`](siskin_model::CacheLayout).
    fn snapshot(
        &mut self,
        sequence: usize,
        cache: usize,
        positions: Range<usize>,
        bytes: &mut [u8],
    ) -> Result<()>;

    /// The inverse of [`Self::snapshot`].
    fn restore(
        &mut self,
        sequence: usize,
        cache: usize,
        positions: Range<usize>,
        bytes: &[u8],
    ) -> Result<()>;

    /// Keeps the first `length` of a sequence's reusable tokens, or none if a layer has overwritten
    /// what that would need. Returns how many it kept.
    fn truncate(&mut self, sequence: usize, length: usize) -> Result<usize> {
        let held = self.sequence(sequence);
        let length = if held.can_truncate_to(self.layer_groups(), length) { length } else { 0 };
        let tokens = held.reusable()[..length].to_vec();
        self.restore_prefix(sequence, &tokens).map(|_| length)
    }

    /// How far one decode step of up to [`LOGIT_ROWS`](crate::LOGIT_ROWS) rows may take a sequence, if
    /// it is to be [rewound](Self::rewind) to `length` afterwards.
    fn rewindable_until(&self, length: usize) -> usize;

    /// Takes back some of the tokens of the step that has just run, such as a rejected draft.
    fn rewind(&mut self, sequence: usize, length: usize);

    fn clear(&mut self, sequence: usize) -> Result<()> {
        self.restore_prefix(sequence, &[]).map(drop)
    }
}

/// Moves the host's memory between the weights and everything else.
pub trait HostMemory {
    /// The bytes that sequences and a prefix cache may take together.
    fn kv_capacity(&self) -> u64;

    /// What a sequence of this length takes of [that](Self::kv_capacity).
    fn sequence_bytes(&self, length: usize) -> u64;

    /// Evicts weights for a prefix cache that is about to have this size.
    fn reserve_for_prefix_cache(&mut self, bytes: u64) -> Result<()>;

    /// Keeps this many bytes free for reservations, up to [`Plan::reclaimable_bytes`].
    fn reserve_for_ledger(&mut self, bytes: u64) -> Result<()>;

    /// Lets the expert cache take this many bytes more than it holds now, or fewer if it is negative.
    /// A GPU's slots give nothing back.
    fn limit_experts(&mut self, surplus: i64) -> Result<()>;

    /// Reads experts into the slots that are empty, unless `goes_on` ends that early.
    fn warm(&mut self, goes_on: &dyn Fn() -> bool) -> Result<()>;
}

/// Figures for metrics, the app and benchmarks.
pub trait Monitor {
    fn statistics(&self) -> Statistics;

    /// What it holds of the host's budget now, without the working memory.
    fn usage(&self) -> Breakdown;

    /// For each layer that has experts, each of them.
    fn expert_map(&self) -> Vec<Vec<ExpertState>>;

    /// What has happened since the last call.
    fn take_profile(&mut self) -> Profile;

    fn access(&self) -> Access;

    /// The bytes a second at which random experts arrive, or dense weights if no experts are
    /// paged. Empties the experts' cache.
    fn disk_bandwidth(&mut self) -> Result<f64>;

    /// The bytes a second at which the device can merely read its weights.
    fn memory_bandwidth(&self) -> Option<f64>;
}
