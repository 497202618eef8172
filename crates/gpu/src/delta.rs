//! The gated delta net, from the normed residual to the input of its output matrix.

use std::ops::Range;

use siskin_engine::Span;
use siskin_model::Delta;

use crate::Kernel;
use crate::kv::KvPool;
use crate::matmul::{Inputs, Matmul};
use crate::mixer::MixerInput;
use crate::params::{ConvParams, DeltaRuleParams, GatedNormParams, MapParams, Offset};
use crate::recorder::Recorder;

/// The rows of one dispatch. Some drivers cut off a shader whose loops run too long.
const CHUNK: usize = 64;

/// The convolution and the delta rule, on the projections of some rows of a batch.
pub struct Recurrence<'a> {
    pub delta: &'a Delta,
    pub kv: &'a KvPool,
    pub cache: usize,
    pub projected: Offset,
    pub rows: Range<usize>,
}

impl Recurrence<'_> {
    /// Where each of the four projections begins, with all its rows.
    fn parts(&self) -> [Offset; 4] {
        let mut before = 0;
        self.delta.projections().map(|(_, width)| {
            before += width;
            self.projected + (before - width) * self.rows.len()
        })
    }

    /// Overwrites the span's queries, keys and values. The state changes only if it `commits`.
    pub fn run(&self, recorder: &mut Recorder, span: &Span, commits: bool) {
        let Self { delta, kv, cache, .. } = *self;
        let ([qkv, _, decays, betas], heads) = (self.parts(), delta.shape);
        let (skipped, buffer) = (span.rows.start - self.rows.start, Some(kv.buffer(cache)));
        let conv = ConvParams {
            qkv: qkv + skipped * heads.channels(),
            weights: recorder.vector(delta.convolution),
            rows: span.rows.len() as u32,
            state: kv.state(span.sequence, cache),
            fresh: (span.first_position == 0).into(),
            commits: commits.into(),
        };
        recorder.dispatch(Kernel::Conv(heads, conv), buffer, [heads.channels(), 1, 1]);
        let rule = DeltaRuleParams {
            qkv: conv.qkv,
            decays: decays + skipped * heads.value_heads,
            betas: betas + skipped * heads.value_heads,
            decay_rates: recorder.vector(delta.decay_rates),
            decay_biases: recorder.vector(delta.decay_biases),
            output: recorder.scratch.intermediate + skipped * heads.value_width(),
            rows: conv.rows,
            state: conv.state,
            fresh: conv.fresh,
            commits: conv.commits,
        };
        recorder.dispatch(Kernel::DeltaRule(heads, rule), buffer, [heads.value_width(), 1, 1]);
    }
}

impl MixerInput<'_> {
    /// A batch that may be rewound must be one ubatch.
    pub fn delta(&self, delta: &Delta, recorder: &mut Recorder, ubatch: Range<usize>) {
        let Self { spec, cache, slot, batch, kv, .. } = *self;
        let projected = recorder.scratch.projected;
        let recurrence = Recurrence { delta, kv, cache, projected, rows: ubatch.clone() };
        let mut matmuls = Vec::new();
        for ((stack, width), mut output) in delta.projections().into_iter().zip(recurrence.parts())
        {
            for &matrix in stack {
                matmuls.push(
                    Matmul::new(matrix, slot, Inputs::Range(0..ubatch.len()), output)
                        .with_stride(width),
                );
                output = output + matrix.rows;
            }
        }
        recorder.matmul(self.input, matmuls);

        if batch.spans.iter().any(|span| batch.may_rewind(span.sequence)) {
            let floats = ubatch.len() * delta.projected_width();
            let copy = MapParams::copy(projected, recorder.scratch.tentative[cache], floats);
            recorder.dispatch(Kernel::Map(copy), None, [floats, 1, 1]);
        }
        for span in batch.runs(ubatch.clone(), |_| CHUNK) {
            recurrence.run(recorder, &span, !batch.may_rewind(span.sequence));
        }
        let ([_, gates, ..], heads) = (recurrence.parts(), delta.shape);
        let norm = GatedNormParams {
            values: recorder.scratch.intermediate,
            gates,
            weights: recorder.vector(delta.head_norm),
            epsilon: spec.epsilon,
            sigmoid_gate: delta.sigmoid_gate.into(),
        };
        recorder.dispatch(
            Kernel::GatedNorm(heads, norm),
            None,
            [heads.value_heads, ubatch.len(), 1],
        );
    }
}
