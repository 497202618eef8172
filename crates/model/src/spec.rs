//! A model's forward pass, as data. `N(x; w)` below is an RMS norm with weights `w`.

use std::ops::Range;

use crate::Format;

/// A small tensor, such as a norm's weights, that is always in memory as f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VectorId(pub usize);

/// Matrices that are used together, and so are read and evicted together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct UnitId(pub usize);

/// A matrix inside a unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrix {
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
    /// Its three planes are the unit's pieces from this one on.
    pub first_piece: usize,
}

#[derive(Clone, Debug)]
pub struct Spec {
    pub family: &'static str,
    pub width: usize,
    pub vocabulary: usize,
    pub max_context: usize,
    pub epsilon: f32,
    pub embedding: Vec<Slab>,
    pub embedding_scale: f32,
    pub ropes: Vec<Rope>,
    pub layers: Vec<Layer>,
    pub head: Head,
    /// Tokens that end an answer, whatever the model's files say.
    pub stop_markers: &'static [&'static str],
    /// Whether a raw prompt needs the start token, whatever the model's files say.
    pub needs_start_token: bool,
    pub reasoning: Reasoning,
}

/// How a model sets its reasoning apart from its answer. A vocabulary without the markers has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reasoning {
    None,
    /// Between these two. The prompt may already have opened it.
    Between(&'static str, &'static str),
    /// gpt-oss's messages, each on a channel.
    Harmony,
}

/// Consecutive rows of the embedding or the head, which are too large to be one unit.
#[derive(Clone, Copy, Debug)]
pub struct Slab {
    pub unit: UnitId,
    pub first_token: usize,
    pub matrix: Matrix,
}

/// `logits = cap * tanh(scale * W N(x; norm) / cap)`.
#[derive(Clone, Debug)]
pub struct Head {
    pub norm: VectorId,
    pub slabs: Vec<Slab>,
    pub scale: f32,
    pub cap: Option<f32>,
}

#[derive(Clone, Debug)]
pub struct Layer {
    pub attention: Attention,
    pub router: Router,
    /// Runs beside the experts, on the same input.
    pub dense: Option<Dense>,
    pub experts: Experts,
    pub merge: Merge,
}

/// `x += branch_scale * N(output(attend(N(x; norm))); output_norm)`.
#[derive(Clone, Debug)]
pub struct Attention {
    pub unit: UnitId,
    pub norm: VectorId,
    pub query: Matrix,
    pub key: Matrix,
    /// Without it, values start from the key projection.
    pub value: Option<Matrix>,
    pub output: Matrix,
    pub shape: Heads,
    pub query_norm: Option<VectorId>,
    pub key_norm: Option<VectorId>,
    /// Whether each value head is normed, without weights.
    pub value_norm: bool,
    /// An index into [`Spec::ropes`].
    pub rope: usize,
    pub score_scale: f32,
    /// A position sees this many, itself included.
    pub window: Option<usize>,
    pub output_norm: Option<VectorId>,
    pub branch_scale: f32,
}

impl Attention {
    /// The positions that one attends to.
    pub fn visible(&self, position: usize) -> Range<usize> {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Heads {
    pub query_heads: usize,
    pub kv_heads: usize,
    pub size: usize,
}

impl Heads {
    /// The query heads that share a KV head.
    pub fn group(&self) -> usize {
        self.query_heads / self.kv_heads
    }

    pub fn query_width(&self) -> usize {
        self.query_heads * self.size
    }

    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.size
    }
}

/// Turns pair `i` of a head by `position * base^(-2i / head_size) / divisors[i]`.
#[derive(Clone, Debug)]
pub struct Rope {
    pub base: f32,
    pub head_size: usize,
    /// Later pairs stay as they are.
    pub pairs: usize,
    pub divisors: Option<VectorId>,
    pub pairing: Pairing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// Lane `i` with lane `i + head_size / 2`.
    Halves,
    /// Lane `2i` with lane `2i + 1`.
    Neighbours,
}

/// Takes a softmax over the `top` largest of `scale * W N(x; norm)`.
#[derive(Clone, Debug)]
pub struct Router {
    pub unit: UnitId,
    pub norm: VectorId,
    pub matrix: Matrix,
    pub scale: f32,
    pub top: usize,
    /// Multiplies each expert's share, after the softmax.
    pub expert_scales: Option<VectorId>,
}

/// `down(activation(gate u) * up u)`.
#[derive(Clone, Copy, Debug)]
pub struct Mlp {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
    pub activation: Activation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    /// The tanh approximation.
    Gelu,
}

impl Activation {
    /// Each is `x * sigmoid(a x + b x^3)`, for these `a` and `b`.
    pub fn sigmoid_terms(self) -> [f32; 2] {
        match self {
            Self::Silu => [1.0, 0.0],
            Self::Gelu => [1.595_769, 1.595_769 * 0.044_715],
        }
    }
}

/// `N(mlp(N(x; norm)); output_norm)`.
#[derive(Clone, Debug)]
pub struct Dense {
    pub unit: UnitId,
    pub norm: VectorId,
    pub mlp: Mlp,
    pub output_norm: Option<VectorId>,
}

/// `N(sum of share * mlp(N(x; norm)); output_norm)` over the routed experts.
#[derive(Clone, Debug)]
pub struct Experts {
    /// One for each expert. All are laid out alike.
    pub units: Vec<UnitId>,
    pub norm: VectorId,
    pub mlp: Mlp,
    pub output_norm: Option<VectorId>,
}

/// `x = (x + branch_scale * N(dense + experts; norm)) * stream_scale`.
#[derive(Clone, Debug)]
pub struct Merge {
    pub norm: Option<VectorId>,
    pub branch_scale: f32,
    /// A vector of one value.
    pub stream_scale: Option<VectorId>,
}

impl Spec {
    /// The most hidden values of a dense MLP on `dense_rows`, or of experts on `expert_rows`.
    pub fn widest_mlp(&self, dense_rows: usize, expert_rows: usize) -> usize {
        self.most(|layer| {
            let dense = layer.dense.as_ref().map_or(0, |dense| dense_rows * dense.mlp.up.rows);
            dense.max(expert_rows * layer.experts.mlp.up.rows)
        })
    }

    /// The largest value that `measure` takes over the layers.
    pub fn most(&self, measure: impl Fn(&Layer) -> usize) -> usize {
        self.layers.iter().map(measure).max().unwrap_or(0)
    }
}
