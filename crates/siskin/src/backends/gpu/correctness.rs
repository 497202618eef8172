//! Checks a GPU's kernels against the CPU's, on small models of one block each.

use std::fmt;
use std::sync::Arc;

use siskin_cpu::{Cpu, Isa};
use siskin_engine::{Phase, Shortlist};
use siskin_gpu::{Device, Gpu};
use siskin_model::graph::{Entry, Op};
use siskin_model::synthetic::{F32, SparseShape, Synthetic, VOCABULARY};
use siskin_model::{DeltaHeads, Format, Ggml, Heads, Mixer, Rope, Spec};

use super::trial::Trial;
use crate::advice::Internal;
use crate::backends::AnyBackend;
use crate::{ErrorKind, Result};

/// More than one tile of the KV cache, and of a matmul's inputs.
const PROMPT_TOKENS: usize = 70;
const COMPARED_ROWS: [u32; 8] = [0, 7, 16, 31, 33, 50, 64, 69];
/// The rows of each decoded step: one alone, and then some together, as drafts are.
const DECODED_STEPS: [&[u32]; 2] = [&[0], &[0, 1, 2]];
/// So large that a shortlist leaves most of it out.
const WIDE_VOCABULARY: usize = 20_000;
/// The most that a row of logits may differ, as a share of its length. With quantized weights,
/// the conformance suite lets each side be 4% from the exact result.
const QUANTIZED_TOLERANCE: f32 = 0.08;
const TOLERANCE: f32 = 0.01;

/// A part of a layer, with all that its kernels are specialised for.
#[derive(Clone, Copy, PartialEq)]
pub enum Block {
    /// An embedding and a dense MLP.
    Matmul(Format),
    Attention(Heads),
    Delta(DeltaHeads),
    Experts,
    /// These two have all the operations of a graph.
    SparseAttention,
    Streams,
    Shortlist,
}

impl fmt::Display for Block {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Matmul(format) => write!(formatter, "matmul of {format:?}"),
            Self::Attention(heads) => write!(formatter, "attention with {heads:?}"),
            Self::Delta(heads) => write!(formatter, "a delta net with {heads:?}"),
            Self::Experts => write!(formatter, "routing"),
            Self::SparseAttention => write!(formatter, "sparse attention"),
            Self::Streams => write!(formatter, "several residual streams"),
            Self::Shortlist => write!(formatter, "choice of the likeliest tokens"),
        }
    }
}

impl Block {
    /// Those that a model has.
    pub fn all_of(spec: &Spec) -> Vec<Self> {
        let mut blocks = vec![Self::Shortlist];
        for graph in spec.graphs() {
            blocks.push(Self::Streams);
            blocks.extend(
                graph
                    .ops
                    .iter()
                    .any(|op| matches!(op, Op::Attend(_)))
                    .then_some(Self::SparseAttention),
            );
        }
        for layer in &spec.layers {
            blocks.extend(layer.mixer.attention().map(|it| Self::Attention(it.shape)));
            blocks.extend(layer.mixer.delta().map(|it| Self::Delta(it.shape)));
            blocks.extend(layer.experts.as_ref().map(|_| Self::Experts));
        }
        let mut distinct = Vec::new();
        for block in spec.matrices().map(|matrix| Self::Matmul(matrix.format)).chain(blocks) {
            if !distinct.contains(&block) {
                distinct.push(block);
            }
        }
        distinct
    }

    /// Those of the most common files of Gemma 4 and Qwen3.5.
    pub fn usual() -> Vec<Self> {
        let ggml = [Ggml::Q4_0, Ggml::Q4_K, Ggml::Q6_K, Ggml::Q8_0].map(Format::Ggml);
        let mlx = Format::Affine { bits: 4, group: 64, scales: siskin_model::Float::BF16 };
        let mut blocks = Vec::from_iter(ggml.into_iter().chain([mlx]).map(Self::Matmul));
        for (kv_heads, size, gated) in [(8, 256, false), (2, 512, false), (2, 256, true)] {
            blocks.push(Self::Attention(Heads { query_heads: 16, kv_heads, size, gated }));
        }
        blocks.push(Self::Delta(DeltaHeads {
            key_heads: 16,
            key_size: 128,
            value_heads: 32,
            value_size: 128,
            taps: 4,
            alternating: false,
        }));
        blocks.extend([Self::Experts, Self::Shortlist]);
        blocks
    }

