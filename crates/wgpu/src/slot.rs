use std::sync::Arc;

use siskin_engine::Result;
use siskin_model::Matrix;
use siskin_pager::{Extent, Reader, Slot};

use crate::device::{Bound, Device};

/// Pieces begin on this boundary, however they lay in the file.
const PIECE_ALIGNMENT: usize = 16;

/// A part of a large device buffer.
pub struct DeviceSlot {
    device: Arc<Device>,
    pub slab: Bound,
    start: usize,
    /// Where each piece begins in the slab.
    pieces: Vec<usize>,
}

impl DeviceSlot {
    pub fn bytes(unit: &[Extent]) -> usize {
        unit.iter().map(|piece| piece.length.next_multiple_of(PIECE_ALIGNMENT)).sum()
    }

    /// Packs slots into slabs. When the device refuses one, smaller slabs take up what is left.
    pub fn allocate(device: &Arc<Device>, sizes: &[usize], required: usize) -> Result<Vec<Self>> {
        let (mut slots, mut limit) = (Vec::new(), device.max_buffer_bytes as usize);
        while slots.len() < sizes.len() {
            let mut ends = vec![0];
            for size in &sizes[slots.len()..] {
                let end = ends[ends.len() - 1] + size;
                if end > limit && ends.len() > 1 {
                    break;
                }
                ends.push(end);
            }
            let bytes = ends.pop().expect("a slab has a slot");
            match device.bound("weights", bytes as u64) {
                Ok(slab) => slots.extend(ends.into_iter().map(|start| Self {
                    device: device.clone(),
                    slab: slab.clone(),
                    start,
                    pieces: Vec::new(),
                })),
                Err(_) if ends.len() > 1 => limit = bytes / 2,
                Err(_) if slots.len() >= required => break,
                Err(error) => return Err(error),
            }
        }
        Ok(slots)
    }

    /// The byte offsets of a matrix's planes in the slab.
    pub fn planes(&self, matrix: &Matrix) -> [u32; 3] {
        [0, 1, 2].map(|plane| self.pieces[matrix.first_piece + plane] as u32)
    }

    /// The byte offset of the bias of a matrix that has one.
    pub fn bias(&self, matrix: &Matrix) -> usize {
        self.pieces[matrix.first_piece + 3]
    }
}

impl Slot for DeviceSlot {
    /// The queue runs these copies after all that was submitted before, so a slot may be refilled
    /// as soon as the commands that read it are submitted.
    fn load(&mut self, unit: &[Extent], reader: &mut Reader) -> siskin_pager::Result<()> {
        self.pieces =
            (0..unit.len()).map(|piece| self.start + Self::bytes(&unit[..piece])).collect();
        let Self { device, slab, pieces, .. } = self;
        reader.stream(unit, |parts| {
            for &(piece, start, bytes) in parts {
                // Copies move whole words.
                let (words, rest) = bytes.as_chunks::<4>();
                let offset = pieces[piece] + start;
                device.write(&slab.buffer, offset, words.as_flattened());
                if !rest.is_empty() {
                    let word = [0, 1, 2, 3].map(|at| rest.get(at).copied().unwrap_or(0));
                    device.write(&slab.buffer, offset + 4 * words.len(), &word);
                }
            }
            // Waiting frees wgpu's own copy, which would otherwise pile up outside the budget.
            device.wait(device.submit(None));
        })
    }

    fn release(&mut self) {}
}
