//! Gives waiting requests their slots, with as much of each prompt restored as is cached.

use siskin_engine::{Result, common_prefix, splits_image};

use super::checkpoints::MIN_SAVED_TOKENS;
use super::{Ending, RequestState, Reuse, Scheduler, Task};
use crate::prefix_cache::PrefixMatch;

impl<T: Task> Scheduler<T> {
    pub(super) fn admit(&mut self) -> Result<()> {
        let mut at = 0;
        while let Some(request) = self.waiting.get(at) {
            let unfinished = self.resumable_slot(request);
            if unfinished.is_none()
                && let Some((index, shared)) = self.slot_prefilling_prefix(request)
            {
                // It waits until that prefix can be reused.
                self.add_checkpoint(index, shared);
                at += 1;
                continue;
            }
            let Some(index) = unfinished.or_else(|| self.best_slot(request)) else { break };
            let others = (0..self.slots.len()).filter(|&it| it != index && !self.is_free(it));
            let taken: u64 = others.map(|other| self.slot_bytes(other)).sum();
            let held = unfinished.map_or(0, |index| self.slot_bytes(index));
            if taken + held.max(self.runner.sequence_bytes(request.tokens.len()))
                > self.kv_capacity()
            {
                break;
            }
            self.slots[index].request = self.waiting.remove(at);
            self.start(index, unfinished.is_some())?;
        }
        Ok(())
    }

    /// The slot in which a client that hung up left a step of this very prompt.
    fn resumable_slot(&self, request: &RequestState<T>) -> Option<usize> {
        if !self.reuse_enabled {
            return None;
        }
        (0..self.slots.len()).filter(|&index| self.slots[index].request.is_none()).find(|&index| {
            let Some((lane, step_tokens)) = self.in_step(index) else { return false };
            let done = &self.runner.sequence(index).tokens[..];
            let matches = request
                .prefilled()
                .strip_prefix(done)
                .is_some_and(|rest| rest.starts_with(step_tokens))
                && done.len() <= request.reusable().len();
            // Taking over a step must not tie up other slots that are free now.
            let shares_step = |other| {
                other != index
                    && self.in_step(other).is_some_and(|(other_lane, _)| other_lane == lane)
            };
            matches && (self.is_live(lane) || !(0..self.slots.len()).any(shares_step))
        })
    }

    /// A slot that is still computing a prefix of this prompt, and that prefix's length.
    fn slot_prefilling_prefix(&self, request: &RequestState<T>) -> Option<(usize, usize)> {
        self.cache.as_ref()?;
        let mut shared = self
            .running()
            .map(|(index, it)| (index, common_prefix(it.prefilled(), request.reusable())));
        shared.find(|&(index, shared)| {
            shared >= self.runner.sequence(index).tokens.len() + 2 * MIN_SAVED_TOKENS
        })
    }

    /// A free slot that the prompt mostly continues, or else the one with the lowest priority.
    fn best_slot(&self, request: &RequestState<T>) -> Option<usize> {
        let free = || (0..self.slots.len()).filter(|&index| self.is_free(index));
        let shared =
            free().map(|index| (self.runner.sequence(index).common_prefix(&request.tokens), index));
        let continued = shared.filter(|&(shared, index)| {
            shared >= self.slots[index].message_end.max(1)
                || 2 * shared > self.runner.sequence(index).written
        });
        continued
            .max()
            .map(|(_, index)| index)
            .or_else(|| free().min_by_key(|&index| self.priority(index)))
    }

    fn start(&mut self, index: usize, takes_over_step: bool) -> Result<()> {
        // A read notices a change too, but a model that is all in memory makes none.
        self.guard.files.check()?;
        let tokens = self.request(index).reusable().to_vec();
        // A slot may know these tokens and yet have overwritten all that it could share of them.
        let seen = self.longest_match(&tokens).unwrap_or(0);
        if !takes_over_step {
            // The evictions below must spare the blocks that are about to be restored.
            if let Some(cache) = &mut self.cache {
                cache.touch_prefix(self.runner.sequence(index), &tokens);
            }
            self.prepare_slot(index, &tokens)?;
        }
        let request = self.request(index);
        self.slots[index].to_erase |=
            request.arrival < self.first_kept || request.task.is_private();
        self.evict_to_fit()?;
        let sequence = self.runner.sequence(index);
        let PrefixMatch { length, matched, from_disk } = if takes_over_step {
            PrefixMatch {
                length: sequence.tokens.len(),
                matched: sequence.written,
                from_disk: false,
            }
        } else {
            self.restore(index, &tokens)?
        };
        let matched = matched.max(seen);
        self.plan_checkpoints(index, matched);

        let reuse =
            Reuse { tokens: length, matched, from_disk, resumed: self.partial_tokens(index) };
        let request = self.request_mut(index);
        if !request.has_started {
            request.has_started = true;
            request.task.begin(reuse);
        }
        if self.lacks_images(index) {
            self.end(index, Ending::Abandoned);
        }
        Ok(())
    }

    /// Saves what a slot is about to lose, and what another slot has of its new prompt.
    fn prepare_slot(&mut self, index: usize, tokens: &[u32]) -> Result<()> {
        self.cancel_step_of(index);
        let shared = self.runner.sequence(index).common_prefix(tokens);
        // If only the answer is lost, the conversation has rewritten it, and nobody will ask for it.
        let lost = self.runner.sequence(index).tokens.len() - shared;
        if shared < self.slots[index].message_end && lost >= MIN_SAVED_TOKENS {
            self.save_all(index)?;
        }
        let others = (0..self.slots.len()).filter(|&other| other != index);
        let donor =
            others.map(|other| (self.runner.sequence(other).common_prefix(tokens), other)).max();
        if let Some((length, donor)) = donor
            && length >= shared + MIN_SAVED_TOKENS
        {
            self.save_prefix(donor, length)?;
        }
        // A slot that was longer than its new request holds memory that others may need.
        let taken =
            (0..self.slots.len()).filter(|&it| !self.is_free(it)).map(|it| self.slot_bytes(it));
        let mostly_waste = self.runner.sequence_bytes(2 * tokens.len() + 256)
            < self.slot_bytes(index)
            && shared < MIN_SAVED_TOKENS;
        if !self.reuse_enabled || mostly_waste || taken.sum::<u64>() > self.kv_capacity() {
            self.save_prefix(index, shared)?;
            self.clear(index)?;
        }
        Ok(())
    }

    fn restore(&mut self, index: usize, tokens: &[u32]) -> Result<PrefixMatch> {
        if let Some(cache) = &mut self.cache {
            return cache.restore(&mut *self.runner, index, tokens);
        }
        let matched = self.runner.sequence(index).common_prefix(tokens);
        let whole = (0..=matched).rev().find(|&length| !splits_image(tokens, length));
        let length = self.runner.truncate(index, whole.unwrap_or(0))?;
        Ok(PrefixMatch { length, matched, from_disk: false })
    }
}
