//! Gathers dispatches, and the tables that they read, into submissions.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, bytes_of, bytes_of_mut, cast_slice, cast_slice_mut};
use siskin_engine::{Batch, Phase, Result};
use siskin_model::graph::{Place, Value};
use siskin_model::{GRID_BYTES, VectorId};

use crate::buffer::Region;
use crate::matmul::TILE_INPUTS;
use crate::params::{Offset, ReceiptParams};
use crate::scratch::Scratch;
use crate::slot::GpuSlot;
use crate::watchdog::WorkLimit;
use crate::{Address, Bindings, Buffer, Device, Dispatch, Fence, Kernel, Submission};

/// An idle device gets a submission once it is this long, so that it works while the next is recorded.
const FIRST_DISPATCHES: usize = 24;
/// Each further one is this many times as long as all before it, because the device pauses between two.
const GROWTH: usize = 3;
/// Drivers stage a transfer in the host's memory, so a long one goes in parts of this size.
const TRANSFER_BYTES: usize = 4 << 20;
/// The buffer of tables has the IQ types' grids, then a submission's tables, and then those that last.
const GRID_WORDS: usize = GRID_BYTES.len() / 4;
/// Submissions are numbered in floats, which count exactly up to here.
const LAST_NUMBER: f32 = (1 << 24) as f32;

pub struct Recorder {
    device: Arc<dyn Device>,
    pub scratch: Scratch,
    /// Chooses the kernels.
    pub phase: Phase,
    /// The batch's.
    pub hidden_size: usize,
    pub limit: WorkLimit,
    bindings: Bindings,
    vector_offsets: Vec<Offset>,
    dispatches: Vec<Dispatch>,
    /// How many have been submitted since the device was last idle.
    queued: usize,
    tables: Vec<u32>,
    /// The last copy into a slot that the dispatches read.
    after: Fence,
    /// The number of the last submission that had a receipt.
    numbered: f32,
    /// The end of a prefill's previous layer, and the limit's mark there.
    previous_layer: (Fence, u64),
    results: Vec<f32>,
}

impl Recorder {
    /// `lasting_words` is the size of the tables that outlast a submission.
    pub fn new(
        device: Arc<dyn Device>,
        scratch: Scratch,
        vectors: &[Vec<f32>],
        lasting_words: usize,
    ) -> Result<Self> {
        let (mut joined, mut vector_offsets) = (Vec::new(), Vec::new());
        for vector in vectors {
            vector_offsets.push(Offset::new(joined.len()));
            joined.extend(vector);
            // Kernels load four values at a time.
            joined.resize(joined.len().next_multiple_of(4), 0.0f32);
        }
        let bindings = Bindings {
            scratch: device.buffer("activations", 4 * scratch.floats)?,
            vectors: device.buffer("norms", 4 * joined.len())?,
            tables: device
                .buffer("tables", 4 * (GRID_WORDS + scratch.table_words() + lasting_words))?,
        };
        device.write(bindings.vectors.at(0), cast_slice(&joined));
        device.write(bindings.tables.at(0), GRID_BYTES);
        device.write(bindings.scratch.at(scratch.receipt.bytes()), bytes_of(&0.0f32));
        Ok(Self {
            limit: WorkLimit::new(device.properties().submission_work),
            device,
            scratch,
            phase: Phase::Decode,
            hidden_size: 0,
            bindings,
            vector_offsets,
            dispatches: Vec::new(),
            queued: 0,
            tables: Vec::new(),
            after: Fence::default(),
            numbered: 0.0,
            previous_layer: Default::default(),
            results: Vec::new(),
        })
    }

    pub fn vector(&self, id: impl Into<Option<VectorId>>) -> Offset {
        id.into().map_or(Offset::NONE, |id| self.vector_offsets[id.0])
    }

    /// Where a graph's value has the first row of a ubatch.
    pub fn value(&self, value: Value, first_row: usize) -> Offset {
        let base = match value.place {
            Place::Residual => self.scratch.residual,
            Place::Carried(_) | Place::Temporary(_) => self.scratch.values,
            Place::Vector(id) => self.vector(id),
        };
        base + self.scratch.sizes.start(value, first_row)
    }

