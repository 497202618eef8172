//! A model's forward pass, as data. `N(x; w)` below is an RMS norm with weights `w`.

use std::ops::Range;

use crate::graph::{Op, Value};
use crate::{Adjustment, Drafter, Embedder, Encoder, Float, Format, Graph, Table};

/// A small tensor, such as a norm's weights, that is always in memory as f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VectorId(pub usize);

/// A small tensor of integers, which only the host has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IntegersId(pub usize);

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
    /// The type of a fourth piece, with a value to add to each output.
    pub bias: Option<Float>,
    /// Whether the piece after those has one f32 that multiplies every weight.
    pub scaled: bool,
}

impl Matrix {
    /// With no bias and no scale of its own.
    pub const fn plain(format: Format, [rows, columns]: [usize; 2]) -> Self {
        Self { format, rows, columns, first_piece: 0, bias: None, scaled: false }
    }

    pub fn bias_piece(&self) -> Option<usize> {
        self.bias.map(|_| self.first_piece + 3)
    }

    pub fn scale_piece(&self) -> Option<usize> {
        self.scaled.then_some(self.first_piece + 3 + usize::from(self.bias.is_some()))
    }
}

#[derive(Clone, Debug)]
pub struct Spec {
    pub family: &'static str,
    pub hidden_size: usize,
    pub vocabulary: usize,
    pub max_context: usize,
    pub epsilon: f32,
    pub embedding: Vec<VocabSlice>,
    pub embedding_scale: f32,
    pub table: Option<Table>,
    /// What each row takes from layer to layer beside the residual, such as further streams.
    pub carried: Vec<Value>,
    /// Runs after the embedding.
    pub prologue: Option<Graph>,
    pub ropes: Vec<Rope>,
    pub layers: Vec<Layer>,
    pub head: Head,
    pub drafter: Option<Drafter>,
    /// In place of a head, for a model that turns a whole input into rows.
    pub encoder: Option<Encoder>,
    /// How those rows become a text's vector.
    pub embedder: Option<Embedder>,
    /// The token that holds the place of an image's row, once the model is to take images.
    pub image_token: Option<u32>,
    /// The most rows in a *block*, all of which are stored before any attends: an encoder's input, or
    /// an image that is attended to both ways. A block never spans two steps.
    pub longest_block: usize,
    /// Tokens that end an answer, whatever the model's files say.
    pub stop_markers: &'static [&'static str],
    /// Whether a raw prompt needs the start token, whatever the model's files say.
    pub needs_start_token: bool,
    pub reasoning: Reasoning,
    /// What to do to some vectors once they are read.
    pub adjustments: Vec<(VectorId, Adjustment)>,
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
pub struct VocabSlice {
    pub unit: UnitId,
    pub first_token: usize,
    pub matrix: Matrix,
}

/// `logits = softcap * tanh(scale * W N(x; norm) / softcap)`.
#[derive(Clone, Debug)]
pub struct Head {
    pub norm: Option<VectorId>,
    pub slices: Vec<VocabSlice>,
    pub scale: f32,
    pub softcap: Option<f32>,
}

#[derive(Clone, Debug)]
pub struct Layer {
    pub mixer: Mixer,
    /// A layer has this, or experts, or both side by side on the same input.
    pub dense: Option<Dense>,
    pub experts: Option<Experts>,
    pub merge: Merge,
    pub epilogue: Option<Graph>,
}

impl Layer {
    /// One that adds its blocks to the residual.
    pub fn new(mixer: Mixer, dense: Option<Dense>, experts: Option<Experts>) -> Self {
        Self { mixer, dense, experts, merge: Merge::SUM, epilogue: None }
    }

    /// The units that every token uses, in order, but for the router's.
    pub fn units(&self) -> impl Iterator<Item = UnitId> + use<> {
        let epilogue = self.epilogue.as_ref().and_then(|graph| graph.unit);
        [self.mixer.unit()]
            .into_iter()
            .chain(self.dense.as_ref().map(|dense| dense.unit))
            .chain(epilogue)
    }
}

/// The block through which a position learns of earlier ones.
#[derive(Clone, Debug)]
pub enum Mixer {
    Attention(Attention),
    Delta(Delta),
    /// It leaves the input of the layer's MLPs in the residual.
    Graph(Graph),
}

