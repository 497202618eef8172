//! A loaded model: its scratch, its KV caches, and the parts of the forward pass.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use siskin_engine::{
    Backend, Batch, Compute, FeedForward, Footprint, Head, KvStore, LOGIT_ROWS, Phase, Plan,
    Purpose, Result, ScratchSizes,
};
use siskin_model::graph::Value;
use siskin_model::{CacheLayout, Graph, Mixer, MixerCommon, Spec, VocabSlice};
use siskin_pager::HostSlot;

use crate::UBATCH;
use crate::attention::AttentionLayer;
use crate::backend::Cpu;
use crate::cache::LayerCache;
use crate::delta::{DeltaLayer, TentativeRows};
use crate::feed_forward::Layer;
use crate::floats::Floats;
use crate::graph::GraphRun;
use crate::kernels::matmul::{Matmul, matmul};
use crate::kernels::rowwise;
use crate::kernels::scan::scan;
use crate::kernels::task::Weights;
use crate::scratch::Scratch;

pub struct CpuCompute {
    cpu: Cpu,
    context: usize,
    /// By sequence, and then as the spec numbers them.
    caches: Vec<Vec<LayerCache>>,
    tentative: TentativeRows,
    scratch: Scratch,
    /// The rows that the scratch is sized for, and those of the batch.
    capacity: usize,
    rows: usize,
    logits: Floats,
    /// The numbers from zero up, from which runs of rows are sliced.
    counting: Vec<u32>,
}

impl Backend for Cpu {
    type Compute = CpuCompute;

    const PHASES_AGREE: bool = true;

    fn for_spec(&self, spec: Arc<Spec>) -> Result<Self> {
        Self::new(spec, self.machine.threads.count(), self.machine.isa)
    }

    fn load(mut self, vectors: Vec<Vec<f32>>, plan: &Plan) -> Result<CpuCompute> {
        self.machine.vectors = vectors;
        let most_rows =
            ScratchSizes::new(&self.spec, plan.chunk, UBATCH).staged_rows.max(plan.chunk);
        let caches = (0..plan.sequences).map(|_| empty_cache(&self, plan.context));
        Ok(CpuCompute {
            context: plan.context,
            caches: caches.collect::<Result<_>>()?,
            tentative: TentativeRows::default(),
            scratch: self.scratch(0)?,
            capacity: 0,
            rows: 0,
            logits: Floats::new(LOGIT_ROWS * self.spec.vocabulary)?,
            counting: (0..most_rows as u32).collect(),
            cpu: self,
        })
    }
}

fn empty_cache(cpu: &Cpu, context: usize) -> Result<Vec<LayerCache>> {
    cpu.spec.caches().map(|layout| LayerCache::new(layout, context)).collect()
}

impl CpuCompute {
    /// Makes some caches of the batch's sequences ready for its rows.
    fn grow(&mut self, caches: Range<usize>, batch: &Batch) -> Result<()> {
        for span in &batch.spans {
            for cache in &mut self.caches[span.sequence][caches.clone()] {
                cache.grow(span.position(span.rows.end))?;
            }
        }
        Ok(())
    }

    /// Only a mixer has a use for its `layer`.
    fn graph(
        &mut self,
        graph: &Graph,
        [layer, first_cache]: [usize; 2],
        slot: Option<&HostSlot>,
        batch: &Batch,
    ) {
        let Self { cpu: Cpu { spec, machine }, scratch, counting, caches, tentative, .. } = self;
        for start in (0..batch.rows()).step_by(UBATCH) {
            let ubatch = start..batch.rows().min(start + UBATCH);
            let run = GraphRun { spec, machine, layer, first_cache, slot, batch, ubatch, counting };
            graph.ops.iter().for_each(|op| run.op(op, scratch, caches, tentative));
        }
    }

