//! Divides the budget of each tier of memory by arithmetic, before anything is allocated.
//!
//! [`Plan::new`] starts from the smallest plan that runs, and adds what fits (`growth`). The bytes
//! that any plan takes are worked out in `division`.

mod classes;
mod division;
mod growth;

use std::sync::Arc;

use siskin_model::{Spec, Storage, UnitId};
use siskin_pager::Extent;

use self::classes::SizeClasses;
pub use self::division::Breakdown;
use crate::batch::capacity_for;
use crate::table::TableReader;
use crate::{DeviceError, Error, Footprint, LOGIT_ROWS, Result};

/// The program's code and stacks, the model's tables, and the heap's slack.
const PROGRAM_BYTES: u64 = 16 << 20;
/// The working memory of any plan: enough for the prompt of a single request.
pub const LEAST_WORKING_BYTES: u64 = 12 << 20;
const DEFAULT_CONTEXT: usize = 4096;
/// What an encoder takes beside its model: its read threads, and the rows that it prepares.
const TOWER_PROGRAM_BYTES: u64 = 4 << 20;
/// The shortest and the longest prefill chunk. Each may read every expert once.
const CHUNKS: [usize; 2] = [64, 4096];

/// A kind of memory that has a budget of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// The process's memory.
    Host,
    /// A GPU's own.
    Card,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct PlanRequest {
    /// For the host's memory.
    pub budget: u64,
    /// A second budget, for a device that has memory of its own.
    pub card_budget: Option<u64>,
    /// By default 4,096 tokens, or more if that costs little.
    pub context: Option<usize>,
    /// The sequences that can be open at once, each with a whole context.
    pub sequences: usize,
    /// Whether just one sequence is sure of a whole context. The others, paused steps and a prompt
    /// cache then share what can be spared, and there may be fewer sequences than were asked for.
    pub shared: bool,
    /// The caller's tokenizer.
    pub text_bytes: u64,
    /// Whatever else the caller holds for as long as the model.
    pub other_bytes: u64,
    /// The same on the card.
    pub other_card_bytes: u64,
    /// Working memory beyond the least, for reservations in a [`Ledger`](crate::Ledger).
    pub working_bytes: u64,
    /// More of it, as far as that costs little, for a device that cannot evict weights later.
    pub wanted_working_bytes: u64,
}

/// One tier's part of a plan, while decoding at the end of the context.
#[derive(Clone, Copy, Debug)]
pub struct TierPlan {
    pub budget: u64,
    /// The least budget that runs this context.
    pub least_budget: u64,
    /// The least with which the request has a plan at all: its context may have grown.
    pub least_for_request: u64,
    pub parts: Breakdown,
}

#[derive(Clone, Debug)]
pub struct Plan {
    host_budget: u64,
    card_budget: Option<u64>,
    pub context: usize,
    /// As it was before it grew.
    first_context: usize,
    pub sequences: usize,
    /// As [`PlanRequest::shared`].
    shared: bool,
    /// The sequences that are sure of a whole context.
    pub(crate) guaranteed_sequences: usize,
    /// The host's memory for the others, and for a prompt cache.
    pub(crate) spare_bytes: u64,
    /// The host's memory that is always free for reservations.
    pub working_bytes: u64,
    /// The part of that which was added because it fitted.
    optional_working_bytes: u64,
    /// What reservations can have beyond that, once weights have been evicted.
    pub reclaimable_bytes: u64,
    pub layers: usize,
    /// The most rows in a step.
    pub chunk: usize,
    /// Enough for any [block](Spec::longest_block).
    least_chunk: usize,
    /// Whether each input is one block, so that a step needs no more rows than the context.
    is_encoder: bool,
    /// Whether an image must be within one step.
    pub has_blocks: bool,
    pub expert_count: usize,
    /// On average.
    pub expert_slot_bytes: usize,
    pub(crate) classes: Arc<SizeClasses>,
    /// Dense units with their slots' sizes. The last are the first to be streamed.
    pub(crate) dense: Vec<(UnitId, usize)>,
    pub(crate) stream_slot_bytes: usize,
    pub(crate) least_expert_slots: usize,
    /// Routers come first in `dense`, and are never streamed.
    routers: usize,
    /// The units of `dense` that every token uses. The others are an embedding's.
    per_token_units: usize,
    program_bytes: u64,
    text_bytes: u64,
    /// A card's copy of the small vectors, each of them aligned, and what the caller has there.
    card_vector_bytes: u64,
    /// What the engine itself holds for each row of a step.
    row_bytes: u64,
    /// For each row of a chunk, the residuals of two paused steps.
    paused_row_bytes: u64,
}

