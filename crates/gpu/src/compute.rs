//! A loaded model: its recorder, its KV caches, and the parts of the forward pass.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use siskin_engine::{
    Backend, Batch, Compute, FeedForward, Footprint, Head, KvStore, PREDICTED_ROWS, Plan, Purpose,
    Result,
};
use siskin_model::graph::Value;
use siskin_model::{CacheLayout, Graph, Merge, Mixer, MixerCommon, Spec, VocabSlice};

use crate::buffer::Region;
use crate::feed_forward::{Layer, Prediction};
use crate::graph::GraphRun;
use crate::head::GpuHead;
use crate::kv::KvPool;
use crate::matmul::{Inputs, Matmul};
use crate::mixer::MixerInput;
use crate::params::{EmbedParams, Offset, OperandParams};
use crate::recorder::Recorder;
use crate::residual::Branch;
use crate::scratch::Scratch;
use crate::slot::GpuSlot;
use crate::tentative::TentativeRuns;
use crate::watchdog::mixer_row_work;
use crate::{Gpu, Kernel, trigonometry};

pub struct GpuCompute {
    gpu: Gpu,
    recorder: Recorder,
    kv: KvPool,
    /// Of the batch.
    rows: usize,
    prediction: Option<Prediction>,
    tentative: TentativeRuns,
}

impl Backend for Gpu {
    type Compute = GpuCompute;

    const PHASES_AGREE: bool = false;
    const HAS_SHORTLISTS: bool = true;

    #[inline]
    fn cos_sin(angle: f32) -> [f32; 2] {
        trigonometry::cos_sin(angle)
    }

    fn for_spec(&self, spec: Arc<Spec>) -> Result<Self> {
        let (in_place, pin_limit) = (self.in_place, self.pin_limit.clone());
        Ok(Self { in_place, pin_limit, ..Self::new(spec, self.device.clone(), true)? })
    }

    fn load(self, vectors: Vec<Vec<f32>>, plan: &Plan) -> Result<GpuCompute> {
        let scratch = Scratch::new(&self.spec, plan.chunk);
        let table_words = plan.sequences * self.geometry.sequence_table_words(plan.context);
        let recorder = Recorder::new(self.device.clone(), scratch, &vectors, table_words)?;
        let (geometry, tables) = (self.geometry.clone(), recorder.lasting_tables());
        let kv = KvPool::new(&*self.device, geometry, plan.context, plan.sequences, tables)?;
        Ok(GpuCompute {
            gpu: self,
            recorder,
            kv,
            rows: 0,
            prediction: None,
            tentative: TentativeRuns::default(),
        })
    }
}

impl GpuCompute {
    fn layer(&mut self, index: usize, rows: usize) -> Layer<'_> {
        Layer::new(&mut self.recorder, &self.gpu.spec, index, rows, &mut self.prediction)
    }

    fn region(&self, value: Value, first_row: usize, floats: usize) -> [Region; 1] {
        let start = self.recorder.address(self.recorder.value(value, first_row));
        [Region { start, length: 4 * floats }]
    }

    /// Adds attention or a delta net to the residual.
    fn fused_mixer(&mut self, layer: usize, slot: &GpuSlot, batch: &Batch) -> Result<()> {
        let Self { gpu: Gpu { spec, .. }, recorder, kv, .. } = self;
        let (mixer, rows, cache) =
            (&spec.layers[layer].mixer, batch.rows(), spec.caches_of(layer).start);
        let common = mixer.common().expect("it is no graph");
        let normed = recorder.normed(spec, common.norm, rows);
        let has_delta = mixer.delta().is_some();
        let row_work = mixer_row_work(mixer, batch.last_position(), batch.phase);
        let mut even = recorder.mixer_ubatches(batch, has_delta, row_work, recorder.scratch.ubatch);
        for ubatch in batch.ubatches(even.next().map_or(rows, |first| first.len())) {
            recorder.begin_work(row_work * ubatch.len() as u64, &[slot])?;
            let skipped = ubatch.start * batch.hidden_size;
            let input = OperandParams { start: normed.start + skipped, ..normed };
            let input = MixerInput { spec, cache, slot, input, batch, kv };
            match mixer {
                Mixer::Attention(attention) => input.attention(attention, recorder, ubatch.clone()),
                Mixer::Delta(delta) => input.delta(delta, recorder, ubatch.clone()),
                Mixer::Graph(_) => unreachable!("it has nothing in common"),
            }
            let output = recorder.scratch.branch + skipped;
            input.output(common.output, recorder, ubatch.len(), output);
        }
        let branch = Branch { start: recorder.scratch.branch, norm: common.output_norm };
        let MixerCommon { branch_scale, replaces, .. } = common;
        let merge = Merge { branch_scale, replaces, ..Merge::SUM };
        recorder.add_residual(spec, [branch, Branch::NONE], Offset::NONE, &merge, rows);
        recorder.end_call(&[slot])
    }
}

impl KvStore for GpuCompute {
    fn entries(&self, layout: CacheLayout) -> usize {
        self.kv.entries(layout)
    }

    fn snapshot(
        &mut self,
        sequence: usize,
        cache: usize,
        positions: Range<usize>,
        bytes: &mut [u8],
    ) -> Result<()> {
        self.tentative.commit(&mut self.recorder, &self.gpu.spec, &self.kv);
        self.recorder.download(&self.kv.regions(sequence, cache, positions), bytes)
    }

