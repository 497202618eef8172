//! The forward pass of every family, on every device, for prefill and decode alike.

use std::sync::Arc;

use siskin_model::{Layer, Spec};
use siskin_pager::Pool;

use crate::dense::DenseWeights;
use crate::routing::Routing;
use crate::{Backend, ExpertWork, Result, Step, staged_rows};

/// What is left of an expert's use count one token later.
const DECAY: f32 = 0.97;

pub struct Forward<B: Backend> {
    pub spec: Arc<Spec>,
    pub backend: B,
    pub caches: Vec<B::Cache>,
    pub dense: DenseWeights<B::Slot>,
    pub experts: Pool<B::Slot>,
    /// By layer.
    pub expert_scales: Vec<Option<Vec<f32>>>,
}

impl<B: Backend> Forward<B> {
    pub fn embed(&mut self, step: &Step) -> Result<()> {
        let Self { spec, backend, dense, .. } = self;
        let mut lookups = vec![Vec::new(); spec.embedding.len()];
        for (row, &token) in step.tokens.iter().enumerate() {
            let slab =
                spec.embedding.partition_point(|slab| slab.first_token <= token as usize) - 1;
            lookups[slab].push((row as u32, token - spec.embedding[slab].first_token as u32));
        }
        let needed = || spec.embedding.iter().zip(&lookups).filter(|(_, rows)| !rows.is_empty());

        let layers = spec.layers.iter().flat_map(|Layer { attention, dense, .. }| {
            [Some(attention.unit), dense.as_ref().map(|dense| dense.unit)]
        });
        dense.announce(needed().map(|(slab, _)| slab.unit).chain(layers.flatten()));
        for (slab, rows) in needed() {
            dense.with(slab.unit, |slot| backend.embed(slab, slot, rows))?;
        }
        self.experts.cool(DECAY.powi(step.rows() as i32));
        Ok(())
    }

    pub fn layer(&mut self, index: usize, step: &Step) -> Result<()> {
        let Self { spec, backend, caches, dense, experts, expert_scales } = self;
        let layer = &spec.layers[index];

        dense.with(layer.attention.unit, |slot| backend.attention(index, slot, step, caches))?;

        let logits = backend.route(index, dense.resident(layer.router.unit))?;
        let routing = Routing::new(&layer.router, expert_scales[index].as_deref(), logits);
        request(experts, layer, &routing, step);

        // From here on the disk is busy, and the device works on what it already has.
        if let Some(mlp) = &layer.dense {
            dense.with(mlp.unit, |slot| backend.dense(index, slot))?;
        }
        backend.begin_experts(index)?;
        for wave in routing.waves(staged_rows(step.capacity(), layer.router.top)) {
            let staged = routing.choices(&wave);
            experts.consume(wave, |ready| {
                let work = ready.iter().map(|&(group, slot)| {
                    let choices = routing.groups[group].choices.clone();
                    let first_staged = choices.start - staged.start;
                    ExpertWork { slot, rows: &routing.rows[choices], first_staged }
                });
                backend.experts(index, &work.collect::<Vec<_>>())
            })?;
            backend.fold(&routing.rows[staged.clone()], &routing.shares[staged])?;
        }
        backend.merge(index)
    }

    pub fn logits(&mut self, rows: &[u32]) -> Result<&mut [f32]> {
        let Self { spec, backend, dense, .. } = self;
        dense.announce(spec.head.slabs.iter().map(|slab| slab.unit));
        backend.begin_head(rows)?;
        for slab in &spec.head.slabs {
            dense.with(slab.unit, |slot| backend.head(slab, slot))?;
        }
        backend.logits()
    }
}

/// Starts the reads, and counts each use as if the step's rows had come one at a time.
fn request<S: siskin_pager::Slot>(
    pool: &mut Pool<S>,
    layer: &Layer,
    routing: &Routing,
    step: &Step,
) {
    let units = || routing.groups.iter().map(|group| layer.experts.units[group.expert].0);
    for (unit, group) in units().zip(&routing.groups) {
        let ages =
            routing.rows[group.choices.clone()].iter().map(|row| step.rows() as u32 - 1 - row);
        pool.heat(unit, ages.map(|age| DECAY.powi(age.min(1000) as i32)).sum());
    }
    pool.request(units());
}