/// What attention and a delta net both have: `branch_scale * N(output(mix(N(x; norm))); output_norm)`.
#[derive(Clone, Copy)]
pub struct MixerCommon {
    pub norm: Option<VectorId>,
    pub output: Matrix,
    pub output_norm: Option<VectorId>,
    pub branch_scale: f32,
    pub replaces: bool,
}

impl Mixer {
    pub fn unit(&self) -> UnitId {
        match self {
            Self::Attention(it) => it.unit,
            Self::Delta(it) => it.unit,
            Self::Graph(it) => it.unit.expect("a mixer has weights"),
        }
    }

    /// A graph has none of it.
    pub fn common(&self) -> Option<MixerCommon> {
        match *self {
            Self::Attention(Attention {
                norm,
                output,
                output_norm,
                branch_scale,
                replaces,
                ..
            }) => Some(MixerCommon { norm, output, output_norm, branch_scale, replaces }),
            Self::Delta(Delta { norm, output, .. }) => {
                let (output_norm, branch_scale, replaces) = (None, 1.0, false);
                Some(MixerCommon { norm, output, output_norm, branch_scale, replaces })
            }
            Self::Graph(_) => None,
        }
    }

    pub fn attention(&self) -> Option<&Attention> {
        if let Self::Attention(attention) = self { Some(attention) } else { None }
    }

    /// Its delta net, which may be a part of a graph.
    pub fn delta(&self) -> Option<&Delta> {
        match self {
            Self::Attention(_) => None,
            Self::Delta(delta) => Some(delta),
            Self::Graph(graph) => graph.ops.iter().find_map(|op| match op {
                Op::Delta { net, .. } => Some(&**net),
                _ => None,
            }),
        }
    }

    pub fn matrices(&self) -> Vec<Matrix> {
        match self {
            Self::Attention(it) => it.projections().chain([it.output]).collect(),
            Self::Delta(it) => it.matrices(),
            Self::Graph(it) => it.matrices(),
        }
    }
}

/// `x += branch_scale * N(output(attend(N(x; norm))); output_norm)`.
#[derive(Clone, Debug)]
pub struct Attention {
    pub unit: UnitId,
    pub norm: Option<VectorId>,
    pub query: Matrix,
    pub kv: KvSource,
    /// With it, a layer that borrows overwrites what it borrows.
    pub key: Option<Matrix>,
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
    /// Whether a row also sees the later ones of its [block](Spec::longest_block).
    pub two_way: bool,
    /// For each query head, a score that joins the softmax and brings no value.
    pub sinks: Option<VectorId>,
    pub output_norm: Option<VectorId>,
    pub branch_scale: f32,
    /// As [`Merge::replaces`].
    pub replaces: bool,
}

/// Whose keys and values a layer attends to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvSource {
    Own,
    /// Its own, which later layers read too.
    Lent,
    /// Those of this earlier layer.
    Borrowed(usize),
}

impl Attention {
    /// Plain causal attention with the first rope, which has no keys or values yet.
    pub fn new(unit: UnitId, shape: Heads, query: Matrix, output: Matrix) -> Self {
        Self {
            unit,
            norm: None,
            query,
            kv: KvSource::Own,
            key: None,
            value: None,
            output,
            shape,
            query_norm: None,
            key_norm: None,
            value_norm: false,
            rope: 0,
            score_scale: (shape.size as f32).sqrt().recip(),
            window: None,
            two_way: false,
            sinks: None,
            output_norm: None,
            branch_scale: 1.0,
            replaces: false,
        }
    }

    /// The matrices that take the normed residual.
    pub fn projections(&self) -> impl Iterator<Item = Matrix> + use<> {
        [self.query].into_iter().chain(self.key).chain(self.value)
    }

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
    /// Whether each query is followed by as many gates, whose sigmoids scale that head's output.
    pub gated: bool,
}

impl Heads {
    /// The query heads that share a KV head.
    pub fn group(&self) -> usize {
        self.query_heads / self.kv_heads
    }

    /// From one query to the next, in the query projection.
    pub fn query_stride(&self) -> usize {
        if self.gated { 2 * self.size } else { self.size }
    }

    pub fn query_width(&self) -> usize {
        self.query_heads * self.size
    }

    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.size
    }
}

