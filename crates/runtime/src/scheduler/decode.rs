//! A decode step with its drafts, and the sampling that ends any step.

use siskin_engine::{LOGIT_ROWS, Phase, Result, SMALL_BATCH};

use super::steps::{Lane, SlotInput};
use super::{Ending, Scheduler, Task};
use crate::Speculator;
use crate::speculation::{Continuation, Proposal};

/// A row of a step from which a token may be sampled.
struct SampledRow {
    row: u32,
    input: usize,
    /// The drafted token that follows it.
    drafted: Option<u32>,
    /// Whether a shortlist of its logits will do.
    is_short: bool,
}

impl<T: Task> Scheduler<T> {
    /// With none, nothing is drafted.
    pub fn set_speculator(&mut self, speculator: Option<Speculator>) -> Option<Speculator> {
        std::mem::replace(&mut self.speculator, speculator)
    }

    pub(super) fn decode(&mut self) -> Result<()> {
        self.evict_to_fit()?;
        let mut free_rows = self.runner.plan().chunk;
        let mut inputs = Vec::new();
        for slot in self.ready_for(Lane::Decode) {
            // A request has one new token, unless it was preempted and is catching up.
            let tokens = &self.request(slot).tokens;
            let start = self.runner.sequence(slot).written;
            let end = tokens.len().min(start + free_rows.min(SMALL_BATCH));
            if end > start {
                inputs.push(SlotInput { slot, tokens: tokens[start..end].to_vec(), drafted: 0 });
                free_rows -= end - start;
            }
        }
        if inputs.is_empty() {
            return Ok(());
        }
        let proposal = self.add_drafts(&mut inputs, free_rows)?;
        self.begin(Phase::Decode, &inputs)?;
        while self.runner.advance()? {}
        let sampled = self.sample(&inputs)?;
        if let (Some(speculator), Some(proposal)) = (&mut self.speculator, proposal) {
            speculator.record(&proposal, &sampled);
        }
        Ok(())
    }

    /// Appends the drafted tokens that are worth verifying. The step keeps to the rows that one pass
    /// of the head takes.
    fn add_drafts(
        &mut self,
        inputs: &mut [SlotInput],
        free_rows: usize,
    ) -> Result<Option<Proposal>> {
        let most = LOGIT_ROWS.saturating_sub(inputs.len()).min(free_rows);
        if most == 0 || inputs.iter().any(|input| input.tokens.len() > 1) {
            return Ok(None);
        }
        let limits = Vec::from_iter(inputs.iter().map(|input| self.draft_limit(input.slot, most)));
        let Self { speculator: Some(speculator), runner, slots, .. } = self else {
            return Ok(None);
        };
        let requests = inputs.iter().zip(limits).map(|(input, limit)| {
            let request = slots[input.slot].request.as_ref().expect("the slot is taken");
            Continuation { sequence: input.slot, tokens: &request.tokens, limit }
        });
        let proposal = speculator.propose(&mut **runner, &Vec::from_iter(requests), most)?;
        for (at, input) in inputs.iter_mut().enumerate() {
            input.tokens.extend(proposal.tokens(at));
            input.drafted = proposal.tokens(at).len();
        }
        Ok(Some(proposal))
    }

    /// The most drafted tokens that fit a slot's context and memory, and that can be taken back.
    fn draft_limit(&self, slot: usize, most: usize) -> usize {
        let length = self.request(slot).tokens.len();
        let end = self.runner.rewindable_until(length).min(self.runner.plan().context);
        let fits = |&count: &usize| {
            length + count <= end
                && self.runner.sequence_bytes(length + count) <= self.slot_bytes(slot)
        };
        (1..=most).take_while(fits).count()
    }

    /// After a step: samples the next token of each request that has no tokens left to run, and a
    /// further one for each drafted token that proves right. Returns each input's new tokens.
    pub(super) fn sample(&mut self, inputs: &[SlotInput]) -> Result<Vec<Vec<u32>>> {
        let (mut wanted, mut first_row) = (Vec::new(), 0);
        for (input, SlotInput { slot, tokens, drafted }) in inputs.iter().enumerate() {
            let length = self.runner.sequence(*slot).written - drafted;
            let request = self.slots[*slot].request.as_ref();
            if let Some(request) = request.filter(|it| it.tokens.len() == length) {
                let is_short = self.runner.has_shortlists() && request.task.takes_shortlists();
                wanted.extend((tokens.len() - 1 - drafted..tokens.len()).map(|at| SampledRow {
                    row: (first_row + at) as u32,
                    input,
                    drafted: tokens.get(at + 1).copied(),
                    is_short,
                }));
            }
            first_row += tokens.len();
        }

        let mut sampled = vec![Vec::new(); inputs.len()];
        let (mut is_settled, mut finished) = (vec![false; inputs.len()], Vec::new());
        for wanted in wanted.chunks(LOGIT_ROWS) {
            let [short, full] = [true, false].map(|is_short| {
                Vec::from_iter(wanted.iter().filter(|it| it.is_short == is_short).map(|it| it.row))
            });
            let shortlists =
                if short.is_empty() { Vec::new() } else { self.runner.shortlists(&short)? };
            let logits = if full.is_empty() { &mut [] } else { self.runner.logits(&full)? };
            let vocabulary = logits.len().checked_div(full.len()).unwrap_or(1);
            let (mut shortlists, mut logits) = (shortlists.iter(), logits.chunks_mut(vocabulary));
            for &SampledRow { input, drafted, is_short, .. } in wanted {
                let own = if is_short { (shortlists.next(), None) } else { (None, logits.next()) };
                if is_settled[input] {
                    continue;
                }
                let slot = inputs[input].slot;
                let request = self.slots[slot].request.as_mut().expect("the slot is taken");
                self.decoded += u64::from(request.tokens.len() > request.prompt_len);
                let token = match own {
                    (Some(shortlist), _) => {
                        request.task.next_from_shortlist(shortlist, &request.tokens)
                    }
                    (_, logits) => {
                        request.task.next(logits.expect("it has either"), &request.tokens)
                    }
                };
                request.tokens.extend(token);
                sampled[input].extend(token);
                is_settled[input] = token.is_none() || token != drafted;
                if token.is_none() {
                    finished.push(slot);
                }
            }
            self.discard_rejected(inputs, &finished);
            for slot in finished.drain(..) {
                self.end(slot, Ending::Done);
            }
        }
        Ok(sampled)
    }

    /// A step with drafts has one pass of the head, so this sees each of them once.
    fn discard_rejected(&mut self, inputs: &[SlotInput], finished: &[usize]) {
        for &SlotInput { slot, drafted, .. } in inputs.iter().filter(|input| input.drafted > 0) {
            // The newest token of a request that goes on has not been through the layers.
            let length = self.request(slot).tokens.len() - usize::from(!finished.contains(&slot));
            let rejected = self.runner.sequence(slot).written - length;
            self.runner.rewind(slot, length);
            self.drafted += drafted as u64;
            self.accepted += (drafted - rejected) as u64;
        }
    }
}
