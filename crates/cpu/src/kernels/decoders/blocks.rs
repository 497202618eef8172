//! ggml's types with blocks of 32. Each block is a record that begins with its scale.

use siskin_model::Float;

use super::{
    Decoder, Factors, Header, ROWS, Rows, byte_codes, byte_offset, centred, every, iq4_codes,
    mxfp4_codes, mxfp4_factors,
};
use crate::simd::{Codes, Simd};

/// Sixteen bytes of each block of a span, from `start` on.
#[inline(always)]
unsafe fn load<S: Simd, D: Decoder>(
    simd: S,
    row: *const u8,
    block: usize,
    start: usize,
) -> S::Bytes {
    // SAFETY: the caller has the span, and every record has that many bytes from `start` on.
    unsafe { simd.load_quads(row.add(block * (D::BYTES / 8) + start), every(D::BYTES / 8)) }
}

/// The first four bytes of each block of a span, with a row in each lane.
#[inline(always)]
unsafe fn first_words<S: Simd, D: Decoder>(simd: S, rows: Rows, block: usize) -> S::Bytes {
    // SAFETY: the caller has the span.
    unsafe { simd.gather(rows[0], block * (D::BYTES / 8), every(D::BYTES / 8)) }
}

/// From an f16 scale, and either an f16 bias or the codes' `offset`.
#[inline(always)]
fn half_factors<S: Simd>(simd: S, words: S::Bytes, biased: bool, offset: f32) -> Factors<S> {
    let scale = simd.widen(Float::F16, words);
    match biased {
        true => [scale, simd.widen(Float::F16, simd.field(words, 16, !0))],
        false => centred(simd, scale, offset),
    }
}

/// Q4_1 if `BIASED`, and else Q4_0.
#[derive(Clone, Copy)]
pub struct Q4<const BIASED: bool>;

impl<const BIASED: bool> Decoder for Q4<BIASED> {
    const CODES: Codes = Codes::Nibbles;
    const BYTES: usize = 8 * if BIASED { 20 } else { 18 };

    decoder! {
        codes(simd, row, block) { simd.nibbles(load::<S, Self>(simd, row, block, Self::BYTES / 8 - 16)) }
        factors(self, simd, rows, _, block, _) { half_factors(simd, first_words::<S, Self>(simd, rows, block), BIASED, 8.0) }
    }
}

/// Q5_1 if `BIASED`, and else Q5_0. Four bytes before the nibbles hold each code's fifth bit.
#[derive(Clone, Copy)]
pub struct Q5<const BIASED: bool>;

impl<const BIASED: bool> Decoder for Q5<BIASED> {
    const CODES: Codes = Codes::Small;
    const BYTES: usize = 8 * if BIASED { 24 } else { 22 };

    decoder! {
        codes(simd, row, block) {
            let (start, front) = (Self::BYTES / 8 - 20, load::<S, Self>(simd, row, block, 0));
            let masks = simd.splat_quad(&[1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128]);
            let mut codes = simd.nibbles(load::<S, Self>(simd, row, block, start + 4));
            for half in 0..2 {
                let byte = (start + 2 * half) as u8;
                let bits = simd.look_up(front, simd.splat_quad(&bytemuck::cast([[byte; 8], [byte + 1; 8]])));
                codes[half] = simd.flag_where(codes[half], 16, bits, masks);
            }
            codes
        }
        factors(self, simd, rows, _, block, _) {
            // The codes need the same loads.
            let mut fronts = [simd.zero(); ROWS];
            for r in 0..ROWS {
                fronts[r] = load::<S, Self>(simd, rows[0][r], block, 0);
            }
            half_factors(simd, simd.transpose_quads(fronts)[0], BIASED, 16.0)
        }
    }
}

#[derive(Clone, Copy)]
pub struct Q8;

impl Decoder for Q8 {
    const CODES: Codes = Codes::Bytes;
    const BYTES: usize = 8 * 34;

    decoder! {
        codes(simd, row, block) { byte_codes(simd, row.add(block * 34 + 2), 34, true) }
        factors(self, simd, rows, _, block, _) {
            half_factors(simd, first_words::<S, Self>(simd, rows, block), false, byte_offset::<S>())
        }
    }
}

#[derive(Clone, Copy)]
pub struct Iq4Nl;

impl Decoder for Iq4Nl {
    const CODES: Codes = Codes::Bytes;
    const BYTES: usize = 8 * 18;

    decoder! {
        codes(simd, row, block) { iq4_codes(simd, load::<S, Self>(simd, row, block, 2)) }
        factors(self, simd, rows, _, block, _) {
            half_factors(simd, first_words::<S, Self>(simd, rows, block), false, byte_offset::<S>())
        }
    }
}

#[derive(Clone, Copy)]
pub struct Mxfp4;

impl Decoder for Mxfp4 {
    const CODES: Codes = Codes::Small;
    const BYTES: usize = 8 * 17;

    decoder! {
        codes(simd, row, block) { mxfp4_codes(simd, load::<S, Self>(simd, row, block, 1)) }
        factors(self, simd, rows, _, block, _) { mxfp4_factors(simd, first_words::<S, Self>(simd, rows, block)) }
    }
}
