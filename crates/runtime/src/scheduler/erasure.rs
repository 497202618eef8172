//! Drops what must not be kept: all that came before the cache was cleared, and what has expired.

use std::time::SystemTime;

use siskin_engine::Result;

use super::{Scheduler, Task};
use crate::prefix_cache::{CacheGuard, has_expired};

impl<T: Task> Scheduler<T> {
    /// Call it once the cache is in place. No request starts after the model's files have changed.
    pub fn with_guard(mut self, guard: CacheGuard) -> Self {
        if let Some(cache) = &mut self.cache {
            cache.set_guard(guard.clone());
        }
        Self { guard, ..self }
    }

    pub fn guard(&self) -> &CacheGuard {
        &self.guard
    }

    /// Checks the model's files and the cache's epoch, drops what has expired, and tells whether
    /// the cache has been cleared. Requests from before that still finish, but leave nothing
    /// behind.
    pub fn refresh(&mut self, now: SystemTime) -> Result<bool> {
        self.guard.files.check()?;
        let epoch = self.guard.epoch.latest();
        let is_cleared = epoch != self.guard.epoch;
        if is_cleared {
            self.guard.epoch = epoch;
            self.first_kept = self.arrivals;
        }
        let must_remove = |last_used| is_cleared || has_expired(last_used, now);
        for index in 0..self.slots.len() {
            let is_idle = self.is_free(index) && self.runner.sequence(index).written > 0;
            let slot = &mut self.slots[index];
            slot.to_erase |= is_cleared || (is_idle && must_remove(slot.last_used));
        }
        if let Some(cache) = &mut self.cache {
            cache.set_guard(self.guard.clone());
            cache.remove_where(&mut *self.runner, must_remove)?;
        }
        self.erase()?;
        Ok(is_cleared)
    }

    /// Whether it still has a request from before the cache was cleared.
    pub fn is_erasing(&self) -> bool {
        self.slots.iter().any(|slot| slot.to_erase)
            || self.waiting.iter().any(|request| request.arrival < self.first_kept)
    }

    pub(super) fn erase(&mut self) -> Result<()> {
        for index in 0..self.slots.len() {
            if self.slots[index].to_erase && self.is_free(index) {
                self.clear(index)?;

                self.slots[index].to_erase = false;
            }
        }
        Ok(())
    }
}
