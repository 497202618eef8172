//! AVX-512 with VNNI.

use std::arch::x86_64::*;

use siskin_model::Float;

use super::avx2::Avx2;
use super::{Kernel, MAX_LANES, Simd};

#[derive(Clone, Copy, Debug)]
pub struct Avx512(Avx2<false>);

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        Avx2::detect().filter(|_| present).map(Self)
    }

    pub fn narrow(self) -> Avx2<false> {
        self.0
    }

    pub fn enter<K: Kernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
        fn enabled<K: Kernel>(simd: Avx512, kernel: K) -> K::Output {
            kernel.run(simd)
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(self, kernel) }
    }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const ROOMY: bool = true;
    const SIGNED_BYTES: bool = false;

    type Floats = __m512;
    type Bytes = __m512i;

    operations! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn sum(values: __m512) -> f32 { _mm512_reduce_add_ps(values) }
        fn to_bits(values: __m512) -> __m512i { _mm512_castps_si512(values) }
        @unsafe fn load(float: Float, from: *const u8) -> __m512 {
            match float {
                Float::F32 => _mm512_loadu_ps(from.cast()),
                Float::F16 => _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())),
                Float::BF16 => {
                    let words = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
                    _mm512_castsi512_ps(_mm512_slli_epi32::<16>(words))
                }
            }
        }
        @unsafe fn store(to: *mut f32, values: __m512) { _mm512_storeu_ps(to, values) }

        @unsafe fn spread_blocks(from: *const f32) -> __m512 {
            let quads = _mm512_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3);
            _mm512_permutevar_ps(_mm512_broadcast_f32x4(_mm_loadu_ps(from)), quads)
        }
        @unsafe fn spread_groups(float: Float, from: *const u8) -> __m512 {
            let word = from.cast::<i32>().read_unaligned();
            match float {
                Float::F32 => {
                    let second = _mm512_set1_epi32(from.cast::<i32>().add(1).read_unaligned());
                    _mm512_castsi512_ps(_mm512_mask_blend_epi32(0xff00, _mm512_set1_epi32(word), second))
                }
                Float::F16 => {
                    let bytes = _mm256_setr_m128i(_mm_set1_epi16(0x0100), _mm_set1_epi16(0x0302));
                    _mm512_cvtph_ps(_mm256_shuffle_epi8(_mm256_set1_epi32(word), bytes))
                }
                Float::BF16 => {
                    let (first, second) = (_mm512_set1_epi32(0x0100_8080), _mm512_set1_epi32(0x0302_8080));
                    let bytes = _mm512_mask_blend_epi32(0xff00, first, second);
                    _mm512_castsi512_ps(_mm512_shuffle_epi8(_mm512_set1_epi32(word), bytes))
                }
            }
        }
        @unsafe fn spread_halves(from: *const u8, record: usize) -> __m512 {
            let step = 0x0001_0001_0001_0001 * (record / 2) as i64;
            let words = _mm512_setr_epi64(0, step, 2 * step, 3 * step, 0, 0, 0, 0);
            let first = _mm512_loadu_si512(from.cast());
            let halves = match 4 * record >= 128 {
                true => _mm512_permutex2var_epi16(first, words, _mm512_loadu_si512(from.add(64).cast())),
                false => _mm512_permutexvar_epi16(words, first),
            };
            _mm512_cvtph_ps(_mm512_castsi512_si256(halves))
        }

        fn zero() -> __m512i { _mm512_setzero_si512() }
        @unsafe fn load_bytes(from: *const u8) -> __m512i { _mm512_loadu_si512(from.cast()) }
        @unsafe fn store_bytes(to: *mut u8, bytes: __m512i) { _mm512_storeu_si512(to.cast(), bytes) }
        @unsafe fn splat_bytes(from: *const u8) -> __m512i { _mm512_set1_epi32(from.cast::<i32>().read_unaligned()) }
        @unsafe fn load_quads(from: *const u8, stride: usize) -> __m512i {
            let low = _mm256_loadu2_m128i(from.add(stride).cast(), from.cast());
            let high = _mm256_loadu2_m128i(from.add(3 * stride).cast(), from.add(2 * stride).cast());
            _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high)
        }
        fn nibbles(bytes: __m512i) -> [__m512i; 2] {
            let mask = _mm512_set1_epi8(15);
            [_mm512_and_si512(bytes, mask), _mm512_and_si512(_mm512_srli_epi16::<4>(bytes), mask)]
        }
        fn flip_sign(bytes: __m512i) -> __m512i { _mm512_xor_si512(bytes, _mm512_set1_epi8(-128)) }
        fn transpose(rows: &mut [__m512i; MAX_LANES]) {
            let mut quads = [_mm512_setzero_si512(); 16];
            for at in [0, 4, 8, 12] {
                let low = [_mm512_unpacklo_epi32(rows[at], rows[at + 1]), _mm512_unpacklo_epi32(rows[at + 2], rows[at + 3])];
                let high = [_mm512_unpackhi_epi32(rows[at], rows[at + 1]), _mm512_unpackhi_epi32(rows[at + 2], rows[at + 3])];
                quads[at] = _mm512_unpacklo_epi64(low[0], low[1]);
                quads[at + 1] = _mm512_unpackhi_epi64(low[0], low[1]);
                quads[at + 2] = _mm512_unpacklo_epi64(high[0], high[1]);
                quads[at + 3] = _mm512_unpackhi_epi64(high[0], high[1]);
            }
            for at in 0..4 {
                let even = [_mm512_shuffle_i32x4::<0x88>(quads[at], quads[at + 4]), _mm512_shuffle_i32x4::<0x88>(quads[at + 8], quads[at + 12])];
                let odd = [_mm512_shuffle_i32x4::<0xdd>(quads[at], quads[at + 4]), _mm512_shuffle_i32x4::<0xdd>(quads[at + 8], quads[at + 12])];
                rows[at] = _mm512_shuffle_i32x4::<0x88>(even[0], even[1]);
                rows[at + 4] = _mm512_shuffle_i32x4::<0x88>(odd[0], odd[1]);
                rows[at + 8] = _mm512_shuffle_i32x4::<0xdd>(even[0], even[1]);
                rows[at + 12] = _mm512_shuffle_i32x4::<0xdd>(odd[0], odd[1]);
            }
        }

        fn dot(_wide: bool, total: __m512i, codes: __m512i, inputs: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(total, codes, inputs)
        }
        fn finish_dot(_wide: bool, total: __m512i) -> __m512 { _mm512_cvtepi32_ps(total) }

        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}
