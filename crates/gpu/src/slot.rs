//! Slots in a device's memory, and in the host's.

use std::cell::Cell;
use std::sync::Arc;

use siskin_engine::{Purpose, Result};
use siskin_pager::{Extent, ReadLayout, Reader, Slot, host_bytes};

use crate::pinned::{PinLimit, PinnedSlot};
use crate::{Address, Device, Fence};

/// Pieces begin on this boundary, and kernels count their offsets in it.
pub const PIECE_ALIGNMENT: usize = 16;
/// Pinning this much takes about as long as ten reads.
const PINNED_RANGE_BYTES: usize = 128 << 20;

enum Location {
    Device(Address),
    Host(PinnedSlot),
}

pub struct GpuSlot {
    device: Arc<dyn Device>,
    location: Location,
    purpose: Purpose,
    /// Where each piece begins in the slot, and where the last one ends.
    pieces: Vec<usize>,
    end: usize,
    /// The last copy into it.
    filled: Fence,
    /// The last submission or copy that reads it.
    used: Cell<Fence>,
}

impl GpuSlot {
    /// Enough for a unit as a read lays it out, and for its pieces packed.
    pub fn bytes(unit: &[Extent]) -> usize {
        let packed = [Extent { length: packed(unit).1, ..Extent::default() }];
        host_bytes(unit).max(host_bytes(&packed))
    }

    /// With `in_place`, kernels take paged weights from where the reads put them, as far as the
    /// driver shares that memory.
    pub fn row(
        device: &Arc<dyn Device>,
        mut sizes: &[usize],
        purpose: Purpose,
        in_place: bool,
        pin_limit: &Arc<PinLimit>,
    ) -> Result<Vec<Self>> {
        let most = device.properties().max_buffer_bytes;
        let mut locations = Vec::new();
        while !sizes.is_empty() {
            if purpose == Purpose::Backing {
                let pinned = PinnedSlot::row(
                    cut(&mut sizes, most.min(PINNED_RANGE_BYTES)),
                    pin_limit.clone(),
                )?;
                locations.extend(pinned.into_iter().map(Location::Host));
                continue;
            }
            let (sizes, mut end) = (cut(&mut sizes, most), 0);
            if purpose == Purpose::Paged && in_place {
                let pinned = PinnedSlot::row(sizes, PinLimit::new(u64::MAX))?;
                if pinned[0].buffer(&**device).is_some() {
                    locations.extend(pinned.into_iter().map(Location::Host));
                    continue;
                }
            }
            let buffer = device.buffer("weights", sizes.iter().sum())?;
            locations.extend(sizes.iter().map(|size| {
                end += size;
                Location::Device(buffer.at(end - size))
            }));
        }
        Ok(locations.into_iter().map(|location| Self::new(device, location, purpose)).collect())
    }

    /// One in memory that is not its own.
    pub fn paged_at(device: &Arc<dyn Device>, address: Address) -> Self {
        Self::new(device, Location::Device(address), Purpose::Paged)
    }

    fn new(device: &Arc<dyn Device>, location: Location, purpose: Purpose) -> Self {
        let (pieces, end, filled, used) = Default::default();
        Self { device: device.clone(), location, purpose, pieces, end, filled, used }
    }

    /// Where a slot that kernels read begins.
    pub fn address(&self) -> Address {
        self.try_address().expect("the slot was shared when it was made")
    }

    /// A piece's offset in the slot's buffer, as kernels count it.
    pub fn piece(&self, index: usize) -> usize {
        (self.address().offset + self.pieces[index]) / PIECE_ALIGNMENT
    }

    pub fn is_paged(&self) -> bool {
        self.purpose == Purpose::Paged
    }

    /// What must end before a kernel reads it.
    pub fn filled(&self) -> Fence {
        self.filled
    }

    /// Names what must end before it is filled again.
    pub fn used_until(&self, fence: Fence) {
        self.used.set(fence);
    }

    fn try_address(&self) -> Option<Address> {
        match &self.location {
            Location::Device(address) => Some(*address),
            Location::Host(pinned) => Some(pinned.buffer(&*self.device)?.at(pinned.start())),
        }
    }
}

impl Slot for GpuSlot {
    fn load(&mut self, unit: &[Extent], reader: &mut Reader) -> siskin_pager::Result<()> {
        let Self { device, location, pieces, end, .. } = self;
        (*pieces, *end) = packed(unit);
        match location {
            Location::Device(Address { buffer, offset }) => {
                device.wait(self.filled);
                reader.stream(unit, |parts| {
                    for &(piece, start, bytes) in parts {
                        device.write(buffer.at(*offset + pieces[piece] + start), bytes);
                    }
                    // The driver's own copies would otherwise pile up outside the budget.
                    device.finish_writes();
                })
            }
            Location::Host(pinned) => {
                device.wait(self.used.get());
                let (layout, memory) = (ReadLayout::of(unit), pinned.bytes_mut());
                if layout.pieces.iter().all(|piece| piece.start.is_multiple_of(PIECE_ALIGNMENT)) {
                    *pieces = layout.pieces.iter().map(|piece| piece.start).collect();
                    *end = layout.pieces.iter().map(|piece| piece.end).max().unwrap_or(0);
                    return reader.read_in_parts(unit, &layout, memory);
                }
                reader.stream(unit, |parts| {
                    for &(piece, start, bytes) in parts {
                        memory[pieces[piece] + start..][..bytes.len()].copy_from_slice(bytes);
                    }
                })
            }
        }
    }

    /// The KV cache may take its memory next.
    fn release(&mut self) {
        self.device.wait(self.filled);
    }

    fn copy_from(&mut self, source: &Self) {
        self.pieces.clone_from(&source.pieces);
        let bytes = source.end.next_multiple_of(PIECE_ALIGNMENT);
        if let Some(shared) = source.try_address() {
            self.filled = self.device.copy(shared, self.address(), bytes, self.used.get());
            source.used_until(self.filled);
        } else if let Location::Host(pinned) = &source.location {
            self.device.wait(self.filled);
            let Address { buffer, offset } = self.address();
            let parts = pinned.bytes()[..bytes].chunks(Reader::STAGING_BYTES);
            for (part, start) in parts.zip((offset..).step_by(Reader::STAGING_BYTES)) {
                self.device.write(buffer.at(start), part);
                self.device.finish_writes();
            }
        }
    }
}

/// The starts of pieces that follow each other, and their end.
fn packed(unit: &[Extent]) -> (Vec<usize>, usize) {
    let mut end = 0;
    let place = |piece: &Extent| {
        let next = end + piece.length.next_multiple_of(PIECE_ALIGNMENT);
        std::mem::replace(&mut end, next)
    };
    (unit.iter().map(place).collect(), end)
}

/// Takes as many of the first sizes as fit in the limit, and one at least.
fn cut<'a>(sizes: &mut &'a [usize], limit: usize) -> &'a [usize] {
    let mut total = 0;
    let fitting = sizes.iter().take_while(|&size| {
        total += size;
        total <= limit
    });
    let count = fitting.count().max(1);
    sizes.split_off(..count).expect("a size is left")
}
