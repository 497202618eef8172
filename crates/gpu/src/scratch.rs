//! The layout of the one buffer that holds a batch's activations.

use siskin_engine::{LOGIT_ROWS, ScratchSizes};
use siskin_model::graph::Op;
use siskin_model::{CacheLayout, Delta, GRID_BYTES, Graph, Spec};

use crate::params::Offset;
use crate::shortlist::Shortlists;

/// The most rows that are stored in a cache before they attend, and that a graph takes at a time.
pub const STRIP: usize = 256;
/// A decoded token's context is split among at most this many groups for each KV head.
pub const MAX_SPLITS: usize = 64;
/// The indexer's scores of a strip over a short context.
const SCORE_FLOATS: usize = STRIP * 4096;
/// The floats of a router's choice: the expert's number, and its weight.
pub const CHOICE_FLOATS: usize = 2;

/// Where each kind of activation begins.
#[derive(Clone)]
pub struct Scratch {
    pub sizes: ScratchSizes,
    /// The most rows that the matmuls of a mixer or a dense MLP take at a time.
    pub ubatch: usize,
    pub residual: Offset,
    /// The normed residual, during a prefill.
    pub input: Offset,
    pub projected: Offset,
    pub intermediate: Offset,
    /// Attention's results for `partial_rows` rows, or for fewer rows with several splits each.
    pub partials: Offset,
    pub partial_rows: usize,
    /// The output of the mixer, and then of the dense MLP.
    pub branch: Offset,
    /// Expert outputs that wait to be summed.
    pub staged: Offset,
    pub staged_rows: usize,
    /// The weighted sum of each row's experts.
    pub sum: Offset,
    /// A router's, and after those its biased scores. Or the head's.
    pub logits: Offset,
    /// A router's choices, and after those the logits of the next layer's router.
    pub choices: Offset,
    pub shortlists: Offset,
    /// The logits of the dense MLP's output gate.
    pub gates: Offset,
    /// For each cache of a delta net, the projections of rows that may be taken back.
    pub tentative: Vec<Offset>,
    /// Those of graphs.
    pub values: Offset,
    /// An indexer's, for one row at least.
    pub scores: Offset,
    pub score_floats: usize,
    pub rotations: Vec<Offset>,
    /// The number of the last submission that ran. Whatever is read back is followed by a
    /// float for a copy.
    pub receipt: Offset,
    /// The most words of tables that one call of the engine adds to a submission.
    pub call_table_words: usize,
    pub floats: usize,
}

impl Scratch {
    pub fn new(spec: &Spec, capacity: usize) -> Self {
        let sizes = ScratchSizes::new(spec, capacity, STRIP);
        // Fewer rows would leave much of a large card idle, and a small budget has a small capacity.
        let ubatch = STRIP.max(capacity / 4);
        let wide = ScratchSizes::new(spec, capacity, ubatch);
        let partial_rows = capacity.clamp(MAX_SPLITS, STRIP);
        let partial = spec.most(|layer| {
            layer.mixer.attention().map_or(0, |it| it.shape.query_heads * (it.shape.size + 4))
        });
        let score_floats =
            spec.graphs().map(|graph| score_floats(graph, spec.max_context)).max().unwrap_or(0);
        // Each operation has two tables of its rows at most.
        let of_graphs =
            spec.graphs().map(|graph| 16 * graph.matrices().len() + 4 * STRIP * graph.ops.len());
        let mixer_words =
            of_graphs.fold(spec.most(|layer| 16 * layer.mixer.matrices().len()), usize::max);
        let jobs = sizes.staged_rows + spec.most_experts() + spec.head.slices.len();

        let delta_width = spec.most(|it| it.mixer.delta().map_or(0, Delta::projected_width));
        let tentative = |layout| match layout {
            CacheLayout::Recurrent { .. } => LOGIT_ROWS * delta_width,
            _ => 0,
        };

        let mut end = 0;
        let mut take = |floats: usize| {
            let start = Offset::new(end);
            end += floats.next_multiple_of(64);
            start
        };
        Self {
            residual: take(sizes.residual),
            input: take(sizes.residual),
            ubatch,
            projected: take(wide.projected.max(wide.intermediate)),
            intermediate: take(wide.intermediate),
            partials: take(partial_rows * partial),
            partial_rows,
            branch: take(sizes.residual),
            staged: take(sizes.staged),
            staged_rows: sizes.staged_rows,
            sum: take(sizes.residual),
            logits: take((2 * sizes.router_logits).max(LOGIT_ROWS * spec.vocabulary) + 1),
            choices: take(capacity * spec.top_k() * CHOICE_FLOATS + sizes.router_logits + 1),
            shortlists: take(Shortlists::new(spec.vocabulary).scratch_floats()),
            gates: take(capacity),
            tentative: spec.caches().map(|layout| take(tentative(layout))).collect(),
            values: take(sizes.values),
            scores: take(score_floats),
            score_floats,
            sizes,
            rotations: spec.ropes.iter().map(|rope| take(capacity * rope.pairs() * 2)).collect(),
            receipt: take(1),
            call_table_words: 56 * jobs + 16 * capacity + mixer_words + 1024,
            floats: end,
        }
    }

    /// A submission ends once it has more than one call's worth.
    pub fn table_words(&self) -> usize {
        2 * self.call_table_words
    }

    pub fn bytes(&self) -> usize {
        4 * (self.floats + self.table_words()) + GRID_BYTES.len()
    }
}

fn score_floats(graph: &Graph, context: usize) -> usize {
    let of_op = |op: &Op| match op {
        Op::Select(it) => {
            graph.caches[it.cache].entries(0..context).end.next_power_of_two().max(SCORE_FLOATS)
        }
        _ => 0,
    };
    graph.ops.iter().map(of_op).max().unwrap_or(0)
}
