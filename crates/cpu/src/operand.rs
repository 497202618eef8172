use bytemuck::{cast_slice, cast_slice_mut};
use siskin_engine::{Phase, Result};
use siskin_model::{Format, VectorId};
use siskin_pager::Pages;

use crate::floats::Floats;
use crate::kernels::q8::{self, BLOCK, Q8Block};
use crate::kernels::q16::{self, Q16Row};
use crate::machine::Machine;

/// How a block's codes are dealt into its halves, to meet a format's nibbles as they unpack.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// The first 16, and the last 16.
    Runs,
    /// The even ones, and the odd ones.
    Parities,
}

impl Order {
    pub const ALL: [Self; 2] = [Self::Runs, Self::Parities];

    /// None for weights that take their inputs in f32.
    pub fn of(format: Format) -> Option<Self> {
        match format {
            Format::Float(_) | Format::Transposed(_) | Format::Fp8(_) => None,
            Format::Affine { bits: 4, .. } | Format::Mxfp4 => Some(Self::Parities),
            Format::Affine { .. } | Format::Ggml(_) => Some(Self::Runs),
        }
    }
}

/// A row's blocks, field by field, so that a vector can span several of them.
#[derive(Clone, Copy)]
pub struct Fields<'a> {
    pub halves: [&'a [u8]; 2],
    pub scales: &'a [f32],
    pub sums: &'a [f32],
    pub first_sums: &'a [f32],
}

/// The input rows of a matmul: as f32 for unquantized weights, and as bytes for the others.
pub struct Operand {
    values: Floats,
    /// Each row in each [`Order`] that the model has: as [`Q8Block`]s in a prefill, and as [`Fields`] in decoding.
    /// A tower with no order may have each as a [`Q16Row`].
    records: Pages,
    rows: usize,
    columns: usize,
}

/// Of a row's records, in both orders.
#[inline(always)]
fn row_bytes(columns: usize) -> usize {
    columns / BLOCK * 2 * size_of::<Q8Block>()
}

impl Operand {
    pub fn bytes(values: usize) -> usize {
        4 * values + Self::record_bytes(values)
    }

    fn record_bytes(values: usize) -> usize {
        2 * values.div_ceil(BLOCK) * size_of::<Q8Block>()
    }

    pub fn new(values: usize) -> Result<Self> {
        let records = Pages::new(Self::record_bytes(values))?;
        Ok(Self { values: Floats::new(values)?, records, rows: 0, columns: 0 })
    }

    /// Has `write` make each row, in parallel, and quantizes it for the machine's phase.
    pub fn fill(
        &mut self,
        machine: &Machine,
        [rows, columns]: [usize; 2],
        write: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        (self.rows, self.columns) = (rows, columns);
        let values = self.values[..rows * columns].chunks_exact_mut(columns);
        // Rows shorter than a block have no record, and no quantized weights to meet.
        let records = self.records.chunks_mut(row_bytes(columns).max(1));
        machine.threads.each(values.zip(records).enumerate(), |(row, (values, records))| {
            write(row, values);
            if machine.orders.contains(&true) {
                machine.isa.vectorize(
                    #[inline(always)]
                    || quantize(values, machine, records),
                );
            } else if machine.float_kernel.quantizes(columns) {
                machine.isa.vectorize(
                    #[inline(always)]
                    || q16::quantize(values, records),
                );
            }
        });
    }

    /// Takes these rows of the residual, normed if there are weights.
    pub fn fill_normed(
        &mut self,
        machine: &Machine,
        residual: &[f32],
        rows: &[u32],
        norm: Option<VectorId>,
    ) {
        let width = machine.hidden_size;
        self.fill(machine, [rows.len(), width], |row, values| {
            values.copy_from_slice(&residual[rows[row] as usize * width..][..width]);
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

    /// A row that was filled for a prefill.
    #[inline(always)]
    pub fn blocks(&self, row: u32, order: Order) -> &[Q8Block] {
        cast_slice(self.record(row, order))
    }

    /// A row that was filled for decoding.
    #[inline(always)]
    pub fn fields(&self, row: u32, order: Order) -> Fields<'_> {
        let (codes, floats) = self.record(row, order).split_at(self.columns);
        let (scales, sums) = cast_slice(floats).split_at(self.columns / BLOCK);
        let (sums, first_sums) = sums.split_at(self.columns / BLOCK);
        Fields { halves: codes.split_at(self.columns / 2).into(), scales, sums, first_sums }
    }

    #[inline(always)]
    pub fn q16(&self, row: u32) -> Q16Row<'_> {
        let bytes = row_bytes(self.columns);
        Q16Row::of(&self.records[row as usize * bytes..][..bytes], self.columns)
    }

    #[inline(always)]
    fn record(&self, row: u32, order: Order) -> &[u8] {
        let bytes = self.columns / BLOCK * size_of::<Q8Block>();
        &self.records[(2 * row as usize + order as usize) * bytes..][..bytes]
    }
}

#[inline(always)]
fn quantize(values: &[f32], &Machine { phase, orders, .. }: &Machine, records: &mut [u8]) {
    let blocks = values.as_chunks::<BLOCK>().0;
    let (first, second) = records.split_at_mut(blocks.len() * size_of::<Q8Block>());
    for (index, values) in blocks.iter().enumerate() {
        let runs = q8::quantize(values);
        if orders[Order::Runs as usize] {
            store(runs, index, phase, first);
        }
        if orders[Order::Parities as usize] {
            let mut parities = runs;
            for (at, &code) in runs.halves.as_flattened().iter().enumerate() {
                parities.halves[at % 2][at / 2] = code;
            }
            store(parities, index, phase, second);
        }
    }
}

#[inline(always)]
fn store(block: Q8Block, index: usize, phase: Phase, record: &mut [u8]) {
    if phase == Phase::Prefill {
        return cast_slice_mut(record)[index] = block;
    }
    let count = record.len() / size_of::<Q8Block>();
    let (halves, floats) = record.split_at_mut(count * BLOCK);
    let (halves, floats) = (halves.as_chunks_mut().0, cast_slice_mut(floats));
    [halves[index], halves[count + index]] = block.halves;
    [floats[index], floats[count + index], floats[2 * count + index]] =
        [block.scale, block.sum, block.first_sum];
}
