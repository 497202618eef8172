//! NEON, with or without the dot product and the matrix product of bytes.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use siskin_model::Float;

use super::{Codes, MAX_LANES, PANELS, Simd};

/// `DOT` allows `sdot`, and `MATRIX` allows `smmla`.
#[derive(Clone, Copy, Debug)]
pub struct Neon<const DOT: bool, const MATRIX: bool>(());

/// An instruction that adds to a vector of sums, and has no stable intrinsic.
macro_rules! accumulate {
    ($extension:literal, $instruction:literal, $total:expr, $a:expr, $b:expr $(, $lane:ident)?) => {{
        let mut total: int8x16_t = $total;
        asm!(
            concat!(".arch_extension ", $extension),
            $instruction,
            inout(vreg) total, in(vreg) $a, in(vreg) $b, $(const $lane,)?
            options(pure, nomem, nostack, preserves_flags),
        );
        total
    }};
}

impl<const DOT: bool, const MATRIX: bool> Neon<DOT, MATRIX> {
    pub fn detect() -> Option<Self> {
        let present = is_aarch64_feature_detected!("neon")
            && (!DOT || is_aarch64_feature_detected!("dotprod"))
            && (!MATRIX || is_aarch64_feature_detected!("i8mm"));
        present.then_some(Self(()))
    }

    /// Multiplies every lane of the codes by one lane of the inputs.
    #[inline(always)]
    fn dot_lane<const LANE: i32>(
        self,
        total: int8x16_t,
        codes: int8x16_t,
        inputs: int8x16_t,
    ) -> int8x16_t {
        // SAFETY: `detect` found these instructions.
        unsafe {
            if DOT {
                accumulate!(
                    "dotprod",
                    "sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]",
                    total,
                    codes,
                    inputs,
                    LANE
                )
            } else {
                let lane = vdupq_laneq_s32::<LANE>(vreinterpretq_s32_s8(inputs));
                self.dot(Codes::Bytes, total, codes, vreinterpretq_s8_s32(lane))
            }
        }
    }

    /// Each of two inputs of eight bytes, times each of two rows of eight codes.
    #[inline(always)]
    fn dot_pairs(self, total: int8x16_t, inputs: int8x16_t, rows: int8x16_t) -> int8x16_t {
        assert!(MATRIX);
        // SAFETY: `detect` found this instruction.
        unsafe { accumulate!("i8mm", "smmla {:v}.4s, {:v}.16b, {:v}.16b", total, inputs, rows) }
    }

    operations! {
        fn zip_lanes(pair: [int8x16_t; 2]) -> [int8x16_t; 2] {
            let (a, b) = (vreinterpretq_s32_s8(pair[0]), vreinterpretq_s32_s8(pair[1]));
            [vreinterpretq_s8_s32(vzip1q_s32(a, b)), vreinterpretq_s8_s32(vzip2q_s32(a, b))]
        }
        fn zip_halves(pair: [int8x16_t; 2]) -> [int8x16_t; 2] {
            let (a, b) = (vreinterpretq_s64_s8(pair[0]), vreinterpretq_s64_s8(pair[1]));
            [vreinterpretq_s8_s64(vzip1q_s64(a, b)), vreinterpretq_s8_s64(vzip2q_s64(a, b))]
        }
        fn widen_halves(float: Float, words: uint16x4_t) -> float32x4_t {
            if float == Float::BF16 {
                return vreinterpretq_f32_u32(vshll_n_u16::<16>(words));
            }
            let floats;
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) words, options(pure, nomem, nostack));
            floats
        }
    }
}

impl<const DOT: bool, const MATRIX: bool> Simd for Neon<DOT, MATRIX> {
    const LANES: usize = 4;
    const ROOMY: bool = true;
    const SIGNED_BYTES: bool = true;

    type Floats = float32x4_t;
    type Bytes = int8x16_t;