    /// Adds a table to this submission, and returns its offset. What changes from one token to the
    /// next belongs here and not among the parameters, so that the dispatches recur.
    pub fn table<T: Pod>(&mut self, records: &[T]) -> Offset {
        let offset = Offset::new(GRID_WORDS + self.tables.len());
        self.tables.extend(cast_slice::<T, u32>(records));
        offset
    }

    /// Where the tables begin that outlast a submission.
    pub fn lasting_tables(&self) -> Offset {
        Offset::new(GRID_WORDS + self.scratch.table_words())
    }

    /// Takes effect before anything that has not been submitted.
    pub fn write_lasting(&self, offset: Offset, words: &[u32]) {
        self.device.write(self.bindings.tables.at(offset.bytes()), cast_slice(words));
    }

    pub fn dispatch(&mut self, kernel: Kernel, data: Option<Buffer>, extent: [usize; 3]) {
        self.dispatches.push(Dispatch { kernel, data, extent: extent.map(|count| count as u32) });
    }

    /// Unless it has been submitted.
    pub fn last_dispatch(&mut self) -> Option<&mut Dispatch> {
        self.dispatches.last_mut()
    }

    /// Cuts rows that each take this much work into even ubatches of at most `most`, each of which
    /// fits in a submission.
    pub fn ubatches(
        &self,
        rows: usize,
        row_work: u64,
        most: usize,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        let most = most.min(self.limit.most_rows(row_work));
        let length = rows.div_ceil(rows.div_ceil(most)).next_multiple_of(TILE_INPUTS).min(most);
        (0..rows).step_by(length).map(move |start| start..rows.min(start + length))
    }

    /// The same for a mixer. A delta net takes rows that may be rewound all at once.
    pub fn mixer_ubatches(
        &self,
        batch: &Batch,
        has_delta: bool,
        row_work: u64,
        most: usize,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        let is_whole = has_delta && batch.spans.iter().any(|span| batch.may_rewind(span.sequence));
        self.ubatches(batch.rows(), if is_whole { 0 } else { row_work }, most)
    }

    /// Takes effect before anything that has not been submitted.
    pub fn write(&self, offset: Offset, values: &[f32]) {
        self.device.write(self.address(offset), cast_slice(values));
    }

    pub fn address(&self, offset: Offset) -> Address {
        self.bindings.scratch.at(offset.bytes())
    }

    /// Writes consecutive bytes to these places, after all that has been recorded.
    pub fn upload(&mut self, targets: &[Region], mut bytes: &[u8]) -> Result<()> {
        self.submit()?;
        for transfer in transfers(targets) {
            for Region { start, length } in transfer {
                self.device.write(start, bytes.split_off(..length).expect("the sizes agree"));
            }
            self.device.finish_writes();
        }
        self.device.check()
    }

    /// Fills these places with zeros after all that has been recorded, and waits for that.
    pub fn clear(&mut self, regions: &[Region]) -> Result<()> {
        self.submit()?;
        self.device.clear(regions);
        self.device.finish_writes();
        self.device.check()
    }

    /// Waits for all that has been recorded, and reads these places into consecutive bytes.
    pub fn download(&mut self, sources: &[Region], mut bytes: &mut [u8]) -> Result<()> {
        for transfer in transfers(sources) {
            let mut reads = Vec::from_iter(transfer.into_iter().map(|Region { start, length }| {
                (start, bytes.split_off_mut(..length).expect("the sizes agree"))
            }));
            let mut receipt = 0.0f32;
            reads.push((self.address(self.scratch.receipt), bytes_of_mut(&mut receipt)));
            self.add_receipt(self.scratch.receipt);
            self.send(|device, submission| device.submit_and_read(submission, &mut reads))?;
            self.check_receipt(receipt)?;
        }
        Ok(())
    }

    /// Announces dispatches that read these slots, and starts a new submission if they would make this
    /// one too long.
    pub fn begin_work(&mut self, work: u64, slots: &[&GpuSlot]) -> Result<()> {
        if !self.limit.fits(work) || self.is_full() {
            self.submit()?;
        }
        self.limit.record(work);
        self.read_after_filling(slots);
        Ok(())
    }

