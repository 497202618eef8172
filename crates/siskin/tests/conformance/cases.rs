//! Every block, at the shapes of real models and at awkward ones.

use siskin_model::testing::formats;
use siskin_model::*;

use siskin_model::graph::Entry;
use siskin_model::synthetic::{F32, SparseShape, Synthetic};

const Q4_0: Format = Format::Ggml(Ggml::Q4_0);

pub struct Case {
    pub name: String,
    pub model: Synthetic,
    pub prompt_tokens: usize,
    /// What it has that a back end may round for.
    pub quantized: bool,
    pub attends: bool,
}

impl Case {
    fn new(name: impl Into<String>, model: Synthetic) -> Self {
        let Layer { mixer, dense, experts, .. } = &model.spec.layers[0];
        let mut mlps = dense.iter().map(|it| it.mlp).chain(experts.iter().map(|it| it.mlp));
        let quantized = mlps.any(|mlp| mlp.down.format.block() > 1);
        let attends = match mixer {
            Mixer::Attention(it) => it.branch_scale != 0.0,
            Mixer::Delta(_) => false,
            Mixer::Graph(_) => true,
        };
        Self { name: name.into(), model, prompt_tokens: 70, quantized, attends }
    }

    fn of(self, prompt_tokens: usize) -> Self {
        Self { prompt_tokens, ..self }
    }
}

/// An embedding and a dense MLP in each format, with rows that take a lane several steps.
pub fn each_format() -> impl Iterator<Item = Case> {
    formats().into_iter().map(|format| {
        let [hidden_size, intermediate_size] =
            [520, 40].map(|least: usize| least.next_multiple_of(format.block()));
        let mut model = Synthetic::new(hidden_size, format);
        model.layer().dense = Some(model.dense(format, intermediate_size));
        Case::new(format!("{format:?}"), model)
    })
}

pub fn blocks() -> Vec<Case> {
    [wide_rows(), vec![outliers()], attention(), delta_nets(), experts(), graphs()]
        .into_iter()
        .flatten()
        .collect()
}

/// Longer than a kernel takes at once, and of the lengths that give each size of team.
fn wide_rows() -> Vec<Case> {
    let shapes = [(Q4_0, 8480, 32), (Q4_0, 704, 1056), (Q4_0, 32, 8480), (F32, 8200, 8)];
    Vec::from(shapes.map(|(format, hidden_size, intermediate_size)| {
        let mut model = Synthetic::new(hidden_size, format);
        model.layer().dense = Some(model.dense(format, intermediate_size));
        Case::new(format!("{format:?}, {hidden_size} by {intermediate_size}"), model).of(5)
    }))
}

/// Trained models have hidden values beyond the range of f16.
fn outliers() -> Case {
    let mut model = Synthetic::new(64, F32);
    let (norm, output_norm) = (model.vector(64, 150.0, 50.0), Some(model.norm(64)));
    model.layer().dense = Some(Dense { norm: Some(norm), output_norm, ..model.dense(Q4_0, 256) });
    Case::new("outliers", model)
}

fn attention() -> Vec<Case> {
    let case = |name,
                [query_heads, kv_heads, size]: [usize; 3],
                change: fn(&mut Synthetic, Attention) -> Attention| {
        let mut model = Synthetic::new(40, F32);
        let shape = Heads { query_heads, kv_heads, size, gated: name == "gates" };
        let attention = model.attention(shape, (name == "sinks").then_some(Float::BF16));
        model.spec.ropes[0] = Rope::new(1e4, size);
        model.layer().mixer = Mixer::Attention(change(&mut model, attention));
        Case::new(format!("attention with {name}"), model)
    };
    vec![
        case("a ring that wraps", [4, 2, 256], |model, it| Attention {
            window: Some(70),
            query_norm: Some(model.norm(256)),
            key_norm: Some(model.norm(256)),
            output_norm: Some(model.norm(40)),
            ..it
        })
        // The decoded rows' windows begin in two tiles, and end in two.
        .of(446),
        case("keys for values", [8, 1, 512], |model, it| {
            model.spec.ropes[0].frequencies.truncate(64);
            Attention { value: None, value_norm: true, key_norm: Some(model.norm(512)), ..it }
        }),
        case("sinks", [16, 2, 64], |model, it| {
            model.spec.ropes[0].magnitude = 1.3;
            Attention { sinks: Some(model.vector(16, 3.0, 3.0)), window: Some(9), ..it }
        }),
        case("gates", [6, 2, 24], |model, it| {
            model.spec.ropes[0] = Rope { pairing: Pairing::Neighbours, ..Rope::new(1e4, 12) };
            it
        }),
        case("several tiles in a span", [1, 1, 8], |_, it| it).of(4200),
    ]
}

