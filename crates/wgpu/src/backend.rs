use std::ops::Range;
use std::sync::Arc;

use siskin_engine::{Backend, ExpertWork, Footprint, Phase, Result, Step};
use siskin_model::{Slab, Spec, VectorId};
use siskin_pager::{Extent, READ_THREADS, Reader};

use crate::device::{Adapter, Device};
use crate::kernels::Kernel;
use crate::mixer::{Block, LayerCache};
use crate::products::{Inputs, Product};
use crate::recorder::{NONE, Recorder, float};
use crate::scratch::{STRIP, Scratch};
use crate::slot::DeviceSlot;

/// The driver's own memory, its shader compiler's, and the slack in its allocations.
const DRIVER_BYTES: u64 = 224 << 20;

pub struct Gpu {
    spec: Arc<Spec>,
    device: Arc<Device>,
    recorder: Option<Recorder>,
    phase: Phase,
    rows: usize,
}

/// `target = (target + share * N(source; weights)) * scale`, for each row.
#[derive(Clone, Copy)]
struct Norm {
    source: usize,
    /// Without them the source is taken as it is.
    weights: Option<VectorId>,
    target: usize,
    /// Whether the target's old value counts, or is taken as zero.
    keep: bool,
    share: f32,
    /// A logit for each row, whose sigmoid scales the share.
    gates: usize,
    scale: Option<VectorId>,
    /// A table of the source row for each target row.
    picks: usize,
}

impl Norm {
    fn set(target: usize, source: usize, weights: impl Into<Option<VectorId>>) -> Self {
        Self {
            source,
            weights: weights.into(),
            target,
            keep: false,
            share: 1.0,
            gates: NONE,
            scale: None,
            picks: NONE,
        }
    }

    fn add(target: usize, share: f32, source: usize, weights: Option<VectorId>) -> Self {
        Self { keep: true, share, ..Self::set(target, source, weights) }
    }
}

impl Gpu {
    pub fn new(spec: Arc<Spec>, adapter: Adapter) -> Result<Self> {
        let device = Arc::new(Device::open(adapter)?);
        Ok(Self { spec, device, recorder: None, phase: Phase::Decode, rows: 0 })
    }

    /// Such as "NVIDIA H100 (Vulkan)".
    pub fn description(&self) -> String {
        self.device.description.clone()
    }

    fn recorder(&mut self) -> &mut Recorder {
        self.recorder.as_mut().expect("the back end was prepared")
    }

    fn at(&self) -> &Scratch {
        &self.recorder.as_ref().expect("the back end was prepared").at
    }

    fn norm(&mut self, Norm { source, weights, target, keep, share, gates, scale, picks }: Norm) {
        let (width, epsilon, rows) = (self.spec.width, float(self.spec.epsilon), self.rows);
        let recorder = self.recorder();
        let (weights, scale) = (recorder.vector(weights), recorder.vector(scale));
        let parameters = [
            source,
            picks,
            weights,
            target,
            keep.into(),
            float(share),
            gates,
            scale,
            width,
            epsilon,
        ];
        recorder.dispatch(Kernel::Norm, None, &parameters, [rows, 1, 1]);
    }

    fn norm_input(&mut self, weights: VectorId) {
        self.norm(Norm::set(self.at().input, self.at().stream, weights));
    }

    fn strips(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let rows = self.rows;
        (0..rows).step_by(STRIP).map(move |start| start..rows.min(start + STRIP))
    }
}

impl Footprint for Gpu {
    fn overhead_bytes(&self) -> u64 {
        let staging = 2 * READ_THREADS * Reader::STAGING_BYTES;
        DRIVER_BYTES + staging as u64
    }

    fn slot_bytes(&self, unit: &[Extent]) -> usize {
        DeviceSlot::bytes(unit)
    }

    fn cache_bytes(&self, length: usize) -> u64 {
        self.spec.layers.iter().map(|layer| LayerCache::bytes(&layer.mixer, length)).sum()
    }

