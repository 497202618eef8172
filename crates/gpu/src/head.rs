//! From the residual to logits.

use siskin_engine::{Head, Phase, Result, Shortlist};
use siskin_model::{Spec, VocabSlice};

use crate::Kernel;
use crate::matmul::{Inputs, Matmul};
use crate::params::SoftcapParams;
use crate::recorder::Recorder;
use crate::shortlist::Shortlists;
use crate::slot::GpuSlot;
use crate::watchdog::{matmul_work, weights};

pub struct GpuHead<'a> {
    recorder: &'a mut Recorder,
    spec: &'a Spec,
    head: &'a siskin_model::Head,
    rows: Vec<u32>,
    /// Slices wait here, so that they can share a dispatch.
    pending: Vec<Matmul>,
}

impl<'a> GpuHead<'a> {
    pub fn new(
        recorder: &'a mut Recorder,
        spec: &'a Spec,
        head: &'a siskin_model::Head,
        rows: &[u32],
    ) -> Result<Self> {
        // The head never has rows enough to repay a tile of weights.
        if recorder.phase == Phase::Prefill {
            recorder.submit()?;
            recorder.phase = Phase::Decode;
        }
        Ok(Self { recorder, spec, head, rows: rows.into(), pending: Vec::new() })
    }

    fn finish_logits(&mut self) {
        self.dispatch_pending();
        let Self { recorder, spec, head, rows, .. } = self;
        let params = SoftcapParams {
            logits: recorder.scratch.logits,
            vocabulary: spec.vocabulary as u32,
            scale: head.scale,
            cap: head.softcap.unwrap_or(0.0),
        };
        recorder.dispatch(Kernel::Softcap(params), None, [spec.vocabulary, rows.len(), 1]);
    }

    fn dispatch_pending(&mut self) {
        let input = self.recorder.normed(self.spec, self.head.norm, self.rows.len());
        self.recorder.matmul(input, self.pending.drain(..));
    }
}

impl<'a> Head<'a, GpuSlot> for GpuHead<'a> {
    fn project(&mut self, slice: &VocabSlice, slot: &GpuSlot) -> Result<()> {
        let work = matmul_work(weights([slice.matrix]), self.rows.len(), Phase::Decode);
        if !self.recorder.limit.fits(work) {
            self.dispatch_pending();
        }
        self.recorder.begin_work(work, &[slot])?;
        let output = self.recorder.scratch.logits + slice.first_token;
        let matmul = Matmul::new(slice.matrix, slot, Inputs::List(self.rows.clone()), output);
        self.pending.push(matmul.with_stride(self.spec.vocabulary));
        if slot.is_paged() {
            self.dispatch_pending();
        }
        self.recorder.end_call(&[slot])
    }

    fn finish(mut self) -> Result<&'a mut [f32]> {
        self.finish_logits();
        let count = self.rows.len() * self.spec.vocabulary;
        self.recorder.read(self.recorder.scratch.logits, count)
    }

    fn shortlists(mut self) -> Result<Vec<Shortlist>> {
        self.finish_logits();
        Shortlists::new(self.spec.vocabulary).read(self.recorder, self.rows.len())
    }
}
