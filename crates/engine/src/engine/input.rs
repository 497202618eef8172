//! What a step starts from: its tokens, their rotations, and their rows of a table.

use super::Engine;
use crate::images::{coordinates, plain};
use crate::table::TOKENS_AT_ONCE;
use crate::{Backend, Batch, Compute, Error, InputSpan, Result, Span, check_known};

impl<B: Backend> Engine<B> {
    pub(super) fn check(&self, InputSpan { sequence, tokens }: InputSpan) -> Result<()> {
        let (held, context) = (&self.sequences[sequence], self.plan.context);
        let spec = &self.forward.spec;
        assert_eq!(held.written, held.tokens.len(), "the sequence was truncated");
        if held.written + tokens.len() > context {
            return Err(Error::ContextFull { tokens: held.written + tokens.len(), context });
        }
        check_known(tokens.iter().map(|&token| plain(spec, token)), spec.vocabulary)
    }

    /// Turns each row as if it were `lead` positions further on.
    pub(super) fn rotate(&self, batch: &mut Batch, lead: usize) {
        if self.forward.spec.image_token.is_none() || self.ropes.iter().all(|it| it.axes.is_empty())
        {
            return batch.rotate::<B>(&self.ropes, |_, position| [position + lead; 3]);
        }
        let lag = self.ropes.iter().map(|rope| rope.lag).fold(0, usize::max);
        let of_span = |span: &Span| {
            // A drafter's row follows the sequence's tokens at a distance, and any text will do between.
            let held = self.sequences[span.sequence].tokens.iter().chain(std::iter::repeat(&0));
            let tokens = held.take(span.first_position).chain(&batch.tokens[span.rows.clone()]);
            let first = span.first_position.saturating_sub(lag);
            (first, Vec::from_iter(coordinates(tokens.copied()).skip(first)))
        };
        let spans = Vec::from_iter(batch.spans.iter().map(of_span));
        batch.rotate::<B>(&self.ropes, |span, position| {
            let (first, coordinates) = &spans[span];
            coordinates[position - first].map(|it| it + lead)
        });
    }

    /// Gives each row of the batch its rows of the table, if there is one.
    pub(super) fn look_up(&mut self, batch: &Batch) -> Result<()> {
        let (Some(reader), Some(table)) = (&self.table, &self.forward.spec.table) else {
            return Ok(());
        };
        let integers = &self.forward.weights.experts.routers.integers;
        for Span { sequence, rows, first_position } in
            batch.runs(0..batch.rows(), |_| TOKENS_AT_ONCE)
        {
            let held = &self.sequences[sequence].tokens;
            let first_row = rows.start - (first_position - held.len());
            let wanted = rows.clone().flat_map(|row| {
                table.rows(
                    integers,
                    held.iter()
                        .chain(&batch.tokens[first_row..=row])
                        .rev()
                        .map(|&it| plain(&self.forward.spec, it)),
                )
            });
            self.forward.compute.write_rows(
                table.to,
                rows.start,
                &reader.read(&Vec::from_iter(wanted))?,
            )?;
        }
        Ok(())
    }
}
