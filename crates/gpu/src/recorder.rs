//! Gathers dispatches, and the tables that they read, into batches.

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use siskin_engine::{Phase, Result};
use siskin_model::VectorId;

use crate::kernel::NONE;
use crate::scratch::Scratch;
use crate::slot::GpuSlot;
use crate::{Batch, Buffer, Common, Device, Dispatch, Fence, Kernel, Place};

/// A batch goes out once it is this long, so that the device works while the next is recorded.
const BATCH_DISPATCHES: usize = 48;
/// Drivers stage a transfer in the host's memory, so a long one goes in parts of this size.
const TRANSFER_BYTES: usize = 4 << 20;

pub struct Recorder {
    device: Arc<dyn Device>,
    pub at: Scratch,
    /// Chooses the kernels.
    pub phase: Phase,
    common: Common,
    vector_offsets: Vec<usize>,
    dispatches: Vec<Dispatch>,
    tables: Vec<u32>,
    /// The last copy into a slot that the dispatches read.
    after: Fence,
    results: Vec<f32>,
}

impl Recorder {
    pub fn new(device: Arc<dyn Device>, at: Scratch, vectors: &[Vec<f32>]) -> Result<Self> {
        let (mut joined, mut vector_offsets) = (Vec::new(), Vec::new());
        for vector in vectors {
            vector_offsets.push(joined.len());
            joined.extend(vector);
            // Kernels load four values at a time.
            joined.resize(joined.len().next_multiple_of(4), 0.0f32);
        }
        let common = Common {
            scratch: device.buffer("activations", 4 * at.floats)?,
            vectors: device.buffer("norms", 4 * joined.len())?,
            tables: device.buffer("tables", at.table_bytes())?,
        };
        device.write(common.vectors.at(0), cast_slice(&joined));
        Ok(Self {
            device,
            at,
            phase: Phase::Decode,
            common,
            vector_offsets,
            dispatches: Vec::new(),
            tables: Vec::new(),
            after: Fence::default(),
            results: Vec::new(),
        })
    }

    pub fn vector(&self, id: impl Into<Option<VectorId>>) -> usize {
        id.into().map_or(NONE, |id| self.vector_offsets[id.0])
    }

    /// Adds a table to this batch, and returns its offset. What changes from one token to the
    /// next belongs here and not among the parameters, so that the dispatches recur.
    pub fn table(&mut self, words: impl IntoIterator<Item = usize>) -> usize {
        let offset = self.tables.len();
        self.tables.extend(words.into_iter().map(|word| word as u32));
        offset
    }

    /// `parameters` are in the order of the kernel's `Parameters`.
    pub fn dispatch(
        &mut self,
        kernel: Kernel,
        data: Option<Buffer>,
        parameters: &[usize],
        extent: [usize; 3],
    ) {
        let parameters = std::array::from_fn(|at| parameters.get(at).map_or(0, |&it| it as u32));
        let extent = extent.map(|count| count as u32);
        self.dispatches.push(Dispatch { kernel, data, parameters, extent });
    }

    /// Takes effect before anything that has not been submitted.
    pub fn write(&self, offset: usize, values: &[f32]) {
        self.device.write(self.scratch(offset), cast_slice(values));
    }

    pub fn scratch(&self, offset: usize) -> Place {
        self.common.scratch.at(4 * offset)
    }

    /// Takes effect after all that has been recorded.
    pub fn upload(&mut self, target: Place, bytes: &[u8]) -> Result<()> {
        self.submit()?;
        for (offset, part) in
            (target.offset..).step_by(TRANSFER_BYTES).zip(bytes.chunks(TRANSFER_BYTES))
        {
            self.device.write(target.buffer.at(offset), part);
            self.device.finish_writes();
        }
        self.device.check()
    }

    /// Waits for all that has been recorded.
    pub fn download(&mut self, source: Place, bytes: &mut [u8]) -> Result<()> {
        let mut parts =
            (source.offset..).step_by(TRANSFER_BYTES).zip(bytes.chunks_mut(TRANSFER_BYTES));
        parts.try_for_each(|(offset, part)| {
            self.send(|device, batch| device.submit_and_read(batch, source.buffer.at(offset), part))
        })
    }

    /// Ends a block whose dispatches read these slots, which the pager may then refill.
    pub fn end_block(&mut self, slots: &[&GpuSlot]) -> Result<()> {
        self.after = slots.iter().map(|slot| slot.filled()).fold(self.after, Fence::max);
        let full = self.dispatches.len() >= BATCH_DISPATCHES
            || self.tables.len() > self.at.block_table_words;
        if full || slots.iter().any(|slot| slot.is_paged()) {
            let fence = self.submit()?;
            slots.iter().for_each(|slot| slot.used_until(fence));
        }
        Ok(())
    }

    pub fn submit(&mut self) -> Result<Fence> {
        match self.dispatches.is_empty() {
            true => Ok(Fence::default()),
            false => self.send(|device, batch| device.submit(batch)),
        }
    }

    /// Submits, and waits for `count` floats of the scratch.
    pub fn read(&mut self, offset: usize, count: usize) -> Result<&mut [f32]> {
        let mut results = std::mem::take(&mut self.results);
        results.resize(results.len().max(count), 0.0);
        let (source, bytes) = (self.scratch(offset), cast_slice_mut(&mut results[..count]));
        self.send(|device, batch| device.submit_and_read(batch, source, bytes))?;
        self.results = results;
        Ok(&mut self.results[..count])
    }

    fn send<T>(&mut self, send: impl FnOnce(&dyn Device, &Batch) -> T) -> Result<T> {
        let Self { device, common, dispatches, tables, .. } = self;
        assert!(4 * tables.len() <= self.at.table_bytes(), "the tables fit");
        if !tables.is_empty() {
            device.write(common.tables.at(0), cast_slice(tables));
        }
        let (after, recurs) = (std::mem::take(&mut self.after), self.phase == Phase::Decode);
        let sent = send(&**device, &Batch { common: *common, dispatches, after, recurs });
        dispatches.clear();
        tables.clear();
        device.check().map(|()| sent)
    }
}
