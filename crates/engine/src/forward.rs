//! The forward pass of every family, on every device, for prefill and decode alike.

use std::sync::Arc;
use std::time::Duration;

use siskin_model::graph::{Place, Value};
use siskin_model::{Encoder, Graph, Pass, Spec, VocabSlice};
use siskin_pager::Slot;

use crate::dense::DenseWeights;
use crate::prefetch::Prefetch;
use crate::profile::{Profiler, Stage};
use crate::weights::Weights;
use crate::{Batch, Compute, FeedForward, Head, ImageRows, Result, Shortlist, Span, is_image};

pub struct Forward<C: Compute> {
    pub spec: Arc<Spec>,
    pub compute: C,
    pub weights: Weights<C::Slot>,
    /// By phase, if experts are prefetched at all.
    pub prefetch: Option<[Prefetch; 2]>,
    pub profiler: Profiler,
    /// Whether the latest batch is the drafter's.
    pub is_drafting: bool,
}

fn pass(spec: &Spec, is_drafting: bool) -> Pass<'_> {
    spec.draft_pass().filter(|_| is_drafting).unwrap_or_else(|| spec.model_pass())
}

impl<C: Compute> Forward<C> {
    pub fn layer(&mut self, index: usize, batch: &Batch) -> Result<()> {
        let before = self.weights.experts.traffic();
        let prediction_time = self.prefetch_experts(index, batch)?;
        let Self { spec, compute, weights, prefetch, profiler, is_drafting } = self;
        let (Weights { dense, experts }, layer) = (weights, &spec.layers[index]);
        let pass = pass(spec, *is_drafting);
        let next = spec.layers[..pass.layers.end].get(index + 1);

        let mut rest = dense.with(layer.mixer.unit(), |slot| compute.mix(index, slot, batch))?;
        profiler.lap(Stage::Attention, dense, experts);

        let mut routing = None;
        if let Some(moe) = &layer.experts {
            let next = next.and_then(|it| prefetch.and(it.experts.as_ref()));
            let next_router = next.map(|next| dense.resident(next.router.unit));
            let router = dense.resident(moe.router.unit);
            routing = experts.route(moe, router, next_router, &mut rest, batch)?;
            profiler.lap(Stage::Router, dense, experts);
        }
        // From here on the disk is busy, and the device works on what it already has.
        if let Some(mlp) = &layer.dense {
            dense.with(mlp.unit, |slot| rest.dense(slot))?;
            profiler.lap(Stage::Dense, dense, experts);
        }
        if let Some(routing) = &routing {
            experts.run(routing, rest.experts())?;
            profiler.lap(Stage::Experts, dense, experts);
            let traffic = experts.traffic() - before;
            profiler.record(index, routing, traffic);
            if let Some(prefetch) = prefetch {
                prefetch[batch.phase as usize].record(prediction_time, traffic);
            }
        }
        rest.finish()?;
        run_graph(layer.epilogue.as_ref(), compute, dense, batch)?;
        run_graph(pass.epilogue.filter(|_| next.is_none()), compute, dense, batch)
    }

    pub fn embed(&mut self, batch: &Batch, images: &[ImageRows]) -> Result<()> {
        let Self { spec, compute, weights: Weights { dense, .. }, is_drafting, .. } = self;
        let (slices, pass) = (&spec.embedding, pass(spec, *is_drafting));
        let mut lookups = vec![Vec::new(); slices.len()];
        // A tower has no embedding.
        let tokens = batch.tokens.iter().copied().enumerate().filter(|_| !slices.is_empty());
        for (row, token) in tokens.filter(|&(_, token)| !is_image(token)) {
            let slice = slices.partition_point(|slice| slice.first_token <= token as usize) - 1;
            lookups[slice].push((row as u32, token - slices[slice].first_token as u32));
        }
        let needed = || slices.iter().zip(&lookups).filter(|(_, rows)| !rows.is_empty());

        let prologue = pass.prologue.and_then(|graph| graph.unit);
        let first = needed().map(|(slice, _)| slice.unit).chain(prologue);
        dense.announce(first.chain(spec.units_from(&pass, pass.layers.start)));
        for (slice, rows) in needed() {
            dense.with(slice.unit, |slot| compute.embed(slice, slot, rows))?;
        }
        let residual = Value { place: Place::Residual, width: batch.hidden_size };
        for &ImageRows { first_row, rows } in images {
            compute.write_rows(residual, first_row, rows)?;
        }
        run_graph(pass.prologue, compute, dense, batch)
    }