impl Plan {
    pub fn new(
        spec: &Spec,
        storage: &Storage,
        device: &dyn Footprint,
        request: PlanRequest,
    ) -> Result<Self> {
        let context = request.context.unwrap_or(DEFAULT_CONTEXT.min(spec.max_context));
        if !(1..=spec.max_context).contains(&context) {
            return Err(Error::BadContext { context, limit: spec.max_context });
        }
        let limit = device.working_set_bytes().unwrap_or(u64::MAX);
        let request = PlanRequest { budget: request.budget.min(limit), ..request };
        let mut plan = Self::smallest(spec, storage, device, request, context);
        plan.check(device).map_err(|error| match error {
            Error::BudgetTooSmall { least, .. } if least.total() > limit => {
                let needed = least.total();
                DeviceError::WorkingSetTooSmall { needed, context, limit }.into()
            }
            other => other,
        })?;
        plan.grow(&request, spec.max_context, device);
        Ok(plan)
    }

    /// The plan of an image encoder beside its model, whose budgets are just what it needs. Its weights
    /// are streamed unless it is `resident`.
    pub fn of_tower(
        spec: &Spec,
        storage: &Storage,
        device: &dyn Footprint,
        has_card: bool,
        resident: bool,
    ) -> Self {
        let request = PlanRequest {
            card_budget: has_card.then_some(0),
            sequences: 1,
            ..PlanRequest::default()
        };
        let mut plan = Self::smallest(spec, storage, device, request, spec.max_context);
        plan.program_bytes += TOWER_PROGRAM_BYTES;
        plan.program_bytes -= PROGRAM_BYTES + device.driver_bytes();
        plan.working_bytes = 0;
        let [host, card] = [Tier::Host, Tier::Card].map(|tier| {
            let mut least = plan.least(tier, device);
            if resident && tier == plan.compute_tier() {
                (least.dense, least.stream) = (plan.bytes_of(plan.dense.len()), 0);
            }
            least.rounded_up(tier).total()
        });
        Self { host_budget: host, card_budget: has_card.then_some(card), ..plan }
    }

    fn smallest(
        spec: &Spec,
        storage: &Storage,
        device: &dyn Footprint,
        request: PlanRequest,
        context: usize,
    ) -> Self {
        let size = |unit: UnitId| device.slot_bytes(&extents(storage, unit));
        let per_token = per_token_units(spec);
        let embedding =
            spec.embedding.iter().map(|slice| slice.unit).filter(|unit| !per_token.contains(unit));
        let dense: Vec<_> =
            per_token.iter().copied().chain(embedding).map(|unit| (unit, size(unit))).collect();
        let routers = spec.moe_layers().count();
        let layers = spec.moe_layers().map(|moe| {
            (moe.units.iter().map(|&unit| size(unit)).fold(1, usize::max), moe.units.len())
        });
        let classes = SizeClasses::new(&Vec::from_iter(layers));
        let expert_count = classes.slots.len();
        // The sampler's candidates take as much as three rows of logits.
        let logits = (LOGIT_ROWS + 3) * spec.vocabulary * 4;
        let rotations: usize = spec.ropes.iter().map(|rope| rope.pairs() * 8).sum();
        let (top_k, sequences) = (spec.top_k(), if request.shared { 1 } else { request.sequences });
        let least_chunk = capacity_for(spec.longest_block.min(context)).max(CHUNKS[0]);
        // The host pools an embedding model's rows.
        let pooled = spec.embedder.map_or(0, |_| 4 * spec.hidden_size);
        let paused = request.shared && spec.encoder.is_none();
        Self {
            host_budget: request.budget,
            card_budget: request.card_budget,
            context,
            first_context: context,
            sequences,
            shared: request.shared,
            guaranteed_sequences: sequences,
            spare_bytes: 0,
            working_bytes: LEAST_WORKING_BYTES + request.working_bytes,
            optional_working_bytes: 0,
            reclaimable_bytes: 0,
            layers: spec.depth(),
            chunk: least_chunk,
            least_chunk,
            is_encoder: spec.encoder.is_some(),
            has_blocks: spec.longest_block > 0,
            expert_count,
            expert_slot_bytes: (classes.bytes(expert_count) as usize / expert_count.max(1)).max(1),
            stream_slot_bytes: dense[routers..].iter().map(|unit| unit.1).max().unwrap_or(0),
            dense,
            least_expert_slots: top_k.max(classes.count()),
            classes: classes.into(),
            routers,
            per_token_units: per_token.len(),
            program_bytes: PROGRAM_BYTES
                + request.other_bytes
                + device.overhead_bytes()
                + 2 * (storage.vector_bytes() + storage.index_bytes())
                + spec.table.as_ref().map_or(0, TableReader::bytes)
                + logits as u64,
            text_bytes: request.text_bytes,
            card_vector_bytes: request.card_budget.map_or(0, |_| {
                request.other_card_bytes
                    + storage.vector_bytes()
                    + 16 * storage.vectors.len() as u64
            }),
            row_bytes: (rotations + 64 * top_k + pooled) as u64,
            paused_row_bytes: u64::from(paused)
                * 2
                * (4 * (spec.hidden_size + spec.carried_floats()) + rotations) as u64,
        }
    }

