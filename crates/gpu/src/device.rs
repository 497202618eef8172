//! The seam between the GPU back end and a driver.

use std::sync::Arc;

use siskin_engine::{DeviceError, Error, Result, Tier};

use crate::{Address, Buffer, Dispatch, HostPages, Region};

/// The end of a submission or a copy. Of two submissions or two copies, the later never has the lesser
/// fence, and ends last. The default has always been reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fence(pub u64);

/// The buffers that every kernel has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bindings {
    pub scratch: Buffer,
    pub vectors: Buffer,
    pub tables: Buffer,
}

/// Dispatches, each of which sees what those before it wrote.
pub struct Submission<'a> {
    pub bindings: Bindings,
    pub dispatches: &'a [Dispatch],
    /// A copy that must end first.
    pub after: Fence,
    /// Whether the very same dispatches are likely to come again.
    pub recurs: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// A card's own, of which this much is free.
    Own { free_bytes: u64 },
    /// The host's. With `in_place`, kernels read [`HostPages`] as fast as any other.
    Shared { in_place: bool },
}

#[derive(Clone)]
pub struct Properties {
    /// Such as "NVIDIA H100 (CUDA)".
    pub description: String,
    /// The chip and the driver's version.
    pub driver: String,
    /// Which variant of the kernels it runs, such as "plain shaders".
    pub kernels: String,
    pub memory: Memory,
    pub max_buffer_bytes: usize,
    /// The host's memory that the driver and its compiler take.
    pub driver_bytes: u64,
    /// The most of the host's memory that it can work on. Metal aborts submissions beyond this.
    pub working_set_bytes: Option<u64>,
    /// The multiply-adds that one submission may have, until the device has shown its speed.
    pub submission_work: u64,
    /// Whether a copy runs beside kernels.
    pub overlaps_copies: bool,
    /// Whether a submission is certain to have run if later ones have. Metal drops one without a word,
    /// and so does AMD's driver for Linux when it recovers from a hang.
    pub stops_at_failure: bool,
}

impl Properties {
    /// Differs wherever the device's rounding might.
    pub fn arithmetic(&self) -> String {
        format!("{}, {}, {}", self.description, self.driver, self.kernels)
    }
}

/// An open device, shared with the read threads. A call that fails does nothing, and the failure
/// shows in [`Self::failure`] from then on.
pub trait Device: Send + Sync {
    fn properties(&self) -> &Properties;

    /// Gives nothing if the device is out of memory.
    fn allocate(&self, bytes: usize) -> Option<Buffer>;

    /// Pins the memory and lets the device address it, if the driver can.
    fn share(&self, memory: &Arc<HostPages>) -> Option<Buffer>;

    /// Takes effect after the submissions so far and before the next. It may write zeros up to the
    /// end of a word.
    fn write(&self, target: Address, bytes: &[u8]);

    /// Writes zeros, to whole words, and wipes its own copies of what has been read back.
    fn clear(&self, regions: &[Region]);

    /// Waits for the writes so far.
    fn finish_writes(&self);

    /// Copies from shared memory once a submission has ended, beside later submissions if it can.
    fn copy(&self, source: Address, target: Address, bytes: usize, after: Fence) -> Fence;

    fn submit(&self, submission: &Submission) -> Fence;

    /// Submits a submission, waits for it, and reads whole words from each place in turn.
    fn submit_and_read(&self, submission: &Submission, reads: &mut [(Address, &mut [u8])]);

    fn wait(&self, fence: Fence);

    /// The first thing that went wrong, in the driver's words.
    fn failure(&self) -> Option<String>;
}

impl dyn Device {
    pub fn check(&self) -> Result<()> {
        self.failure().map_or(Ok(()), |cause| Err(self.error(&cause)))
    }

    pub(crate) fn error(&self, cause: &str) -> Error {
        let device = self.properties().description.clone();
        DeviceError::Lost { device, cause: cause.trim_end().trim_end_matches('.').into() }.into()
    }

    pub(crate) fn buffer(&self, purpose: &str, bytes: usize) -> Result<Buffer> {
        let Properties { description, memory, max_buffer_bytes, .. } = self.properties();
        let (device, purpose) = (description.clone(), purpose.into());
        if bytes > *max_buffer_bytes {
            return Err(DeviceError::BufferTooLarge { device, purpose, bytes: bytes as u64 }.into());
        }
        let buffer = self.allocate(bytes.max(16));
        self.check()?;
        let tier = if matches!(memory, Memory::Own { .. }) { Tier::Card } else { Tier::Host };
        Ok(buffer.ok_or(DeviceError::OutOfMemory { device, purpose, bytes: bytes as u64, tier })?)
    }
}
