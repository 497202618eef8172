//! AVX-512 with VNNI.

use std::arch::x86_64::*;

use siskin_model::Float;

use super::avx2::Avx2;
use super::{Codes, Kernel, MAX_LANES, Simd};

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

#[target_feature(enable = "avx512f")]
#[inline]
fn transpose_quads([a, b, c, d]: [__m512i; 4]) -> [__m512i; 4] {
    let low = [_mm512_unpacklo_epi32(a, b), _mm512_unpacklo_epi32(c, d)];
    let high = [_mm512_unpackhi_epi32(a, b), _mm512_unpackhi_epi32(c, d)];
    [
        _mm512_unpacklo_epi64(low[0], low[1]),
        _mm512_unpackhi_epi64(low[0], low[1]),
        _mm512_unpacklo_epi64(high[0], high[1]),
        _mm512_unpackhi_epi64(high[0], high[1]),
    ]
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
        @unsafe fn store_quads(to: *mut u8, stride: usize, values: __m512) {
            _mm_storeu_ps(to.cast(), _mm512_castps512_ps128(values));
            _mm_storeu_ps(to.add(stride).cast(), _mm512_extractf32x4_ps::<1>(values));
            _mm_storeu_ps(to.add(2 * stride).cast(), _mm512_extractf32x4_ps::<2>(values));
            _mm_storeu_ps(to.add(3 * stride).cast(), _mm512_extractf32x4_ps::<3>(values));
        }
        fn sum_quads(values: __m512) -> [f32; 4] {
            let two = _mm_add_ps(_mm512_castps512_ps128(values), _mm512_extractf32x4_ps::<1>(values));
            let three = _mm_add_ps(two, _mm512_extractf32x4_ps::<2>(values));
            bytemuck::cast(_mm_add_ps(three, _mm512_extractf32x4_ps::<3>(values)))
        }
        fn widen(float: Float, words: __m512i) -> __m512 {
            match float {
                Float::F32 => _mm512_castsi512_ps(words),
                Float::F16 => _mm512_cvtph_ps(_mm512_cvtepi32_epi16(words)),
                Float::BF16 => _mm512_castsi512_ps(_mm512_slli_epi32::<16>(words)),
            }
        }

        fn zero() -> __m512i { _mm512_setzero_si512() }
        @unsafe fn load_bytes(from: *const u8) -> __m512i { _mm512_loadu_si512(from.cast()) }
        @unsafe fn store_bytes(to: *mut u8, bytes: __m512i) { _mm512_storeu_si512(to.cast(), bytes) }
        @unsafe fn splat_bytes(from: *const u8) -> __m512i { _mm512_set1_epi32(from.cast::<i32>().read_unaligned()) }
        @unsafe fn load_quads(from: *const u8, quads: [usize; 4]) -> __m512i {
            let [a, b, c, d] = quads.map(#[inline(always)] |at| from.add(at).cast::<__m128i>());
            if a == b && c == d {
                let first = _mm512_broadcast_i32x4(_mm_loadu_si128(a));
                if a == c { first } else { _mm512_mask_broadcast_i32x4(first, 0xff00, _mm_loadu_si128(c)) }
            } else if a == c && b == d {
                _mm512_mask_broadcast_i32x4(_mm512_broadcast_i32x4(_mm_loadu_si128(a)), 0xf0f0, _mm_loadu_si128(b))
            } else {
                _mm512_inserti64x4::<1>(_mm512_castsi256_si512(_mm256_loadu2_m128i(b, a)), _mm256_loadu2_m128i(d, c))
            }
        }
        @unsafe fn gather(rows: [*const u8; 4], start: usize, quads: [usize; 4]) -> __m512i {
            let mut words = _mm512_setzero_si512();
            let near = quads[3] <= 60 && (quads[1] | quads[2] | quads[3]).is_multiple_of(2);
            let [a, b, c, d] = quads.map(#[inline(always)] |at| (at / 2 * 0x1_0001 + 0x1_0000) as i32);
            let places = _mm512_setr_epi32(a, a, a, a, b, b, b, b, c, c, c, c, d, d, d, d);
            for (lane, row) in rows.into_iter().enumerate() {
                let from = row.add(start);
                if quads[3] == 0 {
                    words = _mm512_mask_set1_epi32(words, 0x1111 << lane, from.cast::<i32>().read_unaligned());
                } else if near {
                    words = _mm512_mask_permutexvar_epi16(words, 0x0303_0303 << (2 * lane), places, _mm512_loadu_si512(from.cast()));
                } else {
                    for (quad, at) in quads.into_iter().enumerate() {
                        words = _mm512_mask_set1_epi32(words, 1 << (4 * quad + lane), from.add(at).cast::<i32>().read_unaligned());
                    }
                }
            }
            words
        }
        fn splat_word(word: u32) -> __m512i { _mm512_set1_epi32(word.cast_signed()) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn shift_down(words: __m512i, counts: __m512i) -> __m512i { _mm512_srlv_epi32(words, counts) }
        fn shift_up(words: __m512i, count: u32) -> __m512i { _mm512_sllv_epi32(words, _mm512_set1_epi32(count.cast_signed())) }
        fn look_up(table: __m512i, indices: __m512i) -> __m512i { _mm512_shuffle_epi8(table, indices) }
        fn flag_where(codes: __m512i, flag: u8, bytes: __m512i, masks: __m512i) -> __m512i {
            _mm512_mask_add_epi8(codes, _mm512_test_epi8_mask(bytes, masks), codes, _mm512_set1_epi8(flag.cast_signed()))
        }
        fn transpose_quads(rows: [__m512i; 4]) -> [__m512i; 4] { transpose_quads(rows) }
        fn transpose(rows: &mut [__m512i; MAX_LANES]) {
            let mut quads = [_mm512_setzero_si512(); 16];
            for at in [0, 4, 8, 12] {
                [quads[at], quads[at + 1], quads[at + 2], quads[at + 3]] = transpose_quads([rows[at], rows[at + 1], rows[at + 2], rows[at + 3]]);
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

        fn dot(_size: Codes, total: __m512i, codes: __m512i, inputs: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(total, codes, inputs)
        }
        fn dot_pairs(total: __m512i, a: __m512i, b: __m512i) -> __m512i { _mm512_dpwssd_epi32(total, a, b) }
        fn finish_dot(_size: Codes, total: __m512i) -> __m512 { _mm512_cvtepi32_ps(total) }
        fn fold_dots(size: Codes, totals: [__m512i; 4]) -> __m512 {
            let ([a, b, c, d], ones) = (totals, _mm512_set1_epi16(1));
            _mm512_cvtepi32_ps(if size == Codes::Nibbles {
                // Sums of up to 16 small products fit in 16 bits.
                let pairs = [_mm512_madd_epi16(_mm512_packs_epi32(a, b), ones), _mm512_madd_epi16(_mm512_packs_epi32(c, d), ones)];
                _mm512_madd_epi16(_mm512_packs_epi32(pairs[0], pairs[1]), ones)
            } else {
                let first = _mm512_add_epi32(_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
                let last = _mm512_add_epi32(_mm512_unpacklo_epi32(c, d), _mm512_unpackhi_epi32(c, d));
                _mm512_add_epi32(_mm512_unpacklo_epi64(first, last), _mm512_unpackhi_epi64(first, last))
            })
        }

        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}
