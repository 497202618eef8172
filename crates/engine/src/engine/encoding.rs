//! The steps of an encoder. Each input is a block, and all take turns with the first sequence's cache.

use siskin_model::{Coordinates, Encoder};

use super::{Engine, Unfinished};
use crate::{Backend, Batch, Compute, Encode, Error, KvStore, Phase, Result, Span, check_known};

/// The rows that the host prepares at a time.
const ROWS_AT_ONCE: usize = 64;

impl<B: Backend> Engine<B> {
    fn encoder(&self) -> &Encoder {
        self.forward.spec.encoder.as_ref().expect("the model is an encoder")
    }

    /// Makes a step of inputs that have these lengths, and gives its rows their learned positions.
    fn enter_encoding(
        &mut self,
        tokens: Vec<u32>,
        lengths: impl Iterator<Item = usize>,
        coordinates: &[Coordinates],
    ) -> Result<Batch> {
        assert!((1..=self.plan.chunk).contains(&tokens.len()), "the step fits the plan");
        let spans = lengths.scan(0, |end, length| {
            *end += length;
            Some(Span { sequence: 0, rows: *end - length..*end, first_position: 0 })
        });
        let mut batch =
            Batch::new(Phase::Prefill, self.forward.spec.hidden_size, tokens, spans.collect());
        batch.blocks = batch.spans.iter().map(|span| span.rows.clone()).collect();
        // Steps that follow each other are of like size, and so can keep their scratch.
        batch.capacity = batch.capacity.next_power_of_two().min(self.plan.chunk);
        let starts = Vec::from_iter(batch.blocks.iter().map(|block| block.start));
        batch.rotate::<B>(&self.ropes, |span, position| coordinates[starts[span] + position]);

        let sequence = &mut self.sequences[0];
        sequence.allocated =
            batch.blocks.iter().map(|it| it.len()).fold(sequence.allocated, usize::max);
        self.forward.compute.resize(0, sequence.allocated)?;
        self.enter(&batch, 0)?;
        if let Some((value, positions)) = self.encoder().positions {
            let last = coordinates[coordinates.len() - 1];
            for (first, part) in (0..).step_by(ROWS_AT_ONCE).zip(coordinates.chunks(ROWS_AT_ONCE)) {
                let mut rows = vec![0.0; part.len() * value.width];
                for (&own, row) in part.iter().zip(rows.chunks_mut(value.width)) {
                    positions.add(&self.position_tables, [own, last], row);
                }
                self.forward.compute.write_rows(value, first, &rows)?;
            }
        }
        Ok(batch)
    }

    fn start_encoding(&mut self, batch: Batch) -> Result<()> {
        self.forward.embed(&batch, &[])?;
        self.current = Some(Unfinished { batch, layer: 0 });
        Ok(())
    }
}

impl<B: Backend> Encode for Engine<B> {
    fn begin_texts(&mut self, texts: &[Vec<u32>]) -> Result<()> {
        let tokens = texts.concat();
        check_known(tokens.iter().copied(), self.forward.spec.vocabulary)?;
        let positions = Vec::from_iter(texts.iter().flat_map(|it| (0..it.len()).map(|at| [at; 3])));
        let batch = self.enter_encoding(tokens, texts.iter().map(Vec::len), &positions)?;
        self.start_encoding(batch)
    }

    fn begin_patches(
        &mut self,
        patches: &[Coordinates],
        pixels: &dyn Fn(Coordinates, &mut [f32]),
    ) -> Result<()> {
        let batch =
            self.enter_encoding(vec![0; patches.len()], [patches.len()].into_iter(), patches)?;
        let value = self.encoder().pixels.expect("the model is a tower");
        for (first, part) in (0..).step_by(ROWS_AT_ONCE).zip(patches.chunks(ROWS_AT_ONCE)) {
            let mut rows = vec![0.0; part.len() * value.width];
            part.iter()
                .zip(rows.chunks_mut(value.width))
                .for_each(|(&patch, row)| pixels(patch, row));
            self.forward.compute.write_rows(value, first, &rows)?;
        }
        self.start_encoding(batch)
    }

    fn read_encoding(&mut self, rows: &mut [f32]) -> Result<()> {
        let output = self.encoder().output;
        self.forward.compute.read_rows(output, rows)?;
        let finite = rows.iter().fold(true, |finite, value| finite & value.is_finite());
        if finite { Ok(()) } else { Err(Error::NotFinite) }
    }
}