    fn restore(
        &mut self,
        sequence: usize,
        cache: usize,
        positions: Range<usize>,
        bytes: &[u8],
    ) -> Result<()> {
        self.tentative.commit(&mut self.recorder, &self.gpu.spec, &self.kv);
        self.recorder.upload(&self.kv.regions(sequence, cache, positions), bytes)
    }

    fn rewind(&mut self, sequence: usize, rows: usize) {
        self.tentative.take_back(sequence, rows);
    }

    fn resize(&mut self, sequence: usize, length: usize) -> Result<()> {
        if length == 0 {
            self.tentative.discard(sequence);
        }
        self.kv.resize(&mut self.recorder, sequence, length)
    }
}

impl Compute for GpuCompute {
    type Slot = GpuSlot;

    fn footprint(&self) -> &dyn Footprint {
        &self.gpu
    }

    fn slots(&mut self, sizes: &[usize], purpose: Purpose) -> Result<Vec<GpuSlot>> {
        let Gpu { device, in_place, pin_limit, .. } = &self.gpu;
        GpuSlot::row(device, sizes, purpose, *in_place, pin_limit)
    }

    fn lend_slots(&mut self, sizes: &[usize]) -> Vec<GpuSlot> {
        let places = self.kv.lend(sizes).into_iter();
        places.map(|place| GpuSlot::paged_at(&self.gpu.device, place)).collect()
    }

    fn overlaps_copies(&self) -> bool {
        self.gpu.device.properties().overlaps_copies
    }

    fn lent_slots(&self) -> usize {
        self.kv.lent()
    }

    fn begin(&mut self, batch: &Batch) -> Result<()> {
        let Self { recorder, rows, prediction, .. } = self;
        *prediction = None;
        recorder.submit()?;
        (recorder.phase, recorder.hidden_size) = (batch.phase, batch.hidden_size);
        self.tentative.commit(recorder, &self.gpu.spec, &self.kv);
        *rows = batch.rows();
        for (&offset, rotations) in recorder.scratch.rotations.iter().zip(&batch.rotations) {
            if !rotations.is_empty() {
                recorder.write(offset, rotations.as_flattened());
            }
        }
        Ok(())
    }

    fn read_rows(&mut self, value: Value, rows: &mut [f32]) -> Result<()> {
        self.recorder.download(&self.region(value, 0, rows.len()), cast_slice_mut(rows))
    }

    fn write_rows(&mut self, value: Value, first_row: usize, rows: &[f32]) -> Result<()> {
        self.recorder.upload(&self.region(value, first_row, rows.len()), cast_slice(rows))
    }

    fn run_graph(&mut self, graph: &Graph, slot: Option<&GpuSlot>, batch: &Batch) -> Result<()> {
        let Self { gpu: Gpu { spec, .. }, recorder, kv, .. } = self;
        GraphRun { spec, graph, first_cache: spec.drafter_caches().start, slot, batch, kv }
            .run(recorder)
    }

    fn embed(&mut self, slice: &VocabSlice, slot: &GpuSlot, rows: &[(u32, u32)]) -> Result<()> {
        let Self { gpu: Gpu { spec, .. }, recorder, .. } = self;
        let jobs = Vec::from_iter(rows.iter().map(|&(row, token)| {
            let output = recorder.scratch.residual + row as usize * slice.matrix.columns;
            let token = Inputs::Range(token as usize..token as usize + 1);
            recorder.job(&Matmul::new(slice.matrix, slot, token, output))
        }));
        let params = EmbedParams {
            jobs: recorder.table(&jobs),
            hidden_size: slice.matrix.columns as u32,
            scale: spec.embedding_scale,
        };
        let (format, data) = (slice.matrix.format, Some(slot.address().buffer));
        // Slices share a dispatch, so that it is the same whichever of them the tokens are in.
        match recorder.last_dispatch() {
            Some(last)
                if last.data == data
                    && matches!(last.kernel, Kernel::Embed(it, _) if it == format) =>
            {
                last.extent[0] += rows.len() as u32;
            }
            _ => recorder.dispatch(Kernel::Embed(format, params), data, [rows.len(), 1, 1]),
        }
        recorder.end_call(&[slot])
    }

    fn predict_experts(&mut self, layer: usize, router: &GpuSlot) -> Result<Vec<f32>> {
        match self.prediction.take() {
            Some(prediction) if prediction.layer == layer => Ok(prediction.logits),
            _ => self.layer(layer, self.rows.min(PREDICTED_ROWS)).router_logits(router),
        }
    }

    fn mix<'a>(
        &'a mut self,
        layer: usize,
        slot: &GpuSlot,
        batch: &Batch,
    ) -> Result<impl FeedForward<GpuSlot> + use<'a>> {
        let Self { gpu: Gpu { spec, .. }, recorder, kv, .. } = self;
        self.tentative.note(spec, layer, batch);
        if let Mixer::Graph(graph) = &spec.layers[layer].mixer {
            let first_cache = spec.caches_of(layer).start;
            GraphRun { spec, graph, first_cache, slot: Some(slot), batch, kv }.run(recorder)?;
        } else {
            self.fused_mixer(layer, slot, batch)?;
        }
        Ok(self.layer(layer, self.rows))
    }

    fn head<'a>(
        &'a mut self,
        head: &'a siskin_model::Head,
        rows: &[u32],
    ) -> Result<impl Head<'a, GpuSlot> + use<'a>> {
        GpuHead::new(&mut self.recorder, &self.gpu.spec, head, rows)
    }
}
