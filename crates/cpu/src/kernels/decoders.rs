//! One small decoder for each quantized format. The products share all the rest.

use siskin_model::{AFFINE_GROUP, Float, GGML_BLOCK};

use crate::operand::Order;
use crate::simd::Simd;

/// [`Simd::SPAN`] weights of one row, a block to a quad: `scale * (code + offset) + bias`.
pub struct Span<S: Simd> {
    /// The two halves of each block, in the decoder's [`Order`].
    pub codes: [S::Bytes; 2],
    pub scales: S::Floats,
    pub biases: S::Floats,
}

pub trait Decoder: Copy {
    /// Whether codes have eight bits, and not four.
    const WIDE: bool;
    const BIASED: bool;
    const ORDER: Order;
    /// Of the first plane, for each 32 weights.
    const BLOCK_BYTES: usize;

    fn offset<S: Simd>() -> f32;

    /// # Safety
    /// `row` points at a row's start in each plane, and the row has a span from `column` on.
    /// For a span of more than a group, `column` begins one.
    unsafe fn decode<S: Simd>(simd: S, row: [*const u8; 3], column: usize) -> Span<S>;
}

/// Q8_0 if `WIDE`, and else Q4_0.
#[derive(Clone, Copy)]
pub struct Ggml<const WIDE: bool>;

impl<const WIDE: bool> Decoder for Ggml<WIDE> {
    const WIDE: bool = WIDE;
    const BIASED: bool = false;
    const ORDER: Order = Order::Runs;
    const BLOCK_BYTES: usize = if WIDE { 34 } else { 18 };

    #[inline(always)]
    fn offset<S: Simd>() -> f32 {
        match (WIDE, S::SIGNED_BYTES) {
            (false, _) => -8.0,
            (true, false) => -128.0,
            (true, true) => 0.0,
        }
    }

    #[inline(always)]
    unsafe fn decode<S: Simd>(simd: S, row: [*const u8; 3], column: usize) -> Span<S> {
        // SAFETY: every load stays inside the span's blocks.
        unsafe {
            let blocks = row[0].add(column / GGML_BLOCK * Self::BLOCK_BYTES);
            let codes = match WIDE {
                true => byte_codes(simd, blocks.add(2), Self::BLOCK_BYTES, true),
                false => simd.nibbles(simd.load_quads(blocks.add(2), Self::BLOCK_BYTES)),
            };
            let scales = simd.spread_halves(blocks, Self::BLOCK_BYTES);
            Span { codes, scales, biases: simd.splat(0.0) }
        }
    }
}

/// MLX affine, at eight bits if `WIDE` and else at four. `SCALES` is a [`Float`] as a number.
#[derive(Clone, Copy)]
pub struct Affine<const WIDE: bool, const SCALES: usize>;

impl<const WIDE: bool, const SCALES: usize> Decoder for Affine<WIDE, SCALES> {
    const WIDE: bool = WIDE;
    const BIASED: bool = true;
    const ORDER: Order = if WIDE { Order::Runs } else { Order::Parities };
    const BLOCK_BYTES: usize = if WIDE { 32 } else { 16 };

    #[inline(always)]
    fn offset<S: Simd>() -> f32 {
        if WIDE && S::SIGNED_BYTES { 128.0 } else { 0.0 }
    }

    #[inline(always)]
    unsafe fn decode<S: Simd>(simd: S, row: [*const u8; 3], column: usize) -> Span<S> {
        let float = Float::ALL[SCALES];
        let group = column / AFFINE_GROUP * float.bytes();
        // SAFETY: every load stays inside the span's codes and groups.
        unsafe {
            let bytes = row[0].add(column / 32 * Self::BLOCK_BYTES);
            let codes = match WIDE {
                true => byte_codes(simd, bytes, Self::BLOCK_BYTES, false),
                false => simd.nibbles(simd.load_bytes(bytes)),
            };
            let scales = simd.spread_groups(float, row[1].add(group));
            Span { codes, scales, biases: simd.spread_groups(float, row[2].add(group)) }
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