    operations! {
        fn splat(value: f32) -> float32x4_t { vdupq_n_f32(value) }
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t { vaddq_f32(a, b) }
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmulq_f32(a, b) }
        fn mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t { vfmaq_f32(c, a, b) }
        fn sum(values: float32x4_t) -> f32 { vaddvq_f32(values) }
        @unsafe fn store(to: *mut f32, values: float32x4_t) { vst1q_f32(to, values) }
        @unsafe fn spread_blocks(from: *const f32) -> float32x4_t { vdupq_n_f32(from.read_unaligned()) }
        @unsafe fn store_quads(to: *mut u8, _stride: usize, values: float32x4_t) { vst1q_f32(to.cast(), values) }
        fn sum_quads(values: float32x4_t) -> [f32; 4] { bytemuck::cast(values) }

        fn zero() -> int8x16_t { vdupq_n_s8(0) }
        @unsafe fn load_bytes(from: *const u8) -> int8x16_t { vld1q_s8(from.cast()) }
        @unsafe fn store_bytes(to: *mut u8, bytes: int8x16_t) { vst1q_s8(to.cast(), bytes) }
        @unsafe fn splat_bytes(from: *const u8) -> int8x16_t {
            vreinterpretq_s8_s32(vdupq_n_s32(from.cast::<i32>().read_unaligned()))
        }
        @unsafe fn load_quads(from: *const u8, quads: [usize; 4]) -> int8x16_t { vld1q_s8(from.add(quads[0]).cast()) }
        @unsafe fn gather(rows: [*const u8; 4], start: usize, _quads: [usize; 4]) -> int8x16_t {
            bytemuck::cast(rows.map(|row| row.add(start).cast::<u32>().read_unaligned()))
        }
        fn splat_word(word: u32) -> int8x16_t { vreinterpretq_s8_u32(vdupq_n_u32(word)) }
        fn and(a: int8x16_t, b: int8x16_t) -> int8x16_t { vandq_s8(a, b) }
        fn or(a: int8x16_t, b: int8x16_t) -> int8x16_t { vorrq_s8(a, b) }
        fn xor(a: int8x16_t, b: int8x16_t) -> int8x16_t { veorq_s8(a, b) }
        fn shift_down(words: int8x16_t, counts: int8x16_t) -> int8x16_t {
            vreinterpretq_s8_u32(vshlq_u32(vreinterpretq_u32_s8(words), vnegq_s32(vreinterpretq_s32_s8(counts))))
        }
        fn shift_up(words: int8x16_t, count: u32) -> int8x16_t {
            vreinterpretq_s8_u32(vshlq_u32(vreinterpretq_u32_s8(words), vdupq_n_s32(count.cast_signed())))
        }
        fn look_up(table: int8x16_t, indices: int8x16_t) -> int8x16_t { vqtbl1q_s8(table, vreinterpretq_u8_s8(indices)) }
        fn flag_where(codes: int8x16_t, flag: u8, bytes: int8x16_t, masks: int8x16_t) -> int8x16_t {
            vorrq_s8(codes, vreinterpretq_s8_u8(vandq_u8(vtstq_s8(bytes, masks), vdupq_n_u8(flag))))
        }
        fn nibbles(bytes: int8x16_t) -> [int8x16_t; 2] {
            [vandq_s8(bytes, vdupq_n_s8(15)), vreinterpretq_s8_u8(vshrq_n_u8::<4>(vreinterpretq_u8_s8(bytes)))]
        }

        fn dot(_size: Codes, total: int8x16_t, codes: int8x16_t, inputs: int8x16_t) -> int8x16_t {
            if DOT {
                return accumulate!("dotprod", "sdot {:v}.4s, {:v}.16b, {:v}.16b", total, codes, inputs);
            }
            // A pair of products fits 16 bits, because no input is -128.
            let pairs = vpaddq_s16(vmull_s8(vget_low_s8(codes), vget_low_s8(inputs)), vmull_high_s8(codes, inputs));
            vreinterpretq_s8_s32(vpadalq_s16(vreinterpretq_s32_s8(total), pairs))
        }
        fn finish_dot(_size: Codes, total: int8x16_t) -> float32x4_t { vcvtq_f32_s32(vreinterpretq_s32_s8(total)) }
        fn fold_dots(_size: Codes, totals: [int8x16_t; 4]) -> float32x4_t {
            let [a, b, c, d] = bytemuck::cast(totals);
            vcvtq_f32_s32(vpaddq_s32(vpaddq_s32(a, b), vpaddq_s32(c, d)))
        }

