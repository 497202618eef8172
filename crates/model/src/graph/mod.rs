//! Blocks that are a list of small operations.
//!
//! Attention, delta nets and MLPs are common to many families, and each back end has fused kernels
//! for them. What only one or two families have is a [`Graph`] instead, which the family's file
//! writes with a [`GraphBuilder`], and which needs nothing new of a back end.

mod builder;
mod view;

pub use self::builder::GraphBuilder;
pub use self::view::{Place, Value, View};
use crate::{CacheLayout, Delta, Matrix, UnitId, VectorId};

#[derive(Clone, Debug, Default)]
pub struct Graph {
    /// Holds its matrices, if it has any.
    pub unit: Option<UnitId>,
    pub ops: Vec<Op>,
    /// What it stores for each sequence. Only a mixer or a drafter stores anything.
    pub caches: Vec<CacheLayout>,
    /// The widths of all its temporary values.
    pub temporary_floats: usize,
}

/// Each works on every row by itself, and may read what earlier rows of its sequence have stored.
/// It may read the value that it writes only through the very view that it writes. A `cache` is an
/// index into [`Graph::caches`].
#[derive(Clone, Debug)]
pub enum Op {
    /// Cuts each row of `from` into `groups`, and multiplies one of those by each matrix.
    Matmul {
        from: Value,
        groups: usize,
        parts: Vec<Projection>,
        to: Value,
    },
    Map {
        sum: Sum,
        to: View,
    },
    /// An RMS norm of each group. If it is `centred`, the group's mean is taken off first.
    Norm {
        from: View,
        weights: Option<View>,
        epsilon: f32,
        centred: bool,
        to: View,
    },
    /// Turns each group by one of [`Spec::ropes`](crate::Spec::ropes).
    Rotate {
        heads: View,
        rope: usize,
    },
    /// Makes an entry of one group, if the row's position is the last of a period.
    Store {
        from: View,
        cache: usize,
    },
    Pool(Pool),
    Select(Select),
    Attend(Attend),
    /// A whole delta net, without the residual.
    Delta {
        net: Box<Delta>,
        cache: usize,
        from: Value,
        to: Value,
    },
    Connect(Connect),
}

#[derive(Clone, Copy, Debug)]
pub struct Projection {
    pub matrix: Matrix,
    pub group: usize,
    /// Where its outputs begin in a row.
    pub start: usize,
}

/// `addend + gain * sum of function(scale * first) * second`, for each lane of each group.
#[derive(Clone, Copy, Debug)]
pub struct Sum {
    pub first: View,
    pub scale: f32,
    pub function: Function,
    pub second: Option<View>,
    pub terms: usize,
    pub gain: f32,
    pub addend: Option<View>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Function {
    Identity,
    Sigmoid,
    Silu,
    /// The tanh approximation.
    Gelu,
    /// `sigmoid(sign(x) * sqrt(max(|x|, 1e-6)))`.
    SigmoidOfRoot,
    /// With the error function.
    ExactGelu,
}

impl Sum {
    pub fn of(first: View) -> Self {
        Self::through(Function::Identity, 1.0, first)
    }

    pub fn through(function: Function, scale: f32, first: View) -> Self {
        Self { first, scale, function, second: None, terms: 1, gain: 1.0, addend: None }
    }

    pub fn times(self, second: View) -> Self {
        Self { second: Some(second), ..self }
    }

    pub fn over(self, terms: usize) -> Self {
        Self { terms, ..self }
    }

    pub fn gain(self, gain: f32) -> Self {
        Self { gain, ..self }
    }

    pub fn plus(self, addend: View) -> Self {
        Self { addend: Some(addend), ..self }
    }

