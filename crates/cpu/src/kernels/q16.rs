//! Values quantized to 16 bits, for a tower's matmuls.
//!
//! A block is scaled by its length as a vector, and not by its largest value. By the Cauchy-Schwarz
//! inequality, the dot product of two blocks then fits in 32 bits. Its rounding error is like that of f16.

use bytemuck::{cast_slice, cast_slice_mut};

use super::rowwise::{ROUNDER, reduce};

/// Values that share a scale. A row's last block may be shorter, and a shorter row is not quantized.
pub const BLOCK: usize = 128;

/// The scale of a block whose squares have this sum. It is never zero, and keeps a NaN.
#[inline(always)]
pub fn scale(squares: f32) -> f32 {
    (squares + 1e-30).sqrt() / f32::from(i16::MAX)
}

pub struct Q16Row<'a> {
    pub codes: &'a [i16],
    pub scales: &'a [f32],
}

impl<'a> Q16Row<'a> {
    #[inline(always)]
    pub fn of(record: &'a [u8], columns: usize) -> Self {
        let (codes, scales) = record.split_at(2 * columns);
        Self { codes: cast_slice(codes), scales: cast_slice(scales) }
    }
}

/// Writes the record of a [`Q16Row`].
#[inline(always)]
pub fn quantize(values: &[f32], record: &mut [u8]) {
    let (codes, scales) = record.split_at_mut(2 * values.len());
    let blocks = values.chunks(BLOCK).zip(cast_slice_mut::<_, i16>(codes).chunks_mut(BLOCK));
    for ((values, codes), own) in blocks.zip(cast_slice_mut(scales)) {
        *own = scale(reduce(values, 0.0, |value| value * value, |a, b| a + b));
        let inverse = f32::recip(*own);
        for (code, value) in codes.iter_mut().zip(values) {
            *code = (value * inverse + ROUNDER).to_bits() as i16;
        }
    }
}