    /// Whether the device computes it as the CPU does. An error means that it could not run.
    pub fn agrees_on(self, device: &Arc<dyn Device>) -> Result<bool> {
        let model = self.model();
        let spec = Arc::new(model.spec.clone());
        let cpu = Cpu::new(spec.clone(), 1, Isa::available()[0]).map_err(Internal::public)?;
        let expected = logits(&model, Box::new(cpu))?;
        let gpu = || {
            Gpu::new(spec.clone(), device.clone(), false).map(Box::new).map_err(Internal::public)
        };
        let is_close = || Ok(self.is_close(&logits(&model, gpu()?)?, &expected));
        let outcome = match self {
            Self::Shortlist => shortlists_agree(&model, gpu()?, &expected),
            Self::Matmul(_) => is_close().and_then(|it| Ok(it && batches_agree(&model, gpu()?)?)),
            _ => is_close(),
        };
        match outcome {
            // The engine takes logits that are not finite for a sign of damaged weights.
            Err(error) if error.kind() == ErrorKind::Damaged => Ok(false),
            outcome => outcome,
        }
    }

    fn is_close(self, actual: &[f32], expected: &[f32]) -> bool {
        let tolerance = match self {
            Self::Matmul(format) if format.block() > 1 => QUANTIZED_TOLERANCE,
            _ => TOLERANCE,
        };
        let mut rows = actual.chunks(VOCABULARY).zip(expected.chunks(VOCABULARY));
        rows.all(|(actual, expected)| relative_error(actual, expected) <= tolerance)
    }

    fn model(self) -> Synthetic {
        let mut model = match self {
            Self::Matmul(format) => Synthetic::new(256, format),
            _ => Synthetic::new(40, F32),
        };
        match self {
            Self::Matmul(format) => model.layer().dense = Some(model.dense(format, 256)),
            Self::Attention(heads) => {
                model.spec.ropes[0] = Rope::new(1e4, heads.size);
                model.layer().mixer = Mixer::Attention(model.attention(heads, None));
            }
            Self::Delta(heads) => model.layer().mixer = Mixer::Delta(model.delta(heads)),
            Self::Experts => model.layer().experts = Some(model.experts([3, 7], F32, None)),
            Self::SparseAttention => {
                let entry = Entry { kv_heads: 2, value_start: 64, value_size: 32 };
                model.layer().mixer = model.sparse_attention(SparseShape {
                    heads: 6,
                    key_size: 32,
                    entry,
                    selected: [5, 4],
                });
            }
            Self::Streams => model.layer().mixer = model.streams(4),
            Self::Shortlist => model.widen_head(WIDE_VOCABULARY),
        }
        model
    }
}

fn logits(model: &Synthetic, backend: Box<dyn AnyBackend>) -> Result<Vec<f32>> {
    let mut trial = Trial::new(model, backend, PROMPT_TOKENS + DECODED_STEPS.concat().len())?;
    let mut logits = trial.step(Phase::Prefill, PROMPT_TOKENS, &COMPARED_ROWS)?.to_vec();
    for rows in DECODED_STEPS {
        logits.extend(trial.step(Phase::Decode, rows.len(), rows)?);
    }
    Ok(logits)
}

/// Whether a decoded row has the same bits however many share its step, as drafting promises.
fn batches_agree(model: &Synthetic, backend: Box<dyn AnyBackend>) -> Result<bool> {
    let mut trial = Trial::new(model, backend, 4)?;
    let together = trial.step(Phase::Decode, 4, &[1, 2, 3])?.to_vec();
    trial.rewind(1);
    let mut apart = trial.step(Phase::Decode, 2, &[0, 1])?.to_vec();
    apart.extend(trial.step(Phase::Decode, 1, &[0])?);
    Ok(apart == together)
}

fn shortlists_agree(
    model: &Synthetic,
    backend: Box<dyn AnyBackend>,
    expected: &[f32],
) -> Result<bool> {
    let mut trial = Trial::new(model, backend, PROMPT_TOKENS)?;
    trial.step(Phase::Prefill, PROMPT_TOKENS, &[0])?;
    let shortlists = trial.shortlists(&COMPARED_ROWS)?;
    // The likeliest logits in order, and the weight of all.
    let summary = |logits: &[f32], total_weight: Option<f64>| {
        let mut logits = logits.to_vec();
        logits.sort_by(|a, b| b.total_cmp(a));
        let weights = logits.iter().map(|logit| f64::from(logit - logits[0]).exp());
        let total_weight = total_weight.unwrap_or_else(|| weights.sum()) as f32;
        logits.resize(Shortlist::LEAST, 0.0);
        (logits, [total_weight])
    };
    Ok(shortlists.iter().zip(expected.chunks(WIDE_VOCABULARY)).all(|(shortlist, all)| {
        let named = Vec::from_iter(shortlist.tokens.iter().map(|&token| all[token as usize]));
        let actual = summary(&shortlist.logits, Some(shortlist.total_weight));
        let expected = summary(all, None);
        let pairs = [
            (&shortlist.logits[..], &named[..]),
            (&actual.0, &expected.0),
            (&actual.1, &expected.1),
        ];
        pairs.iter().all(|(actual, expected)| relative_error(actual, expected) <= TOLERANCE)
    }))
}

fn relative_error(actual: &[f32], expected: &[f32]) -> f32 {
    let error: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}