    fn scratch_bytes(&self, capacity: usize) -> u64 {
        Scratch::new(&self.spec, capacity).bytes()
    }

    fn max_capacity(&self) -> usize {
        let fits = |&capacity: &usize| self.scratch_bytes(capacity) <= self.device.max_buffer_bytes;
        (4..16).map(|power| 1 << power).take_while(fits).last().unwrap_or(0)
    }

    fn is_elastic(&self) -> bool {
        false
    }
}

impl Backend for Gpu {
    type Slot = DeviceSlot;
    type Cache = Vec<LayerCache>;

    fn prepare(&mut self, vectors: Vec<Vec<f32>>, capacity: usize) -> Result<()> {
        let scratch = Scratch::new(&self.spec, capacity);
        self.recorder = Some(Recorder::new(self.device.clone(), scratch, &vectors)?);
        Ok(())
    }

    fn slots(&mut self, sizes: &[usize], required: usize) -> Result<Vec<DeviceSlot>> {
        DeviceSlot::allocate(&self.device, sizes, required)
    }

    fn cache(&mut self, context: usize) -> Result<Self::Cache> {
        let layers = self.spec.layers.iter();
        layers.map(|layer| LayerCache::new(&self.device, &layer.mixer, context)).collect()
    }

    fn begin(&mut self, step: &Step) -> Result<()> {
        (self.rows, self.phase) = (step.rows(), step.phase);
        let recorder = self.recorder();
        recorder.submit()?;
        for (&offset, rotations) in recorder.at.rotations.iter().zip(&step.rotations) {
            recorder.write(offset, rotations.as_flattened());
        }
        Ok(())
    }

    fn embed(&mut self, slab: &Slab, slot: &DeviceSlot, rows: &[(u32, u32)]) -> Result<()> {
        let (width, scale) = (self.spec.width, float(self.spec.embedding_scale));
        let [codes, scales, biases] = slot.planes(&slab.matrix).map(|offset| offset as usize);
        let recorder = self.recorder();
        let pairs = recorder.table(rows.iter().flat_map(|&(row, token)| [row, token]));
        let parameters =
            [codes, scales, biases, slab.matrix.rows, pairs, recorder.at.stream, width, scale];
        recorder.dispatch(
            Kernel::Embed(slab.matrix.format),
            Some(&slot.slab),
            &parameters,
            [rows.len(), 1, 1],
        );
        recorder.submit()
    }

    fn mix(
        &mut self,
        layer: usize,
        slot: &DeviceSlot,
        step: &Step,
        caches: &mut [Self::Cache],
    ) -> Result<()> {
        let spec = self.spec.clone();
        let frame = spec.layers[layer].mixer.frame();
        self.norm_input(frame.norm);
        let block = Block { spec: &spec, layer, slot, step, caches };
        self.strips().for_each(|strip| block.strip(self.recorder(), strip));
        let Scratch { stream, branch, .. } = *self.at();
        self.norm(Norm::add(stream, frame.branch_scale, branch, frame.output_norm));
        self.recorder().submit()
    }

    fn route(&mut self, layer: usize, slot: &DeviceSlot) -> Result<&[f32]> {
        let (router, rows, phase) =
            (self.spec.experts(layer).router.clone(), self.rows, self.phase);
        self.norm_input(router.norm);
        let recorder = self.recorder();
        let product = Product::new(router.matrix, slot, Inputs::Run(0..rows), recorder.at.results);
        recorder.multiply(phase, recorder.at.input, [product]);
        Ok(recorder.read_results(rows * router.matrix.rows)?)
    }

    fn dense(&mut self, layer: usize, slot: &DeviceSlot) -> Result<()> {
        let dense = self.spec.dense(layer).clone();
        self.norm_input(dense.norm);
        let (phase, Scratch { input, results, .. }) = (self.phase, self.at().clone());
        let share =
            dense.share.map(|share| Product::new(share, slot, Inputs::Run(0..self.rows), results));
        self.recorder().multiply(phase, input, share);
        for strip in self.strips() {
            let output = self.at().branch + strip.start * self.spec.width;
            self.recorder().mlps(phase, &dense.mlp, &[(Inputs::Run(strip), slot, output)]);
        }
        self.recorder().submit()
    }

