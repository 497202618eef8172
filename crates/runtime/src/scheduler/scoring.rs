//! Gives a task the logits of its prompt's own tokens.

use siskin_engine::{LOGIT_ROWS, Result};

use super::steps::SlotInput;
use super::{Scheduler, Task};

impl<T: Task> Scheduler<T> {
    /// After a prefill step. A request that was preempted may run positions again that it has scored.
    pub(super) fn score(&mut self, inputs: &[SlotInput]) -> Result<()> {
        let mut end_row = 0;
        for &SlotInput { slot, ref tokens, .. } in inputs {
            end_row += tokens.len();
            let Some(request) = &mut self.slots[slot].request else { continue };
            let written = self.runner.sequence(slot).written;
            // The head takes far longer over all the rows than a layer does.
            while !request.task.is_abandoned()
                && let Some(start) = request.task.first_unscored().filter(|&it| it < written)
            {
                let positions = start..written.min(request.prompt_len - 1).min(start + LOGIT_ROWS);
                let rows = positions.clone().map(|position| (end_row + position - written) as u32);
                let logits = self.runner.logits(&Vec::from_iter(rows))?;
                for (logits, position) in
                    logits.chunks(logits.len() / positions.len()).zip(positions)
                {
                    request.task.score(logits, request.tokens[position + 1]);
                }
            }
        }
        Ok(())
    }
}