    pub fn views(&self) -> impl Iterator<Item = View> + use<> {
        [self.first].into_iter().chain(self.second).chain(self.addend)
    }
}

/// Joins a sequence's latest entries lane by lane: `taps` of them, `dilation` apart, the oldest
/// first. Those before the sequence's start are left out. Only the last position of each `period`
/// has a result, and the others have zeros.
#[derive(Clone, Copy, Debug)]
pub struct Pool {
    pub cache: usize,
    pub taps: usize,
    pub dilation: usize,
    pub period: usize,
    pub pooling: Pooling,
    pub to: Value,
}

#[derive(Clone, Copy, Debug)]
pub enum Pooling {
    Mean,
    /// With a weight for each lane, tap by tap.
    Convolution(VectorId),
    /// An entry has values and then as many gates, to which this adds a bias for each position of
    /// a period. Their softmax weighs the values. Where the taps span two periods, the first period
    /// gives the first halves of both, and the second period the second halves.
    Gated(VectorId),
}

/// An indexer's choice. It scores each entry of a cache as `sum of weight * relu(query . entry)`
/// over the queries, and takes the `count` best, of which ties go to the earlier.
///
/// Each stands for a `block` of the entries that are then attended to, and the incomplete last block is
/// always taken. `to` gets the number of those entries, and then their indices in ascending order.
#[derive(Clone, Copy, Debug)]
pub struct Select {
    pub queries: View,
    /// One group, with a lane for each query. Without it, all count alike.
    pub weights: Option<View>,
    pub cache: usize,
    pub count: usize,
    pub block: usize,
    pub to: Value,
}

impl Select {
    /// The width of `to`.
    pub fn width(count: usize, block: usize) -> usize {
        (count + 1) * block
    }
}

/// Attention with one softmax over the entries of one or two caches.
#[derive(Clone, Debug)]
pub struct Attend {
    pub queries: View,
    pub entry: Entry,
    pub sources: Vec<Source>,
    pub scale: f32,
    /// For each query, a score that joins the softmax and brings no value.
    pub sinks: Option<VectorId>,
    pub to: Value,
}

/// An entry has each KV head's key from its start, and each one's value from `value_start` on. These
/// may be the same floats.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry {
    pub kv_heads: usize,
    pub value_start: usize,
    pub value_size: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Source {
    pub cache: usize,
    /// What a [`Select`] gave. Without it, a row sees all that the cache holds for its position.
    pub selection: Option<Value>,
}

/// Turns logits into the weights that connect several residual streams with a block, in place.
///
/// They come in up to three parts, each multiplied by its own one of the `scales` before the
/// `biases` are added. The first gives `sigmoid + epsilon` for each stream, and the second
/// `2 sigmoid`. The third is a square, whose rows take a softmax plus `epsilon`. Its columns are then
/// divided by their sums plus `epsilon`, and then its rows, in turn, until the columns have had
/// `iterations` turns (Sinkhorn's method).
#[derive(Clone, Copy, Debug)]
pub struct Connect {
    pub logits: Value,
    pub streams: usize,
    pub scales: VectorId,
    pub biases: VectorId,
    pub iterations: usize,
    pub epsilon: f32,
}

impl Graph {
    pub fn matrices(&self) -> Vec<Matrix> {
        let of_op = |op: &Op| match op {
            Op::Matmul { parts, .. } => parts.iter().map(|part| part.matrix).collect(),
            Op::Delta { net, .. } => net.matrices(),
            _ => Vec::new(),
        };
        self.ops.iter().flat_map(of_op).collect()
    }

    /// The most floats that a row gives to a matmul.
    pub fn widest_operand(&self) -> usize {
        let width = |op: &Op| if let Op::Matmul { from, .. } = op { from.width } else { 0 };
        self.ops.iter().map(width).max().unwrap_or(0)
    }

    /// The most groups that it cuts a row into for one.
    pub fn most_groups(&self) -> usize {
        let groups = |op: &Op| if let Op::Matmul { groups, .. } = op { *groups } else { 1 };
        self.ops.iter().map(groups).max().unwrap_or(1)
    }
}
