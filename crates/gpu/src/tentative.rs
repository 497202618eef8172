//! Rows of a delta net that may yet be taken back, as a rejected draft is.
//!
//! They give their outputs and leave the state alone. Their projections are kept in the scratch, and
//! those that stand go through the recurrence again before the state is next used.

use siskin_engine::{Batch, Span};
use siskin_model::{CacheLayout, Spec};

use crate::delta::Recurrence;
use crate::kv::KvPool;
use crate::recorder::Recorder;

#[derive(Default)]
pub struct TentativeRuns(Vec<Run>);

struct Run {
    layer: usize,
    batch_rows: usize,
    span: Span,
}

impl TentativeRuns {
    /// Takes those that a layer is about to have.
    pub fn note(&mut self, spec: &Spec, layer: usize, batch: &Batch) {
        if spec.layers[layer].mixer.delta().is_some() {
            let spans = batch.spans.iter().filter(|span| batch.may_rewind(span.sequence)).cloned();
            self.0.extend(spans.map(|span| Run { layer, batch_rows: batch.rows(), span }));
        }
    }

    pub fn take_back(&mut self, sequence: usize, rows: usize) {
        for run in self.0.iter_mut().filter(|run| run.span.sequence == sequence) {
            run.span.rows.end -= rows;
        }
    }

    pub fn discard(&mut self, sequence: usize) {
        self.0.retain(|run| run.span.sequence != sequence);
    }

    pub fn commit(&mut self, recorder: &mut Recorder, spec: &Spec, kv: &KvPool) {
        for Run { layer, batch_rows, span } in self.0.drain(..) {
            let mixer = &spec.layers[layer].mixer;
            let (_, cache) = (mixer.caches(spec.longest_block).zip(spec.caches_of(layer)))
                .find(|(layout, _)| matches!(layout, CacheLayout::Recurrent { .. }))
                .expect("a delta net has a state");
            let delta = mixer.delta().expect("only a delta net has tentative rows");
            let projected = recorder.scratch.tentative[cache];
            Recurrence { delta, kv, cache, projected, rows: 0..batch_rows }
                .run(recorder, &span, true);
        }
    }
}