    fn begin_experts(&mut self, layer: usize) -> Result<()> {
        self.norm_input(self.spec.experts(layer).norm);
        self.norm(Norm { share: 0.0, ..Norm::set(self.at().sum, self.at().stream, None) });
        Ok(())
    }

    fn experts(&mut self, layer: usize, work: &[ExpertWork<DeviceSlot>]) -> Result<()> {
        let (mlp, phase) = (self.spec.experts(layer).mlp, self.phase);
        let output = |first_staged: usize| self.at().staged + first_staged * self.spec.width;
        let work = work.iter().map(|it| (Inputs::List(it.rows), it.slot, output(it.first_staged)));
        let work: Vec<_> = work.collect();
        self.recorder().mlps(phase, &mlp, &work);
        self.recorder().submit()
    }

    fn fold(&mut self, rows: &[u32], shares: &[f32]) -> Result<()> {
        // A workgroup owns a row's sum. The sort is stable, which keeps each row's order.
        let mut order: Vec<_> = (0..rows.len()).collect();
        order.sort_by_key(|&staged| rows[staged]);
        let (width, recorder) = (self.spec.width, self.recorder());
        let mut targets = Vec::new();
        for run in order.chunk_by(|&a, &b| rows[a] == rows[b]) {
            let terms =
                recorder.table(run.iter().flat_map(|&at| [at as u32, shares[at].to_bits()]));
            targets.push([rows[run[0]], terms as u32, run.len() as u32]);
        }
        let groups = [width.div_ceil(64), targets.len(), 1];
        let parameters =
            [recorder.table(targets.concat()), recorder.at.staged, recorder.at.sum, width];
        recorder.dispatch(Kernel::Fold, None, &parameters, groups);
        Ok(())
    }

    fn merge(&mut self, layer: usize) -> Result<()> {
        let (spec, Scratch { stream, branch, sum, results, .. }) =
            (self.spec.clone(), self.at().clone());
        let layer = &spec.layers[layer];
        if let Some(weights) = layer.experts.as_ref().and_then(|experts| experts.output_norm) {
            self.norm(Norm::set(sum, sum, weights));
        }
        if let Some(dense) = &layer.dense {
            let (keep, gates) = (layer.experts.is_some(), dense.share.map_or(NONE, |_| results));
            self.norm(Norm { keep, gates, ..Norm::set(sum, branch, dense.output_norm) });
        }
        let add = Norm::add(stream, layer.merge.branch_scale, sum, layer.merge.norm);
        self.norm(Norm { scale: layer.merge.stream_scale, ..add });
        Ok(())
    }

    fn begin_head(&mut self, rows: &[u32]) -> Result<()> {
        self.rows = rows.len();
        let picks = self.recorder().table(rows.iter().copied());
        self.norm(Norm {
            picks,
            ..Norm::set(self.at().input, self.at().stream, self.spec.head.norm)
        });
        Ok(())
    }

    fn head(&mut self, slab: &Slab, slot: &DeviceSlot) -> Result<()> {
        let (inputs, stride) = (Inputs::Run(0..self.rows), self.spec.vocabulary);
        let recorder = self.recorder();
        let output = recorder.at.results + slab.first_token;
        let product = Product { matrix: slab.matrix, slot, inputs, output, stride };
        recorder.multiply(Phase::Decode, recorder.at.input, [product]);
        recorder.submit()
    }

    fn logits(&mut self) -> Result<&mut [f32]> {
        let (head, vocabulary, rows) = (&self.spec.head, self.spec.vocabulary, self.rows);
        let parameters =
            [self.at().results, vocabulary, float(head.scale), float(head.cap.unwrap_or(0.0))];
        let recorder = self.recorder();
        recorder.dispatch(Kernel::Soften, None, &parameters, [vocabulary.div_ceil(64), rows, 1]);
        recorder.read_results(rows * vocabulary)
    }
}