    /// Ends a call of the engine, whose dispatches read these slots, which the pager may then refill.
    pub fn end_call(&mut self, slots: &[&GpuSlot]) -> Result<()> {
        self.read_after_filling(slots);
        let full =
            self.dispatches.len() >= FIRST_DISPATCHES.max(GROWTH * self.queued) || self.is_full();
        if full || slots.iter().any(|slot| slot.is_paged()) {
            let fence = self.submit()?;
            slots.iter().for_each(|slot| slot.used_until(fence));
        }
        Ok(())
    }

    pub fn submit(&mut self) -> Result<Fence> {
        if self.dispatches.is_empty() {
            return Ok(Fence::default());
        }
        if !self.device.properties().stops_at_failure {
            self.add_receipt(self.scratch.receipt);
        }
        self.send(|device, submission| device.submit(submission))
    }

    /// Submits a layer, and waits for the one before it.
    pub fn end_layer(&mut self) -> Result<()> {
        let layer = (self.submit()?, self.limit.submitted());
        let (fence, work) = std::mem::replace(&mut self.previous_layer, layer);
        self.device.wait(fence);
        self.limit.finished(work);
        Ok(())
    }

    /// Submits, and waits for `count` floats of the scratch. The one after them is overwritten with
    /// the receipt, which saves a second transfer.
    pub fn read(&mut self, offset: Offset, count: usize) -> Result<&mut [f32]> {
        let mut results = std::mem::take(&mut self.results);
        results.resize(results.len().max(count + 1), 0.0);
        let reads = &mut [(self.address(offset), cast_slice_mut(&mut results[..=count]))];
        self.add_receipt(offset + count);
        self.send(|device, submission| device.submit_and_read(submission, reads))?;
        self.check_receipt(results[count])?;
        self.results = results;
        Ok(&mut self.results[..count])
    }

    fn is_full(&self) -> bool {
        self.tables.len() > self.scratch.call_table_words
    }

    fn read_after_filling(&mut self, slots: &[&GpuSlot]) {
        self.after = slots.iter().map(|slot| slot.filled()).fold(self.after, Fence::max);
    }

    /// Ends the submission with a kernel that moves the device's receipt on, and copies it to `copy`.
    /// The numbers travel in the tables, so that the receipt vouches for those too.
    fn add_receipt(&mut self, copy: Offset) {
        let previous = self.numbered;
        self.numbered = previous % LAST_NUMBER + 1.0;
        let numbers = self.table(&[previous, self.numbered]);
        let params = ReceiptParams { numbers, receipt: self.scratch.receipt, copy };
        self.dispatch(Kernel::Receipt(params), None, [1, 1, 1]);
    }

    /// What is read after an aborted submission is stale, and looks like any other result.
    fn check_receipt(&mut self, receipt: f32) -> Result<()> {
        if receipt != self.numbered {
            return Err(self.device.error("it aborted some work, for lack of memory or time"));
        }
        self.limit.finished_all();
        self.queued = 0;
        self.previous_layer = Default::default();
        Ok(())
    }

    fn send<T>(&mut self, send: impl FnOnce(&dyn Device, &Submission) -> T) -> Result<T> {
        self.limit.submit();
        self.queued += self.dispatches.len();
        let Self { device, bindings, dispatches, tables, .. } = self;
        assert!(tables.len() <= self.scratch.table_words(), "the tables fit");
        if !tables.is_empty() {
            device.write(bindings.tables.at(GRID_BYTES.len()), cast_slice(tables));
        }
        let (after, recurs) = (std::mem::take(&mut self.after), self.phase == Phase::Decode);
        let sent = send(&**device, &Submission { bindings: *bindings, dispatches, after, recurs });
        dispatches.clear();
        tables.clear();
        device.check().map(|()| sent)
    }
}

/// Cuts and groups regions into transfers of at most [`TRANSFER_BYTES`].
fn transfers(regions: &[Region]) -> Vec<Vec<Region>> {
    let (mut transfers, mut free) = (Vec::<Vec<_>>::new(), 0);
    for &Region { start, length } in regions {
        for skipped in (0..length).step_by(TRANSFER_BYTES) {
            let length = TRANSFER_BYTES.min(length - skipped);
            if length > free {
                transfers.push(Vec::new());
                free = TRANSFER_BYTES;
            }
            free -= length;
            let start = start.buffer.at(start.offset + skipped);
            transfers.last_mut().expect("one was pushed").push(Region { start, length });
        }
    }
    transfers
}