fn delta_nets() -> Vec<Case> {
    let real = DeltaHeads {
        key_heads: 1,
        key_size: 128,
        value_heads: 2,
        value_size: 128,
        taps: 4,
        alternating: false,
    };
    let awkward = DeltaHeads {
        key_heads: 2,
        key_size: 24,
        value_heads: 6,
        value_size: 40,
        taps: 3,
        alternating: true,
    };
    Vec::from([real, awkward].map(|shape| {
        let mut model = Synthetic::new(40, F32);
        model.layer().mixer =
            Mixer::Delta(Delta { sigmoid_gate: shape.alternating, ..model.delta(shape) });
        Case::new(format!("{shape:?}"), model).of(270)
    }))
}

fn experts() -> Vec<Case> {
    let mut normed = Synthetic::new(40, F32);
    let dense = Dense { output_norm: Some(normed.norm(40)), ..normed.dense(F32, 24) };
    let experts =
        Experts { output_norm: Some(normed.norm(40)), ..normed.experts([10, 300], F32, None) };
    let merge = Merge {
        norm: Some(normed.norm(40)),
        branch_scale: 0.6,
        residual_scale: Some(normed.norm(1)),
        replaces: false,
    };
    *normed.layer() =
        Layer { dense: Some(dense), experts: Some(experts), merge, ..normed.layer().clone() };

    let mut shared = Synthetic::new(64, F32);
    let dense = shared.dense(F32, 16);
    shared.layer().dense =
        Some(Dense { output_gate: Some(shared.matrix(F32, [1, 64], None)), ..dense });
    shared.layer().experts = Some(shared.experts([3, 7], Q4_0, None));

    let mut biased = Synthetic::new(64, F32);
    biased.layer().experts = Some(biased.experts([2, 5], Format::Mxfp4, Some(Float::F16)));
    let scored = |scoring| {
        let mut model = Synthetic::new(40, F32);
        let experts = model.experts([6, 270], F32, None);
        let biases = Some(model.vector(270, 0.0, 0.2));
        let router = Router { norm: None, scoring, biases, weight_scale: 2.5, ..experts.router };
        model.layer().experts = Some(Experts { router, norm: None, ..experts });
        model.layer().merge = Merge::REPLACE;
        Case::new(format!("experts scored by {scoring:?}"), model)
    };
    vec![
        scored(Scoring::Sigmoid),
        scored(Scoring::RootOfSoftplus),
        Case::new("experts beside an MLP, all normed", normed),
        Case::new("a shared expert", shared).of(300),
        Case::new("experts with biases", biased),
    ]
}

fn graphs() -> Vec<Case> {
    let sparse = |[heads, kv_heads, key_size, value_start, value_size]: [usize; 5], selected| {
        let mut model = Synthetic::new(40, F32);
        let shape = SparseShape {
            heads,
            key_size,
            entry: Entry { kv_heads, value_start, value_size },
            selected,
        };
        model.layer().mixer = model.sparse_attention(shape);
        Case::new(format!("{shape:?}"), model)
    };
    let mut streams = Synthetic::new(296, F32);
    streams.layer().mixer = streams.streams(3);
    vec![
        sparse([6, 2, 256, 512, 256], [5, 4]),
        sparse([2, 1, 576, 0, 512], [20, 1]),
        // More entries than a block has threads, or than one of the CPU's threads scores.
        sparse([1, 1, 24, 8, 24], [270, 1]).of(1100),
        Case::new("streams", streams).of(330),
    ]
}