    /// Adds attention or a delta net to the residual.
    fn fused_mixer(&mut self, layer: usize, slot: &HostSlot, batch: &Batch) {
        let Self { cpu, scratch, counting, caches, tentative, .. } = self;
        let Cpu { spec, machine } = &*cpu;
        let cache = spec.caches_of(layer).start;
        let (rows, hidden_size, mixer) =
            (batch.rows(), batch.hidden_size, &spec.layers[layer].mixer);
        let MixerCommon { norm, output, output_norm, branch_scale, replaces } =
            mixer.common().expect("it is no graph");
        scratch.input.fill_normed(machine, &scratch.residual, &counting[..rows], norm);
        for ubatch in batch.ubatches(UBATCH) {
            let (start, inputs) = (ubatch.start, &counting[ubatch.clone()]);
            match mixer {
                Mixer::Attention(attention) => {
                    let rope = &spec.ropes[attention.rope];
                    AttentionLayer { machine, spec: attention, rope, cache, slot, batch, inputs }
                        .run(scratch, caches, ubatch);
                }
                Mixer::Delta(spec) => {
                    DeltaLayer { machine, spec, layer, cache, slot, batch, inputs }
                        .run(scratch, caches, tentative, ubatch);
                }
                Mixer::Graph(_) => unreachable!("it has nothing in common"),
            }
            let branch = &mut scratch.branch[start * hidden_size..];
            matmul(
                machine,
                &scratch.intermediate,
                [Matmul::new(&output, slot, &counting[..inputs.len()], branch)],
            );
        }
        let residual = scratch.residual[..rows * hidden_size].chunks_exact_mut(hidden_size);
        machine.threads.each(
            residual.zip(scratch.branch.chunks_exact_mut(hidden_size)),
            |(residual, branch)| {
                machine.norm(branch, output_norm);
                if replaces {
                    residual.fill(0.0);
                }
                rowwise::accumulate(machine.isa, residual, branch, branch_scale, 1.0);
            },
        );
    }

    fn commit_tentative(&mut self) {
        let Self { cpu: Cpu { spec, machine }, caches, scratch, .. } = self;
        self.tentative.commit(spec, machine, caches, &mut scratch.workspace);
    }
}

impl KvStore for CpuCompute {
    fn entries(&self, layout: CacheLayout) -> usize {
        LayerCache::entries(layout, self.context)
    }

    fn snapshot(
        &mut self,
        sequence: usize,
        cache: usize,
        positions: Range<usize>,
        bytes: &mut [u8],
    ) -> Result<()> {
        self.commit_tentative();
        self.caches[sequence][cache].read(positions, bytes);
        Ok(())
    }

    fn restore(
        &mut self,
        sequence: usize,
        cache: usize,
        positions: Range<usize>,
        bytes: &[u8],
    ) -> Result<()> {
        self.commit_tentative();
        let cache = &mut self.caches[sequence][cache];
        cache.grow(positions.end)?;
        cache.write(&self.cpu.machine.threads, positions, bytes);
        Ok(())
    }

    fn rewind(&mut self, sequence: usize, rows: usize) {
        self.tentative.take_back(sequence, rows);
    }

    /// The system gives a cache its pages as they are written.
    fn resize(&mut self, sequence: usize, length: usize) -> Result<()> {
        if length == 0 {
            self.tentative.discard(sequence);
            self.caches[sequence] = empty_cache(&self.cpu, self.context)?;
        }
        Ok(())
    }
}

impl Compute for CpuCompute {
    type Slot = HostSlot;

    fn footprint(&self) -> &dyn Footprint {
        &self.cpu
    }

    fn slots(&mut self, sizes: &[usize], _: Purpose) -> Result<Vec<HostSlot>> {
        Ok(HostSlot::row(sizes)?)
    }

    fn begin(&mut self, batch: &Batch) -> Result<()> {
        self.commit_tentative();
        if self.capacity != batch.capacity {
            self.scratch = self.cpu.scratch(batch.capacity)?;
            self.capacity = batch.capacity;
        }
        self.rows = batch.rows();
        self.cpu.machine.phase = batch.phase;
        self.cpu.machine.hidden_size = batch.hidden_size;
        Ok(())
    }

    fn read_rows(&mut self, value: Value, rows: &mut [f32]) -> Result<()> {
        let ubatch = 0..rows.len() / value.width;
        rows.copy_from_slice(self.scratch.split(&self.cpu.machine, ubatch).0.rows(value));
        Ok(())
    }

    fn write_rows(&mut self, value: Value, first_row: usize, rows: &[f32]) -> Result<()> {
        let ubatch = first_row..first_row + rows.len() / value.width;
        self.scratch.split(&self.cpu.machine, ubatch).0.write(value).1.copy_from_slice(rows);
        Ok(())
    }