    /// Runs an encoder's epilogue, to which the same residual is fewer and wider rows.
    pub fn finish_encoding(&mut self, batch: &Batch) -> Result<()> {
        let Encoder { joined_rows, epilogue, .. } = self.spec.encoder.as_ref().expect("it is one");
        let rows = batch.rows() / joined_rows;
        let spans = vec![Span { sequence: 0, rows: 0..rows, first_position: 0 }];
        let joined = Batch::new(batch.phase, joined_rows * batch.hidden_size, vec![0; rows], spans);
        run_graph(Some(epilogue), &mut self.compute, &mut self.weights.dense, &joined)
    }

    pub fn logits(&mut self, rows: &[u32]) -> Result<&mut [f32]> {
        let Self { spec, compute, weights, profiler, is_drafting, .. } = self;
        let head = pass(spec, *is_drafting).head;
        run_head(&head.slices, weights, profiler, compute.head(head, rows)?, Head::finish)
    }

    pub fn shortlists(&mut self, rows: &[u32]) -> Result<Vec<Shortlist>> {
        let Self { spec, compute, weights, profiler, is_drafting, .. } = self;
        let head = pass(spec, *is_drafting).head;
        run_head(&head.slices, weights, profiler, compute.head(head, rows)?, Head::shortlists)
    }

    /// Starts to read the streamed weights from this layer on.
    pub fn announce_from(&mut self, layer: usize) {
        self.weights.dense.announce(self.spec.units_from(&self.spec.model_pass(), layer));
    }

    /// A mixer changes the residual little, so the router can name most experts before it.
    /// Returns what that took, if it was for reading from the disk.
    fn prefetch_experts(&mut self, index: usize, batch: &Batch) -> Result<Option<Duration>> {
        let Self { spec, compute, weights: Weights { dense, experts }, prefetch, profiler, .. } =
            self;
        profiler.lap(None, dense, experts);
        let (Some(moe), Some(prefetch)) = (&spec.layers[index].experts, prefetch) else {
            return Ok(None);
        };
        let from_disk = prefetch[batch.phase as usize].is_due();
        if !from_disk && !experts.pool.is_backed() {
            return Ok(None);
        }
        let predicted = compute.predict_experts(index, dense.resident(moe.router.unit))?;
        experts.prefetch(moe, &predicted, batch, from_disk);
        Ok(from_disk.then_some(profiler.lap(Stage::Router, dense, experts)))
    }
}

fn run_graph<C: Compute>(
    graph: Option<&Graph>,
    compute: &mut C,
    dense: &mut DenseWeights<C::Slot>,
    batch: &Batch,
) -> Result<()> {
    let Some(graph) = graph else { return Ok(()) };
    match graph.unit {
        Some(unit) => dense.with(unit, |slot| compute.run_graph(graph, Some(slot), batch)),
        None => compute.run_graph(graph, None, batch),
    }
}

fn run_head<'a, S: Slot, H: Head<'a, S>, T>(
    slices: &[VocabSlice],
    Weights { dense, experts }: &mut Weights<S>,
    profiler: &mut Profiler,
    mut head: H,
    finish: impl FnOnce(H) -> Result<T>,
) -> Result<T> {
    profiler.lap(None, dense, experts);
    dense.announce(slices.iter().map(|slice| slice.unit));
    for slice in slices {
        dense.with(slice.unit, |slot| head.project(slice, slot))?;
    }
    let result = finish(head);
    profiler.lap(Stage::Head, dense, experts);
    result
}