    /// Refuses the first tier whose budget cannot hold the least that it must.
    fn check(&self, device: &dyn Footprint) -> Result<()> {
        let Some(tier) = self.tiers().find(|&tier| !self.fits(tier, device)) else { return Ok(()) };
        Err(Error::BudgetTooSmall {
            tier,
            budget: self.budget(tier),
            context: self.context,
            least: self.least(tier, device).rounded_up(tier).into(),
            shorter_fits: Self { context: 1, ..self.clone() }.fits(tier, device),
        })
    }

    /// Whether this plan, which has a drafter, promises to be faster than one for the same context without.
    ///
    /// Drafting saves passes over the dense weights, and no reads of experts. So a drafter must take little of
    /// the experts' memory, unless it spares the disk more dense weights than it displaces.
    pub fn repays_drafter(
        &self,
        device: &dyn Footprint,
        without: &Self,
        other: &dyn Footprint,
    ) -> bool {
        let [ours, theirs] = [self.decoding(device), without.decoding(other)];
        let streamed = [self.streamed_bytes(&ours), without.streamed_bytes(&theirs)];
        let pays = match streamed {
            _ if without.fixes_experts(other) => self.fixes_experts(device) && streamed[0] == 0,
            [0, _] => 8 * ours.experts >= 7 * theirs.experts,
            [ours, theirs] => 2 * ours <= 3 * theirs,
        };
        pays && self.sequences >= without.sequences
    }

    /// Whether the device holds every weight that a token needs.
    pub fn is_resident(&self, device: &dyn Footprint) -> bool {
        let parts = self.decoding(device);
        parts.expert_slots == self.expert_count && self.streamed_bytes(&parts) == 0
    }

    /// The tier that the device computes from.
    pub fn compute_tier(&self) -> Tier {
        self.card_budget.map_or(Tier::Host, |_| Tier::Card)
    }

    /// Zero for a card that is not there.
    pub fn budget(&self, tier: Tier) -> u64 {
        match tier {
            Tier::Host => self.host_budget,
            Tier::Card => self.card_budget.unwrap_or(0),
        }
    }

    pub fn host(&self, device: &dyn Footprint) -> TierPlan {
        self.tier(Tier::Host, device)
    }

    pub fn card(&self, device: &dyn Footprint) -> Option<TierPlan> {
        self.card_budget.map(|_| self.tier(Tier::Card, device))
    }

    fn tier(&self, tier: Tier, device: &dyn Footprint) -> TierPlan {
        let backing = self.behind_card(device).filter(|_| tier == Tier::Host);
        let least = |context| {
            Self { context, ..self.without_growth() }.least(tier, device).rounded_up(tier).total()
        };
        TierPlan {
            budget: self.budget(tier),
            least_budget: least(self.context),
            least_for_request: least(self.first_context),
            parts: backing.unwrap_or_else(|| self.decoding(device)),
        }
    }

    fn tiers(&self) -> impl Iterator<Item = Tier> {
        [Tier::Host].into_iter().chain(self.card_budget.map(|_| Tier::Card))
    }

    /// Without all that was added because it fitted.
    fn without_growth(&self) -> Self {
        Self {
            chunk: self.least_chunk,
            guaranteed_sequences: if self.shared { 1 } else { self.sequences },
            spare_bytes: 0,
            working_bytes: self.working_bytes - self.optional_working_bytes,
            ..self.clone()
        }
    }
}

/// Dense MLPs are streamed before mixers and the head: their reads are small, and fill the time
/// in which the disk would wait for a router. Layers are in bit-reversed order, so that any suffix
/// is spread over the depth, and those in memory compute while the others are read. A drafter runs
/// several times for each step, and so is the last to be streamed.
fn per_token_units(spec: &Spec) -> Vec<UnitId> {
    let mut layers = Vec::from_iter(spec.layers[..spec.depth()].iter().enumerate());
    layers.sort_by_key(|(index, _)| index.reverse_bits());
    let mut units: Vec<_> = spec.moe_layers().map(|moe| moe.router.unit).collect();
    if let Some(pass) = spec.draft_pass() {
        units.extend(pass.prologue.and_then(|graph| graph.unit));
        units.extend(spec.units_from(&pass, pass.layers.start));
        let is_own = |unit: &UnitId| spec.head.slices.iter().all(|slice| slice.unit != *unit);
        units.extend(pass.head.slices.iter().map(|slice| slice.unit).filter(is_own));
    }
    units.extend(layers.iter().filter_map(|(_, layer)| layer.epilogue.as_ref()?.unit));
    units.extend(spec.prologue.as_ref().and_then(|graph| graph.unit));
    units.extend(spec.encoder.as_ref().and_then(|it| it.epilogue.unit));
    units.extend(layers.iter().map(|(_, layer)| layer.mixer.unit()));
    units.extend(spec.head.slices.iter().map(|slice| slice.unit));
    units.extend(layers.iter().filter_map(|(_, layer)| Some(layer.dense.as_ref()?.unit)));
    units
}

pub(crate) fn extents(storage: &Storage, unit: UnitId) -> Vec<Extent> {
    let convert = |piece: &siskin_model::Extent| Extent {
        file: piece.file,
        offset: piece.offset,
        length: piece.length as usize,
    };
    storage.units[unit.0].iter().map(convert).collect()
}
