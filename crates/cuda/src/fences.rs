//! Fences, as the driver's events.

use std::collections::VecDeque;

use cudarc::driver::sys::{CUevent, CUevent_flags, CUstream};
use siskin_gpu::Fence;

use crate::driver::{Result, ask, call};

/// With this many pending, an event that has been reached is used again.
const PENDING: usize = 64;

#[derive(Default)]
pub struct Fences {
    /// The events of the latest fences, of which the last is `latest`.
    events: VecDeque<CUevent>,
    latest: u64,
}

impl Fences {
    /// # Safety
    ///
    /// The stream must be of the current context, as must all those before.
    pub unsafe fn record(&mut self, stream: CUstream) -> Result<Fence> {
        let many = self.events.len() >= PENDING;
        // SAFETY: the events are alive until this is dropped.
        unsafe {
            let reached = self.events.pop_front_if(|it| many && call!(cuEventQuery(*it)).is_ok());
            let untimed = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
            let event = reached.map_or_else(|| ask!(cuEventCreate(untimed)), Ok)?;
            self.events.push_back(event);
            self.latest += 1;
            call!(cuEventRecord(event, stream))?;
        }
        Ok(Fence(self.latest))
    }

    /// Gives nothing for a fence that was reached long ago. Should the event pass to a later fence
    /// before it is waited for, the wait is merely longer.
    pub fn event(&self, fence: Fence) -> Option<CUevent> {
        self.events.iter().rev().nth((self.latest - fence.0) as usize).copied()
    }
}

impl Drop for Fences {
    fn drop(&mut self) {
        // SAFETY: each was created here, and is destroyed once.
        self.events.drain(..).for_each(|event| drop(unsafe { call!(cuEventDestroy_v2(event)) }));
    }
}
