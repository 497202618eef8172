//! The second half of a layer: the router, the dense MLP and the experts.

use siskin_engine::{
    Choice, ExpertSum, FeedForward, PREDICTED_ROWS, Phase, Residency, Result, Routed, SMALL_BATCH,
};
use siskin_model::Spec;

use crate::Kernel;
use crate::experts::Experts;
use crate::matmul::{Inputs, Matmul, MlpWork};
use crate::params::{Offset, TopKParams};
use crate::recorder::Recorder;
use crate::residual::Branch;
use crate::scratch::CHOICE_FLOATS;
use crate::slot::GpuSlot;
use crate::watchdog::{matmul_work, mlp_weights, row_work, weights};

/// A router's logits for the residual as it was one layer earlier. They come back with that layer's
/// choices, so the host need not wait for the device a second time.
pub struct Prediction {
    pub layer: usize,
    pub logits: Vec<f32>,
}

pub struct Layer<'a> {
    recorder: &'a mut Recorder,
    spec: &'a Spec,
    index: usize,
    /// Of the batch.
    rows: usize,
    /// Whether the host has learnt the layer's experts, which may be on their way.
    is_fetching: bool,
    prediction: &'a mut Option<Prediction>,
}

impl<'a> Layer<'a> {
    pub fn new(
        recorder: &'a mut Recorder,
        spec: &'a Spec,
        index: usize,
        rows: usize,
        prediction: &'a mut Option<Prediction>,
    ) -> Self {
        Self { recorder, spec, index, rows, is_fetching: false, prediction }
    }

    /// Runs a layer's router on the residual as it is now.
    fn run_router(
        &mut self,
        layer: usize,
        slot: &GpuSlot,
        rows: usize,
        logits: Offset,
    ) -> Result<()> {
        let recorder = &mut *self.recorder;
        let router = &self.spec.experts(layer).router;
        let input = recorder.normed(self.spec, router.norm, rows);
        recorder.begin_work(matmul_work(weights([router.matrix]), rows, recorder.phase), &[])?;
        recorder.matmul(input, [Matmul::new(router.matrix, slot, Inputs::Range(0..rows), logits)]);
        Ok(())
    }

    /// Turns this layer's logits into choices, which stay in the scratch.
    fn choose(&mut self) {
        let (recorder, rows) = (&mut *self.recorder, self.rows);
        let router = &self.spec.experts(self.index).router;
        let params = TopKParams {
            logits: recorder.scratch.logits,
            experts: router.matrix.rows as u32,
            top_k: router.top_k as u32,
            scale: router.scale,
            scoring: router.scoring as u32,
            weight_scale: router.weight_scale,
            biases: recorder.vector(router.biases),
            expert_scales: recorder.vector(router.expert_scales),
            choices: recorder.scratch.choices,
        };
        recorder.dispatch(Kernel::TopK(params), None, [rows, 1, 1]);
    }

    fn read_choices(&mut self, next_router: Option<&GpuSlot>) -> Result<Routed> {
        self.is_fetching = true;
        let (start, next) = (self.recorder.scratch.choices, self.index + 1);
        let chosen = self.rows * self.spec.experts(self.index).router.top_k * CHOICE_FLOATS;
        let mut predicted = 0;
        if let Some(router) = next_router {
            let rows = self.rows.min(PREDICTED_ROWS);
            self.run_router(next, router, rows, start + chosen)?;
            predicted = rows * self.spec.experts(next).router.matrix.rows;
        }
        let (choices, logits) = self.recorder.read(start, chosen + predicted)?.split_at(chosen);
        *self.prediction = next_router.map(|_| Prediction { layer: next, logits: logits.into() });
        let choice =
            |&[expert, weight]: &[f32; CHOICE_FLOATS]| Choice { expert: expert as usize, weight };
        Ok(Routed::Choices(choices.as_chunks().0.iter().map(choice).collect()))
    }
}

impl FeedForward<GpuSlot> for Layer<'_> {
    fn route(&mut self, router: &GpuSlot, residency: Residency<GpuSlot>) -> Result<Routed> {
        self.run_router(self.index, router, self.rows, self.recorder.scratch.logits)?;
        self.choose();
        // A larger batch must be grouped by expert, which the host does.
        let is_small = self.recorder.phase == Phase::Decode && self.rows <= SMALL_BATCH;
        match residency {
            Residency::Fixed(ends @ [first, last])
                if is_small && first.address().buffer == last.address().buffer =>
            {
                Experts::new(self.recorder, self.spec, self.index, self.rows).run_chosen(ends)?;
                Ok(Routed::OnDevice)
            }
            Residency::Fixed(_) => self.read_choices(None),
            Residency::Paged { next_router } => self.read_choices(next_router),
        }
    }

    fn router_logits(&mut self, router: &GpuSlot) -> Result<Vec<f32>> {
        self.run_router(self.index, router, self.rows, self.recorder.scratch.logits)?;
        self.is_fetching = true;
        let count = self.rows * self.spec.experts(self.index).router.matrix.rows;
        Ok(self.recorder.read(self.recorder.scratch.logits, count)?.to_vec())
    }

    fn dense(&mut self, slot: &GpuSlot) -> Result<()> {
        let (recorder, rows) = (&mut *self.recorder, self.rows);
        let dense = self.spec.dense(self.index);
        let input = recorder.normed(self.spec, dense.norm, rows);
        if let Some(gate) = dense.output_gate {
            recorder.begin_work(matmul_work(weights([gate]), rows, recorder.phase), &[slot])?;
            let gates = recorder.scratch.gates;
            recorder.matmul(input, [Matmul::new(gate, slot, Inputs::Range(0..rows), gates)]);
        }
        let row_work = row_work(mlp_weights(&dense.mlp), recorder.phase);
        for ubatch in recorder.ubatches(rows, row_work, recorder.scratch.ubatch) {
            recorder.begin_work(row_work * ubatch.len() as u64, &[slot])?;
            let output = recorder.scratch.branch + ubatch.start * recorder.hidden_size;
            let work = MlpWork { weights: slot.into(), inputs: Inputs::Range(ubatch), output };
            recorder.mlps(&dense.mlp, input, &[work]);
        }
        recorder.end_call(&[slot])?;
        if self.is_fetching {
            recorder.submit()?;
        }
        Ok(())
    }

    fn experts(&mut self) -> impl ExpertSum<GpuSlot> {
        Experts::new(self.recorder, self.spec, self.index, self.rows)
    }

    fn finish(self) -> Result<()> {
        let Self { recorder, spec, index, rows, .. } = self;
        let (layer, scratch) = (&spec.layers[index], &recorder.scratch);
        let (mut branches, mut gates) = ([Branch::NONE; 2], Offset::NONE);
        if let Some(dense) = &layer.dense {
            branches[0] = Branch { start: scratch.branch, norm: dense.output_norm };
            gates = dense.output_gate.map_or(Offset::NONE, |_| scratch.gates);
        }
        if let Some(experts) = &layer.experts {
            branches[1] = Branch { start: scratch.sum, norm: experts.output_norm };
        }
        recorder.add_residual(spec, branches, gates, &layer.merge, rows);
        // Where no router holds the host back, it would report progress that was not made.
        if recorder.phase == Phase::Prefill && layer.experts.is_none() {
            recorder.end_layer()?;
        }
        recorder.end_call(&[])
    }
}
