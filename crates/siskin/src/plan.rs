use serde::Serialize;
use siskin_engine::Breakdown;
use siskin_model::Spec;

use crate::backends::OpenDevice;
use crate::{Routing, Sight};

/// How a model would use its memory budget. It serializes as `siskin plan --json` prints it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// The model's architecture, such as `gemma4`.
    pub family: String,
    /// The device, in words, and the routing unless that is exact.
    pub device: String,
    /// How experts are chosen.
    pub routing: Routing,
    /// The faster devices and kernels that were tried first, each with the reason why it is not used.
    pub passed_over: Vec<String>,
    /// The budget for the host's memory.
    pub budget_bytes: u64,
    /// The least budget that runs this context on this device.
    pub least_budget_bytes: u64,
    /// The least with which the same options load. It is less if the context was left to grow.
    pub least_load_bytes: u64,
    /// The most tokens in a prompt and its answer.
    pub context: usize,
    /// The longest context that the model allows.
    pub max_context: usize,
    /// The most requests that run at once. On a GPU, fewer may fit than were asked for.
    pub parallel: usize,
    /// The most tokens that a prefill takes through the layers at once.
    pub prefill_chunk: usize,
    /// Where the budget goes while decoding at the end of the context. The parts add up to it.
    pub parts: PlanParts,
    /// Shared weights that do not fit on the device then, and are fetched for every token.
    pub streamed_dense_bytes: u64,
    /// The routed experts of all layers.
    pub experts: usize,
    /// How many of them the host's memory holds then.
    pub expert_slots: usize,
    /// If the model has a drafter and may draft: whether that pays for its memory, and so is loaded.
    pub drafter: Option<bool>,
    /// Whether the model takes images.
    pub vision: Sight,
    /// The size of its vectors, if it is an embedding model.
    pub embedding_size: Option<usize>,
    /// The second budget, where a GPU has one.
    pub gpu: Option<GpuPlan>,
    /// Differs wherever the device's rounding might.
    #[serde(skip)]
    pub(crate) arithmetic: String,
    #[serde(skip)]
    pub(crate) is_on_gpu: bool,
}

/// How a model would use a card's memory.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GpuPlan {
    /// The budget.
    pub budget_bytes: u64,
    /// The least budget that runs this context.
    pub least_budget_bytes: u64,
    /// Where the budget goes. The parts add up to it.
    pub parts: PlanParts,
    /// How many experts fit.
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
    /// Keys and values, and the state of delta nets. A server's prompt cache is among them.
    pub kv_bytes: u64,
    /// Activations.
    pub scratch_bytes: u64,
    /// The tokenizer.
    pub tokenizer_bytes: u64,
    /// Code, threads, drivers, logits, page tables and working memory for requests. On a card, the rounding of allocations.
    pub program_bytes: u64,
    /// The rest.
    pub unused_bytes: u64,
}

impl PlanParts {
    pub(crate) fn new(parts: &Breakdown, budget: u64) -> Self {
        Self {
            dense_bytes: parts.dense + parts.stream,
            expert_bytes: parts.experts,
            kv_bytes: parts.kv,
            scratch_bytes: parts.scratch,
            tokenizer_bytes: parts.text,
            program_bytes: parts.program,
            unused_bytes: budget.saturating_sub(parts.total()),
        }
    }
}

impl Plan {
    /// Takes the parts of a plan that has the drafter. The least budgets stay, since they do without it.
    pub(crate) fn with_drafter(self, drafting: Self) -> Self {
        let Self { least_budget_bytes, least_load_bytes, .. } = self;
        let least_on_gpu = |(without, with): (GpuPlan, _)| GpuPlan {
            least_budget_bytes: without.least_budget_bytes,
            ..with
        };
        let gpu = self.gpu.zip(drafting.gpu).map(least_on_gpu);
        Self { least_budget_bytes, least_load_bytes, gpu, drafter: Some(true), ..drafting }
    }

    pub(crate) fn new(
        spec: &Spec,
        plan: &siskin_engine::Plan,
        opened: &OpenDevice,
        routing: Routing,
        vision: Sight,
    ) -> Self {
        let suffix = if routing == Routing::Cached { ", with cached routing" } else { "" };
        let device = &*opened.backend;
        let host = plan.host(device);
        Self {
            family: spec.family.into(),
            device: opened.description.clone() + suffix,
            routing,
            is_on_gpu: !device.is_elastic(),
            arithmetic: opened.arithmetic.clone() + suffix,
            passed_over: Vec::from_iter(
                opened.passed_over.iter().map(|it| format!("its faster kernels: {it}")),
            ),
            budget_bytes: host.budget,
            least_budget_bytes: host.least_budget,
            least_load_bytes: host.least_for_request,
            context: plan.context,
            max_context: spec.max_context,
            parallel: plan.sequences,
            prefill_chunk: plan.chunk,
            parts: PlanParts::new(&host.parts, host.budget),
            streamed_dense_bytes: plan.streamed_bytes(&plan.decoding(device)),
            experts: plan.expert_count,
            expert_slots: host.parts.expert_slots,
            drafter: None,
            vision,
            embedding_size: spec.embedder.map(|_| spec.hidden_size),
            gpu: plan.card(device).map(|card| GpuPlan {
                budget_bytes: card.budget,
                least_budget_bytes: card.least_budget,
                parts: PlanParts::new(&card.parts, card.budget),
                expert_slots: card.parts.expert_slots,
            }),
        }
    }
}
