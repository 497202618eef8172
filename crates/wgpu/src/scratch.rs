use siskin_engine::{LOGIT_ROWS, staged_rows};
use siskin_model::{Mixer, Spec};

use crate::attention::MAX_SPANS;

/// Mixers and the dense MLP are wide, so they take a step's rows in strips of this many.
pub const STRIP: usize = 256;

/// Where each kind of activation begins in the scratch buffer, in floats.
#[derive(Clone, Debug, Default)]
pub struct Scratch {
    /// The residual stream.
    pub stream: usize,
    /// The normed stream.
    pub input: usize,
    /// Gate and up side by side, or all of a mixer's projections.
    pub projected: usize,
    /// The input of an MLP's down projection, or of a mixer's output projection.
    pub hidden: usize,
    pub partials: usize,
    /// The output of the mixer, and then of the dense MLP.
    pub branch: usize,
    /// Expert outputs that wait to be folded.
    pub staged: usize,
    /// The weighted sum of each row's experts.
    pub sum: usize,
    /// What the host reads back: a router's logits, or the head's. Between the two, the logits
    /// of the dense MLP's share.
    pub results: usize,
    pub rotations: Vec<usize>,
    pub result_floats: usize,
    /// The words of tables that one submission may need.
    pub table_words: usize,
    pub floats: usize,
}

impl Scratch {
    pub fn new(spec: &Spec, capacity: usize) -> Self {
        let strip = capacity.min(STRIP);
        let staged = if spec.top() > 0 { staged_rows(capacity, spec.top()) } else { 0 };
        let (mlp, [projected, mixed]) = (spec.widest_mlp(strip, staged), spec.widest_mixer());
        let partial = spec.most(|layer| match &layer.mixer {
            Mixer::Attention(attention) => attention.shape.query_heads * (attention.shape.size + 2),
            Mixer::Delta(_) => 0,
        });
        let experts = spec.most_experts();
        let result_floats = (capacity * experts).max(LOGIT_ROWS * spec.vocabulary);

        let mut end = 0;
        let mut take = |floats: usize| {
            let start = end;
            end += floats.next_multiple_of(64);
            start
        };
        Self {
            stream: take(capacity * spec.width),
            input: take(capacity * spec.width),
            projected: take((2 * mlp).max(strip * projected)),
            hidden: take(mlp.max(strip * mixed)),
            partials: take(strip.max(MAX_SPANS) * partial),
            branch: take(capacity * spec.width),
            staged: take(staged * spec.width),
            sum: take(capacity * spec.width),
            results: take(result_floats),
            rotations: spec.ropes.iter().map(|rope| take(capacity * rope.pairs() * 2)).collect(),
            result_floats,
            table_words: 16 * staged + 40 * experts + 2 * capacity + 2048,
            floats: end,
        }
    }

    /// With the tables, and the buffer that results are read back through.
    pub fn bytes(&self) -> u64 {
        4 * (self.floats + self.table_words + self.result_floats) as u64
    }
}
