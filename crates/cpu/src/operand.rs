use bytemuck::{cast_slice, cast_slice_mut};
use siskin_engine::Result;
use siskin_model::VectorId;
use siskin_pager::Pages;

use crate::kernels::rowwise;
use crate::machine::Machine;
use crate::scratch::Floats;

/// Activations that share a scale.
pub const BLOCK: usize = 32;

/// The input rows of a product: as f32 for unquantized weights, and as bytes for the others.
pub struct Operand {
    values: Floats,
    records: Pages,
    rows: usize,
    columns: usize,
}

/// One row as bytes.
#[derive(Clone, Copy)]
pub struct Quantized<'a> {
    /// The first 16 codes of every block, and the last 16, which is how nibbles unpack.
    pub halves: [&'a [u8]; 2],
    pub scales: &'a [f32],
    /// Each block's sum, as quantized.
    pub sums: &'a [f32],
}

pub struct QuantizedMut<'a> {
    pub halves: [&'a mut [u8]; 2],
    pub scales: &'a mut [f32],
    pub sums: &'a mut [f32],
}

/// A block takes its codes, a scale and a sum.
const RECORD: usize = BLOCK + 8;

impl Operand {
    pub fn bytes(values: usize) -> usize {
        4 * values + Self::record_bytes(values)
    }

    fn record_bytes(values: usize) -> usize {
        values.div_ceil(BLOCK) * RECORD
    }

    pub fn new(values: usize) -> Result<Self> {
        let records = Pages::new(Self::record_bytes(values))?;
        Ok(Self { values: Floats::new(values)?, records, rows: 0, columns: 0 })
    }

    /// Has `write` make each row, in parallel, and quantizes it.
    pub fn fill(
        &mut self,
        machine: &Machine,
        [rows, columns]: [usize; 2],
        write: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        (self.rows, self.columns) = (rows, columns);
        let blocks = columns / BLOCK;
        let values = self.values[..rows * columns].chunks_exact_mut(columns);
        // Rows shorter than a block have no record, and no quantized weights to meet.
        let records = self.records.chunks_mut((blocks * RECORD).max(1));
        machine.threads.each(values.zip(records).enumerate(), |(row, (values, record))| {
            write(row, values);
            if blocks > 0 {
                let (codes, floats) = record.split_at_mut(blocks * BLOCK);
                let (scales, sums) = cast_slice_mut(floats).split_at_mut(blocks);
                let halves = codes.split_at_mut(blocks * BLOCK / 2).into();
                rowwise::quantize(machine.isa, values, QuantizedMut { halves, scales, sums });
            }
        });
    }

    /// Takes these rows of the stream, normed.
    pub fn fill_normed(&mut self, machine: &Machine, stream: &[f32], rows: &[u32], norm: VectorId) {
        let width = machine.vectors[norm.0].len();
        self.fill(machine, [rows.len(), width], |row, values| {
            values.copy_from_slice(&stream[rows[row] as usize * width..][..width]);
            machine.norm(values, norm);
        });
    }

    /// The memory of the f32 rows, for writing them before [`Self::fill`].
    pub fn values_mut(&mut self) -> &mut [f32] {
        &mut self.values
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    #[inline(always)]
    pub fn values(&self, row: u32) -> &[f32] {
        &self.values[row as usize * self.columns..][..self.columns]
    }

    #[inline(always)]
    pub fn quantized(&self, row: u32) -> Quantized<'_> {
        let blocks = self.columns / BLOCK;
        let record = &self.records[row as usize * blocks * RECORD..][..blocks * RECORD];
        let (codes, floats) = record.split_at(blocks * BLOCK);
        let (scales, sums) = cast_slice(floats).split_at(blocks);
        Quantized { halves: codes.split_at(blocks * BLOCK / 2).into(), scales, sums }
    }
}