        fn prefetch(address: *const u8) {
            asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
        }
    }

    #[inline(always)]
    unsafe fn load(self, float: Float, from: *const u8) -> float32x4_t {
        // SAFETY: the caller has four values there.
        unsafe {
            match float {
                Float::F32 => vreinterpretq_f32_u8(vld1q_u8(from)),
                _ => self.widen_halves(float, vreinterpret_u16_u8(vld1_u8(from))),
            }
        }
    }

    #[inline(always)]
    fn widen(self, float: Float, words: int8x16_t) -> float32x4_t {
        match float {
            Float::F32 => bytemuck::cast(words),
            // SAFETY: `detect` found NEON.
            _ => self.widen_halves(float, unsafe { vmovn_u32(bytemuck::cast(words)) }),
        }
    }

    #[inline(always)]
    fn transpose_quads(self, [a, b, c, d]: [int8x16_t; 4]) -> [int8x16_t; 4] {
        let (top, bottom) = (self.zip_lanes([a, b]), self.zip_lanes([c, d]));
        let ([a, b], [c, d]) =
            (self.zip_halves([top[0], bottom[0]]), self.zip_halves([top[1], bottom[1]]));
        [a, b, c, d]
    }

    #[inline(always)]
    fn transpose(self, rows: &mut [int8x16_t; MAX_LANES]) {
        [rows[0], rows[1], rows[2], rows[3]] =
            self.transpose_quads([rows[0], rows[1], rows[2], rows[3]]);
    }

    /// For `smmla`, eight codes of each of the first two rows, and then of the last two.
    #[inline(always)]
    fn arrange(self, steps: [int8x16_t; 2]) -> [int8x16_t; 2] {
        if MATRIX { self.zip_lanes(steps) } else { steps }
    }

    #[inline(always)]
    unsafe fn dot_block<const INPUTS: usize, const HALVES: usize>(
        self,
        _size: Codes,
        codes: *const u8,
        inputs: [*const u8; INPUTS],
    ) -> [[int8x16_t; PANELS]; INPUTS] {
        // SAFETY: the caller has these halves of the codes and of each input.
        let (codes, input) = unsafe {
            (
                |step: usize, panel: usize| {
                    self.load_bytes(codes.add(16 * (step * PANELS + panel)))
                },
                |at: usize, half: usize| self.load_bytes(inputs[at.min(INPUTS - 1)].add(16 * half)),
            )
        };
        let mut totals = [[self.zero(); PANELS]; INPUTS];
        if !MATRIX {
            for half in 0..HALVES {
                for (at, totals) in totals.iter_mut().enumerate() {
                    let input = input(at, half);
                    for (panel, total) in totals.iter_mut().enumerate() {
                        *total = self.dot_lane::<0>(*total, codes(4 * half, panel), input);
                        *total = self.dot_lane::<1>(*total, codes(4 * half + 1, panel), input);
                        *total = self.dot_lane::<2>(*total, codes(4 * half + 2, panel), input);
                        *total = self.dot_lane::<3>(*total, codes(4 * half + 3, panel), input);
                    }
                }
            }
            return totals;
        }
        // An odd input is paired with itself.
        for at in (0..INPUTS).step_by(2) {
            let mut squares = [[self.zero(); 2]; PANELS];
            for half in 0..HALVES {
                let eighths = self.zip_halves([input(at, half), input(at + 1, half)]);
                for step in 0..4 {
                    for (panel, squares) in squares.iter_mut().enumerate() {
                        let (square, rows) =
                            (&mut squares[step % 2], codes(4 * half + step, panel));
                        *square = self.dot_pairs(*square, eighths[step / 2], rows);
                    }
                }
            }
            for (panel, squares) in squares.into_iter().enumerate() {
                [totals[at][panel], totals[(at + 1).min(INPUTS - 1)][panel]] =
                    self.zip_halves(squares);
            }
        }
        totals
    }
}
