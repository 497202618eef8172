use serde::Serialize;
use siskin_engine::Footprint;
use siskin_model::Spec;

/// How a model would use its memory budget. It serializes as `siskin plan --json` prints it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// The model's architecture, such as `gemma4`.
    pub family: String,
    /// The device, in words.
    pub device: String,
    /// The budget.
    pub budget_bytes: u64,
    /// The least budget that runs this context on this device.
    pub least_budget_bytes: u64,
    /// The most tokens in a prompt and its answer.
    pub context: usize,
    /// The most tokens that a prefill takes through the layers at once.
    pub prefill_chunk: usize,
    /// Where the budget goes while decoding at the end of the context. The parts add up to it.
    pub parts: PlanParts,
    /// Shared weights that do not fit then, and are read again for every token.
    pub streamed_dense_bytes: u64,
    /// The routed experts of all layers.
    pub experts: usize,
    /// How many of them fit in memory then.
    pub expert_slots: usize,
}

/// The parts of a [`Plan`]'s budget.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PlanParts {
    /// Shared weights in memory, and the buffers for those that are streamed.
    pub dense_bytes: u64,
    /// The cache of experts.
    pub expert_bytes: u64,
    /// Keys and values, and the state of delta nets.
    pub kv_bytes: u64,
    /// Activations.
    pub scratch_bytes: u64,
    /// The tokenizer.
    pub tokenizer_bytes: u64,
    /// Code, threads, drivers, logits and page tables.
    pub program_bytes: u64,
    /// The rest.
    pub unused_bytes: u64,
}

impl Plan {
    pub(crate) fn new(
        spec: &Spec,
        plan: &siskin_engine::Plan,
        device: &dyn Footprint,
        name: String,
    ) -> Self {
        let parts = plan.decoding(device);
        Self {
            family: spec.family.into(),
            device: name,
            budget_bytes: plan.budget,
            least_budget_bytes: plan.least_budget(device),
            context: plan.context,
            prefill_chunk: plan.chunk,
            parts: PlanParts {
                dense_bytes: parts.dense + parts.stream,
                expert_bytes: parts.experts,
                kv_bytes: parts.kv,
                scratch_bytes: parts.scratch,
                tokenizer_bytes: parts.text,
                program_bytes: parts.program,
                unused_bytes: plan.budget - parts.total(),
            },
            streamed_dense_bytes: plan.streamed_bytes(&parts),
            experts: plan.expert_count,
            expert_slots: parts.expert_slots,
        }
    }
}