    fn run_graph(&mut self, graph: &Graph, slot: Option<&HostSlot>, batch: &Batch) -> Result<()> {
        let caches = self.cpu.spec.drafter_caches();
        self.grow(caches.clone(), batch)?;
        self.graph(graph, [0, caches.start], slot, batch);
        Ok(())
    }

    fn embed(&mut self, slice: &VocabSlice, slot: &HostSlot, rows: &[(u32, u32)]) -> Result<()> {
        let (weights, width) = (Weights::in_slot(&slice.matrix, slot), slice.matrix.columns);
        for &(row, token) in rows {
            let residual = &mut self.scratch.residual[row as usize * width..][..width];
            weights.decode_row(token as usize, residual);
            residual.iter_mut().for_each(|value| *value *= self.cpu.spec.embedding_scale);
        }
        Ok(())
    }

    fn predict_experts(&mut self, layer: usize, router: &HostSlot) -> Result<Vec<f32>> {
        let Self { cpu, scratch, counting, rows, .. } = self;
        Layer { cpu, scratch, counting, rows: *rows, index: layer }.router_logits(router)
    }

    fn mix<'a>(
        &'a mut self,
        layer: usize,
        slot: &HostSlot,
        batch: &Batch,
    ) -> Result<impl FeedForward<HostSlot> + use<'a>> {
        let spec = self.cpu.spec.clone();
        let caches = spec.caches_of(layer);
        self.grow(caches.clone(), batch)?;
        match &spec.layers[layer].mixer {
            Mixer::Graph(graph) => self.graph(graph, [layer, caches.start], Some(slot), batch),
            _ => self.fused_mixer(layer, slot, batch),
        }
        let Self { cpu, scratch, counting, .. } = self;
        Ok(Layer { cpu, scratch, counting, rows: batch.rows(), index: layer })
    }

    fn head<'a>(
        &'a mut self,
        head: &'a siskin_model::Head,
        rows: &[u32],
    ) -> Result<impl Head<'a, HostSlot> + use<'a>> {
        let Scratch { residual, input, .. } = &mut self.scratch;
        // The head never has rows enough to repay unpacking its weights.
        self.cpu.machine.phase = Phase::Decode;
        input.fill_normed(&self.cpu.machine, residual, rows, head.norm);
        Ok(CpuHead(self, head))
    }

    fn bandwidth(&self, slots: &[&HostSlot]) -> Option<f64> {
        let parts = Vec::from_iter(slots.iter().flat_map(|slot| slot.bytes().chunks(1 << 18)));
        let pass = |_| {
            let start = Instant::now();
            self.cpu.machine.threads.run(parts.len(), |at| scan(self.cpu.machine.isa, parts[at]));
            start.elapsed()
        };
        let bytes: usize = parts.iter().map(|part| part.len()).sum();
        Some(bytes as f64 / (0..5).map(pass).min()?.as_secs_f64())
    }
}

/// Its normed input is in the scratch.
struct CpuHead<'a>(&'a mut CpuCompute, &'a siskin_model::Head);

impl<'a> Head<'a, HostSlot> for CpuHead<'a> {
    fn project(&mut self, slice: &VocabSlice, slot: &HostSlot) -> Result<()> {
        let CpuCompute { cpu, scratch, logits, counting, .. } = self.0;
        let projection = Matmul {
            weights: Weights::in_slot(&slice.matrix, slot),
            inputs: &counting[..scratch.input.rows()],
            output: &mut logits[slice.first_token..],
            stride: cpu.spec.vocabulary,
        };
        matmul(&cpu.machine, &scratch.input, [projection]);
        Ok(())
    }

    fn finish(self) -> Result<&'a mut [f32]> {
        let CpuCompute { cpu: Cpu { spec, machine }, scratch, logits, .. } = self.0;
        let logits = &mut logits[..scratch.input.rows() * spec.vocabulary];
        machine.threads.each(logits.chunks_mut(1 << 14), |part| {
            rowwise::softcap(machine.isa, part, self.1.scale, self.1.softcap);
        });
        Ok(logits)
    }
}
