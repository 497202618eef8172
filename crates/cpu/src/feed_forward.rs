//! The second half of a layer: the router, the dense MLP and the experts.

use siskin_engine::{ExpertSum, ExpertWork, FeedForward, Residency, Result, Routed, choose};
use siskin_pager::HostSlot;

use crate::UBATCH;
use crate::backend::Cpu;
use crate::kernels::matmul::{Matmul, matmul};
use crate::kernels::rowwise;
use crate::mlp::{MlpBuffers, run_mlps};
use crate::scratch::Scratch;

pub struct Layer<'a> {
    pub cpu: &'a Cpu,
    pub scratch: &'a mut Scratch,
    /// The numbers from zero up.
    pub counting: &'a [u32],
    /// Of the batch.
    pub rows: usize,
    pub index: usize,
}

impl Layer<'_> {
    /// Runs the router on the residual as it is now. Returns how many logits it left in the scratch.
    fn run_router(&mut self, slot: &HostSlot) -> usize {
        let Cpu { spec, machine } = self.cpu;
        let Scratch { residual, input, router: logits, .. } = self.scratch;
        let (router, rows) = (&spec.experts(self.index).router, &self.counting[..self.rows]);
        input.fill_normed(machine, residual, rows, router.norm);
        matmul(machine, input, [Matmul::new(&router.matrix, slot, rows, logits)]);
        rows.len() * router.matrix.rows
    }
}

impl FeedForward<HostSlot> for Layer<'_> {
    fn route(&mut self, router: &HostSlot, _: Residency<HostSlot>) -> Result<Routed> {
        let (count, Cpu { spec, machine }) = (self.run_router(router), self.cpu);
        let router = &spec.experts(self.index).router;
        Ok(Routed::Choices(choose(router, &machine.vectors, &self.scratch.router[..count], None)))
    }

    fn router_logits(&mut self, router: &HostSlot) -> Result<Vec<f32>> {
        let count = self.run_router(router);
        Ok(self.scratch.router[..count].to_vec())
    }

    fn dense(&mut self, slot: &HostSlot) -> Result<()> {
        let Cpu { spec, machine } = self.cpu;
        let Scratch { residual, input, projected, intermediate, branch, router, .. } = self.scratch;
        let (dense, rows) = (spec.dense(self.index), &self.counting[..self.rows]);
        input.fill_normed(machine, residual, rows, dense.norm);
        if let Some(gate) = &dense.output_gate {
            matmul(machine, input, [Matmul::new(gate, slot, rows, router)]);
        }
        for (rows, output) in
            rows.chunks(UBATCH).zip(branch.chunks_mut(UBATCH * machine.hidden_size))
        {
            let buffers = MlpBuffers { input, projected, intermediate };
            run_mlps(machine, self.counting, &dense.mlp, buffers, vec![(rows, slot, output)]);
        }
        Ok(())
    }

    fn experts(&mut self) -> impl ExpertSum<HostSlot> {
        let Cpu { spec, machine } = self.cpu;
        let Scratch { residual, input, sum, .. } = self.scratch;
        let norm = spec.experts(self.index).norm;
        input.fill_normed(machine, residual, &self.counting[..self.rows], norm);
        sum[..self.rows * machine.hidden_size].fill(0.0);
        Experts(self)
    }

    fn finish(self) -> Result<()> {
        let Cpu { spec, machine } = self.cpu;
        let Scratch { residual, branch, sum, router, .. } = self.scratch;
        let (layer, hidden_size) = (&spec.layers[self.index], machine.hidden_size);
        let scale = layer.merge.residual_scale.map_or(1.0, |scale| machine.vectors[scale.0][0]);
        let rows = residual[..self.rows * hidden_size].chunks_exact_mut(hidden_size);
        let rows =
            rows.zip(branch.chunks_exact_mut(hidden_size)).zip(sum.chunks_exact_mut(hidden_size));
        machine.threads.each(rows.enumerate(), |(row, ((residual, branch), sum))| {
            match &layer.experts {
                Some(experts) => machine.norm(sum, experts.output_norm),
                None => sum.fill(0.0),
            }
            if let Some(dense) = &layer.dense {
                machine.norm(branch, dense.output_norm);
                let gate = dense.output_gate.map_or(1.0, |_| rowwise::sigmoid(router[row]));
                rowwise::accumulate(machine.isa, sum, branch, gate, 1.0);
            }
            machine.norm(sum, layer.merge.norm);
            if layer.merge.replaces {
                residual.fill(0.0);
            }
            rowwise::accumulate(machine.isa, residual, sum, layer.merge.branch_scale, scale);
        });
        Ok(())
    }
}

/// Their normed input is in the scratch, and their sums have been cleared.
struct Experts<'a, 'b>(&'a mut Layer<'b>);

impl ExpertSum<HostSlot> for Experts<'_, '_> {
    fn staged_rows(&self) -> usize {
        self.0.scratch.sizes.staged_rows
    }

    fn run(&mut self, work: &[ExpertWork<HostSlot>]) -> Result<()> {
        let Layer { cpu: Cpu { spec, machine }, scratch, counting, index, .. } = self.0;
        let Scratch { input, projected, intermediate, staged, .. } = scratch;
        let mut free = &mut staged[..];
        // From the last staged row back, so that each split leaves the earlier offsets as they are.
        let work = work.iter().rev().map(|expert| {
            let output = free.split_off_mut(expert.first_staged * machine.hidden_size..);
            (expert.rows, expert.slot, output.expect("experts come in the order of their rows"))
        });
        let buffers = MlpBuffers { input, projected, intermediate };
        run_mlps(machine, counting, &spec.experts(*index).mlp, buffers, work.collect());
        Ok(())
    }

    fn accumulate(&mut self, rows: &[u32], weights: &[f32]) -> Result<()> {
        const TASK_ROWS: usize = 16;
        let machine = &self.0.cpu.machine;
        let (Scratch { staged, sum, .. }, hidden_size) =
            (&mut *self.0.scratch, machine.hidden_size);
        let tasks =
            sum[..self.0.rows * hidden_size].chunks_mut(TASK_ROWS * hidden_size).enumerate();
        machine.threads.each(tasks, |(task, sums)| {
            for ((&row, &weight), output) in
                rows.iter().zip(weights).zip(staged.chunks_exact(hidden_size))
            {
                if row as usize / TASK_ROWS == task {
                    let sum = &mut sums[row as usize % TASK_ROWS * hidden_size..][..hidden_size];
                    rowwise::accumulate(machine.isa, sum, output, weight, 1.0);
                }
            }
        });
        Ok(())
    }
}
