//! Keeps the slots and the prefix cache inside the memory that the plan has for them.

use std::time::SystemTime;

use siskin_engine::Result;

use super::checkpoints::MIN_SAVED_TOKENS;
use super::{Scheduler, Task};
use crate::prefix_cache::{PrefixCache, priority};

impl<T: Task> Scheduler<T> {
    /// What a slot takes once all of its request's tokens are in it.
    pub(super) fn slot_bytes(&self, index: usize) -> u64 {
        let wanted = self.slots[index].request.as_ref().map_or(0, |request| request.tokens.len());
        self.runner.sequence_bytes(wanted.max(self.runner.sequence(index).allocated))
    }

    /// Whether a slot can be given to a request, or emptied.
    pub(super) fn is_free(&self, index: usize) -> bool {
        self.slots[index].request.is_none()
            && !self.in_step(index).is_some_and(|(lane, _)| self.is_live(lane))
    }

    pub(super) fn priority(&self, index: usize) -> SystemTime {
        match self.runner.sequence(index).written {
            0 => SystemTime::UNIX_EPOCH,
            written => priority(self.slots[index].last_used, written),
        }
    }

    /// Evicts idle slots and cached blocks, the lowest priority first, until all fits. If the
    /// running requests alone are too large, the youngest is preempted.
    pub(super) fn evict_to_fit(&mut self) -> Result<()> {
        while self.total_slot_bytes() + self.stats().cache.memory_bytes > self.kv_capacity() {
            let idle =
                (0..self.slots.len()).filter(|&it| self.is_free(it) && self.slot_bytes(it) > 0);
            let idle = idle.min_by_key(|&index| self.priority(index));
            let block = self.cache.as_ref().and_then(PrefixCache::lowest_priority);
            if let Some(index) = idle
                && block.is_none_or(|block| self.priority(index) <= block)
            {
                self.save_all(index)?;
                self.clear(index)?;
            } else if let Some(cache) = &mut self.cache
                && block.is_some()
            {
                cache.spill(&mut *self.runner)?;
            } else {
                assert!(self.preempt(), "the steps fitted");
            }
        }
        Ok(())
    }

    /// Puts all that is worth keeping on the disk, for the next start.
    pub fn persist(&mut self) -> Result<()> {
        if !self.cache.as_ref().is_some_and(PrefixCache::has_disk) {
            return Ok(());
        }
        for index in 0..self.slots.len() {
            self.save_all(index)?;
        }
        while let Some(cache) = self.cache.as_mut().filter(|it| it.lowest_priority().is_some()) {
            cache.spill(&mut *self.runner)?;
        }
        Ok(())
    }

    /// Saves all of a slot that can be reused.
    pub(super) fn save_all(&mut self, index: usize) -> Result<()> {
        self.save_prefix(index, self.runner.sequence(index).reusable().len())
    }

    /// Saves a slot's first tokens, with the checkpoints among them.
    pub(super) fn save_prefix(&mut self, index: usize, length: usize) -> Result<()> {
        if length < MIN_SAVED_TOKENS {
            return Ok(());
        }
        self.save_blocks(index, length, false)?;
        for checkpoint in self.slots[index].checkpoints.clone() {
            if checkpoint < length {
                self.save_blocks(index, checkpoint, true)?;
            }
        }
        Ok(())
    }

    pub(super) fn save_blocks(
        &mut self,
        index: usize,
        length: usize,
        checkpoint: bool,
    ) -> Result<()> {
        if self.slots[index].to_erase {
            return Ok(());
        }
        let Some(cache) = &mut self.cache else { return Ok(()) };
        let unsaved = cache.unsaved(self.runner.sequence(index), length, checkpoint);
        if !cache.has_disk() {
            self.evict_lower_slots(index, unsaved.bytes)?;
        }
        let limit = self.cache_limit();
        self.cache.as_mut().map_or(Ok(()), |it| it.save(&mut *self.runner, index, unsaved, limit))
    }

    /// Empties free slots of a lower priority than this one, if its blocks then fit.
    fn evict_lower_slots(&mut self, index: usize, bytes: u64) -> Result<()> {
        let is_lower = |&other: &usize| {
            self.is_free(other)
                && other != index
                && (!self.is_free(index) || self.priority(other) < self.priority(index))
        };
        let mut lower = Vec::from_iter((0..self.slots.len()).filter(is_lower));
        lower.sort_by_key(|&other| self.priority(other));
        let freed: u64 = lower.iter().map(|&other| self.slot_bytes(other)).sum();
        if self.total_slot_bytes() - freed + bytes > self.kv_capacity() {
            return Ok(());
        }
        for other in lower {
            let block = self.cache.as_ref().and_then(PrefixCache::lowest_priority);
            let stored = self.stats().cache.memory_bytes;
            let staying =
                if block.is_some_and(|block| block < self.priority(other)) { 0 } else { stored };
            if self.total_slot_bytes() + staying + bytes > self.kv_capacity() {
                self.clear(other)?;
            }
        }
        Ok(())
    }

    pub(super) fn clear(&mut self, index: usize) -> Result<()> {
        self.cancel_step_of(index);
        self.slots[index].checkpoints.clear();
        self.runner.clear(index)
    }

    pub(super) fn cancel_step_of(&mut self, index: usize) {
        if let Some((lane, _)) = self.in_step(index) {
            self.cancel(lane);
        }
    }

    /// The memory that the slots leave to the prefix cache.
    pub(super) fn cache_limit(&self) -> u64 {
        self.kv_capacity().saturating_sub(self.total_slot_bytes())
    }

    fn total_slot_bytes(&self) -> u64 {
        (0..self.slots.len()).map(|index| self.slot_bytes(index)).sum()
    }
}
