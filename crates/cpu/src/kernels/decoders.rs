//! One small decoder for each quantized format. The products share all the rest.

use siskin_model::{AFFINE_GROUP, Float};

use crate::operand::{BLOCK, Order};
use crate::simd::{Codes, Simd};

/// The rows whose scales are decoded together: one for each lane of a quad.
pub const ROWS: usize = 4;

/// For each plane, where each of some rows starts.
pub type Rows = [[*const u8; ROWS]; 3];

/// Gives each weight as `scale * code + bias`, a span at a time and a block to a quad.
///
/// Both methods need rows that have a span from `block` on, in planes that are padded as
/// [`Weights`](super::multiply::Weights) demands. A span begins a group or lies inside one.
pub trait Decoder: Copy {
    const CODES: Codes;
    const ORDER: Order = Order::Runs;
    /// The bytes that 256 weights take in the first plane.
    const BYTES: usize;
    /// Whether the scales have planes of their own.
    const PLANAR: bool = false;

    /// The two halves of each block of one row.
    unsafe fn codes<S: Simd>(simd: S, row: *const u8, block: usize) -> [S::Bytes; 2];

    /// The scales and the biases, with a row in each lane of a quad.
    unsafe fn factors<S: Simd>(self, simd: S, rows: Rows, block: usize) -> [S::Floats; 2];
}

/// Q8_0 if `WIDE`, and else Q4_0.
#[derive(Clone, Copy)]
pub struct Ggml<const WIDE: bool>;

impl<const WIDE: bool> Decoder for Ggml<WIDE> {
    const CODES: Codes = if WIDE { Codes::Bytes } else { Codes::Nibbles };
    const BYTES: usize = 8 * if WIDE { 34 } else { 18 };

    #[inline(always)]
    unsafe fn codes<S: Simd>(simd: S, row: *const u8, block: usize) -> [S::Bytes; 2] {
        let record = Self::BYTES / 8;
        // SAFETY: every load stays inside the span's blocks.
        unsafe {
            let codes = row.add(block * record + 2);
            match WIDE {
                true => byte_codes(simd, codes, record, true),
                false => simd.nibbles(simd.load_quads(codes, record)),
            }
        }
    }

    #[inline(always)]
    unsafe fn factors<S: Simd>(self, simd: S, rows: Rows, block: usize) -> [S::Floats; 2] {
        let offset = match (WIDE, S::SIGNED_BYTES) {
            (false, _) => -8.0,
            (true, false) => -128.0,
            (true, true) => 0.0,
        };
        let record = Self::BYTES / 8;
        // SAFETY: each block begins with its scale.
        let words =
            unsafe { simd.gather(rows[0], block * record, [0, record, 2 * record, 3 * record]) };
        let scales = simd.widen(Float::F16, words);
        [scales, simd.mul(scales, simd.splat(offset))]
    }
}

/// MLX affine, at eight bits if `WIDE` and else at four.
#[derive(Clone, Copy)]
pub struct Affine<const WIDE: bool>(pub Float);

impl<const WIDE: bool> Decoder for Affine<WIDE> {
    const CODES: Codes = if WIDE { Codes::Bytes } else { Codes::Nibbles };
    const ORDER: Order = if WIDE { Order::Runs } else { Order::Parities };
    const BYTES: usize = if WIDE { 256 } else { 128 };
    const PLANAR: bool = true;

    #[inline(always)]
    unsafe fn codes<S: Simd>(simd: S, row: *const u8, block: usize) -> [S::Bytes; 2] {
        // SAFETY: every load stays inside the span's codes.
        unsafe {
            let bytes = row.add(block * (Self::BYTES / 8));
            match WIDE {
                true => byte_codes(simd, bytes, Self::BYTES / 8, false),
                false => simd.nibbles(simd.load_bytes(bytes)),
            }
        }
    }

    #[inline(always)]
    unsafe fn factors<S: Simd>(self, simd: S, rows: Rows, block: usize) -> [S::Floats; 2] {
        let (float, size) = (self.0, self.0.bytes());
        let (start, quads) = (block / (AFFINE_GROUP / BLOCK) * size, [0, 0, size, size]);
        // SAFETY: the planes have the span's groups.
        let (scales, biases) =
            unsafe { (simd.gather(rows[1], start, quads), simd.gather(rows[2], start, quads)) };
        let (scales, biases) = (simd.widen(float, scales), simd.widen(float, biases));
        match WIDE && S::SIGNED_BYTES {
            true => [scales, simd.mul_add(scales, simd.splat(128.0), biases)],
            false => [scales, biases],
        }
    }
}

/// Loads blocks of 32 bytes, with the signedness that the dot product wants.
#[inline(always)]
unsafe fn byte_codes<S: Simd>(
    simd: S,
    from: *const u8,
    stride: usize,
    signed: bool,
) -> [S::Bytes; 2] {
    // SAFETY: the caller has a block at each stride.
    let [first, last] =
        unsafe { [simd.load_quads(from, stride), simd.load_quads(from.add(16), stride)] };
    match signed == S::SIGNED_BYTES {
        true => [first, last],
        false => [simd.flip_sign(first), simd.flip_sign(last)],
    }
}