/// A gated delta net: `x += output(N(o; head_norm) * silu(gate u))`, where `u = N(x; norm)`.
///
/// `qkv u` passes a causal convolution and silu, and splits into queries, keys and values, of
/// which the first two are cut to unit length. Each value head has a matrix `S` for a memory:
///
/// ```text
/// S *= exp(decay_rates * softplus(decay u + decay_biases))
/// S += k (v - S'k)' sigmoid(beta u)
/// o = S'q / sqrt(key_size)
/// ```
#[derive(Clone, Debug)]
pub struct Delta {
    pub unit: UnitId,
    pub norm: Option<VectorId>,
    /// Each of these four is some matrices, whose rows follow each other.
    pub qkv: Vec<Matrix>,
    pub gate: Vec<Matrix>,
    pub decay: Vec<Matrix>,
    pub beta: Vec<Matrix>,
    pub output: Matrix,
    pub shape: DeltaHeads,
    /// A weight for each channel, tap by tap. The last tap is on the current position.
    pub convolution: VectorId,
    pub decay_rates: VectorId,
    pub decay_biases: VectorId,
    pub head_norm: VectorId,
    /// Whether the gate takes a sigmoid in place of silu.
    pub sigmoid_gate: bool,
}

impl Delta {
    /// Added to the square of a query's or a key's length.
    pub const LENGTH_EPSILON: f32 = 1e-6;

    /// The matrices that take the normed residual, and how many rows each of the four has in all.
    pub fn projections(&self) -> [(&[Matrix], usize); 4] {
        [&self.qkv, &self.gate, &self.decay, &self.beta]
            .map(|stack| (&stack[..], stack.iter().map(|matrix| matrix.rows).sum()))
    }

    pub fn projected_width(&self) -> usize {
        self.projections().iter().map(|&(_, width)| width).sum()
    }

    pub fn matrices(&self) -> Vec<Matrix> {
        [&self.qkv[..], &self.gate, &self.decay, &self.beta, &[self.output]].concat()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeltaHeads {
    pub key_heads: usize,
    pub key_size: usize,
    pub value_heads: usize,
    pub value_size: usize,
    pub taps: usize,
    /// Whether value heads take turns among the key heads. Otherwise neighbours share one.
    pub alternating: bool,
}

impl DeltaHeads {
    pub fn key_head(&self, value_head: usize) -> usize {
        match self.alternating {
            true => value_head % self.key_heads,
            false => value_head / (self.value_heads / self.key_heads),
        }
    }

    pub fn key_width(&self) -> usize {
        self.key_heads * self.key_size
    }

    pub fn value_width(&self) -> usize {
        self.value_heads * self.value_size
    }

    /// Queries, keys and values.
    pub fn channels(&self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    /// The floats of all the memories, and of the convolution's last inputs.
    pub fn state_floats(&self) -> [usize; 2] {
        [self.key_size * self.value_width(), (self.taps - 1) * self.channels()]
    }
}

/// Turns pair `i` of a head's first `lanes` by `position * frequencies[i] / divisors[i]`.
#[derive(Clone, Debug)]
pub struct Rope {
    pub lanes: usize,
    /// Later pairs stay as they are.
    pub frequencies: Vec<f32>,
    pub divisors: Option<VectorId>,
    /// Scales the pairs that turn.
    pub magnitude: f32,
    pub pairing: Pairing,
    /// A row is turned as if its position were this much earlier.
    pub lag: usize,
    /// For each pair, which of a row's [`Coordinates`] it takes. Without any, all take the first.
    pub axes: Vec<usize>,
}

impl Rope {
    /// Frequencies that fall from one towards `1 / base`.
    pub fn new(base: f32, lanes: usize) -> Self {
        let frequency = |pair| base.powf(2.0 * pair as f32 / lanes as f32).recip();
        let frequencies = (0..lanes / 2).map(frequency).collect();
        Self {
            lanes,
            frequencies,
            divisors: None,
            magnitude: 1.0,
            pairing: Pairing::Halves,
            lag: 0,
            axes: Vec::new(),
        }
    }

    /// The one that turns back what this one has turned.
    pub fn inverse(&self) -> Self {
        let frequencies = self.frequencies.iter().map(|frequency| -frequency).collect();
        Self { frequencies, ..self.clone() }
    }

    pub fn pairs(&self) -> usize {
        self.frequencies.len()
    }

    /// From the first lane of a pair to its second.
    pub fn distance(&self) -> usize {
        match self.pairing {
            Pairing::Halves => (self.lanes / 2).max(1),
            Pairing::Quarters => self.lanes / 4,
            Pairing::Neighbours => 1,
        }
    }
}

/// Where a row is in the text, and in an image's rows and columns. In text all three are the same.
pub type Coordinates = [usize; 3];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// Lane `i` with lane `i + lanes / 2`.
    Halves,
    /// The same within each half.
    Quarters,
    /// Lane `2i` with lane `2i + 1`.
    Neighbours,
}

/// Scores the logits `scale * W N(x; norm)`, and takes the `top_k` experts. Their routing weights are
/// their shares of the chosen scores, times `weight_scale`.
#[derive(Clone, Debug)]
pub struct Router {
    pub unit: UnitId,
    pub norm: Option<VectorId>,
    pub matrix: Matrix,
    pub scale: f32,
    pub scoring: Scoring,
    pub top_k: usize,
    /// Added to the scores for the choice, and not for the weights.
    pub biases: Option<VectorId>,
    /// Each token's experts, where the token alone decides.
    pub by_token: Option<IntegersId>,
    pub weight_scale: f32,
    /// Multiplies each expert's routing weight.
    pub expert_scales: Option<VectorId>,
}

impl Router {
    /// Added to the sum of the chosen scores, which may all be zero.
    pub const LEAST_TOTAL: f32 = 1e-20;

    /// One that takes a softmax over the chosen logits.
    pub fn softmax(unit: UnitId, norm: Option<VectorId>, matrix: Matrix, top_k: usize) -> Self {
        Self {
            unit,
            norm,
            matrix,
            scale: 1.0,
            scoring: Scoring::Exponential,
            top_k,
            biases: None,
            by_token: None,
            weight_scale: 1.0,
            expert_scales: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    Exponential,
    Sigmoid,
    RootOfSoftplus,
}

/// `down(activation(gate u, up u))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mlp {
    pub gate: Matrix,
    /// Without it, the even rows of `gate` are the gate and the odd ones are this.
    pub up: Option<Matrix>,
    pub down: Matrix,
    pub activation: Activation,
}

impl Mlp {
    pub fn intermediate_size(&self) -> usize {
        self.down.columns
    }
}

/// `g * sigmoid(linear g + cubic g^3) * (up + shift)`, once `g` and `|up|` are cut off at `limit`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Activation {
    pub linear: f32,
    pub cubic: f32,
    pub shift: f32,
    pub limit: f32,
}

impl Activation {
    pub const SILU: Self = Self { linear: 1.0, cubic: 0.0, shift: 0.0, limit: f32::MAX };
    /// The tanh approximation.
    pub const GELU: Self = Self { linear: 1.595_769, cubic: 1.595_769 * 0.044_715, ..Self::SILU };
}

/// `sigmoid(output_gate u) * N(mlp(u); output_norm)`, where `u = N(x; norm)`.
#[derive(Clone, Debug)]
pub struct Dense {
    pub unit: UnitId,
    pub norm: Option<VectorId>,
    pub mlp: Mlp,
    /// A matrix of one row.
    pub output_gate: Option<Matrix>,
    pub output_norm: Option<VectorId>,
}

/// `N(sum of routing weight * mlp(N(x; norm)); output_norm)` over the routed experts.
#[derive(Clone, Debug)]
pub struct Experts {
    pub router: Router,
    /// One for each expert. All are laid out alike.
    pub units: Vec<UnitId>,
    pub norm: Option<VectorId>,
    pub mlp: Mlp,
    pub output_norm: Option<VectorId>,
}

/// `x = (x + branch_scale * N(dense + experts; norm)) * residual_scale`.
#[derive(Clone, Debug)]
pub struct Merge {
    pub norm: Option<VectorId>,
    pub branch_scale: f32,
    /// A vector of one value.
    pub residual_scale: Option<VectorId>,
    /// Whether the `x` on the right is left out, so that an epilogue gets the branch alone.
    pub replaces: bool,
}

impl Merge {
    /// `x += dense + experts`.
    pub const SUM: Self =
        Self { norm: None, branch_scale: 1.0, residual_scale: None, replaces: false };
    /// `x = dense + experts`.
    pub const REPLACE: Self = Self { replaces: true, ..Self::SUM };
}

impl Spec {
    /// With no layer, no rope and none of a family's habits.
    pub fn new(family: &'static str, hidden_size: usize, max_context: usize, epsilon: f32) -> Self {
        Self {
            family,
            hidden_size,
            vocabulary: 0,
            max_context,
            epsilon,
            embedding: Vec::new(),
            embedding_scale: 1.0,
            table: None,
            carried: Vec::new(),
            prologue: None,
            ropes: Vec::new(),
            layers: Vec::new(),
            head: Head { norm: None, slices: Vec::new(), scale: 1.0, softcap: None },
            drafter: None,
            encoder: None,
            embedder: None,
            image_token: None,
            longest_block: 0,
            stop_markers: &[],
            needs_start_token: false,
            reasoning: Reasoning::None,
            adjustments: Vec::new(),
        }
    }

    /// The experts of a layer that has some.
    pub fn experts(&self, layer: usize) -> &Experts {
        self.layers[layer].experts.as_ref().expect("the layer has experts")
    }

    /// The dense MLP of a layer that has one.
    pub fn dense(&self, layer: usize) -> &Dense {
        self.layers[layer].dense.as_ref().expect("the layer has a dense MLP")
    }

    /// The experts of each layer that has some.
    pub fn moe_layers(&self) -> impl Iterator<Item = &Experts> {
        self.layers.iter().filter_map(|layer| layer.experts.as_ref())
    }

    /// The most experts that a layer has.
    pub fn most_experts(&self) -> usize {
        self.moe_layers().map(|experts| experts.units.len()).max().unwrap_or(0)
    }

    /// The most experts that a token uses in a layer.
    pub fn top_k(&self) -> usize {
        self.moe_layers().map(|experts| experts.router.top_k).max().unwrap_or(0)
    }

    /// The most hidden values of a dense MLP on `dense_rows`, or of experts on `expert_rows`.
    pub fn widest_mlp(&self, dense_rows: usize, expert_rows: usize) -> usize {
        self.most(|Layer { dense, experts, .. }| {
            let dense =
                dense.as_ref().map_or(0, |dense| dense_rows * dense.mlp.intermediate_size());
            dense.max(
                experts.as_ref().map_or(0, |experts| expert_rows * experts.mlp.intermediate_size()),
            )
        })
    }

    /// The most values that attention or a delta net projects a row to, and the most that one of them
    /// or a graph gives a matrix.
    pub fn widest_mixer(&self) -> [usize; 2] {
        let widths = self.layers.iter().map(|Layer { mixer, .. }| {
            match (mixer.attention(), mixer.delta()) {
                (Some(it), _) => [it.query.rows + 2 * it.shape.kv_width(), it.output.columns],
                (_, Some(it)) => [it.projected_width(), it.output.columns],
                _ => [0; 2],
            }
        });
        let widths = widths.chain(self.graphs().map(|graph| [0, graph.widest_operand()]));
        widths.fold([0; 2], |most, own| [most[0].max(own[0]), most[1].max(own[1])])
    }

    pub fn graphs(&self) -> impl Iterator<Item = &Graph> {
        let of_drafter = self.drafter.iter().flat_map(|it| it.prologue.iter().chain([&it.record]));
        let ends = self.prologue.iter().chain(self.encoder.as_ref().map(|it| &it.epilogue));
        ends.chain(of_drafter).chain(self.layers.iter().flat_map(|layer| {
            let mixer = if let Mixer::Graph(graph) = &layer.mixer { Some(graph) } else { None };
            mixer.into_iter().chain(&layer.epilogue)
        }))
    }

    /// Every matrix but a table's, with one expert for those of a layer.
    pub fn matrices(&self) -> impl Iterator<Item = Matrix> {
        let of_mlp = |mlp: Mlp| [mlp.gate, mlp.down].into_iter().chain(mlp.up);
        let heads = [&self.head].into_iter().chain(self.drafter.as_ref().map(|it| &it.head));
        let slices = self.embedding.iter().chain(heads.flat_map(|head| &head.slices));
        let of_layers =
            self.layers.iter().flat_map(move |Layer { mixer, dense, experts, .. }| {
                let dense = dense.iter().flat_map(move |it| of_mlp(it.mlp).chain(it.output_gate));
                let experts =
                    experts.iter().flat_map(move |it| of_mlp(it.mlp).chain([it.router.matrix]));
                mixer.matrices().into_iter().chain(dense).chain(experts)
            });
        slices
            .map(|slice| slice.matrix)
            .chain(self.graphs().flat_map(Graph::matrices))
            .chain(of_layers)
    }

    pub fn carried_floats(&self) -> usize {
        self.carried.iter().map(|value| value.width).sum()
    }

    /// The largest value that `measure` takes over the layers.
    pub fn most(&self, measure: impl Fn(&Layer) -> usize) -> usize {
        self.layers.iter().map(measure).max().unwrap_or(0)
    }
}
