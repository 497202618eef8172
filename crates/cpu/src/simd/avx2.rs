//! AVX2 with FMA and F16C, with or without AVX-VNNI's dot product.

use std::arch::asm;
use std::arch::x86_64::*;

use siskin_model::Float;

use super::{Codes, Kernel, MAX_LANES, Simd};

#[derive(Clone, Copy, Debug)]
pub struct Avx2<const VNNI: bool>(());

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        present.then_some(Self(()))
    }
}

impl Avx2<false> {
    pub fn enter<K: Kernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<K: Kernel>(simd: Avx2<false>, kernel: K) -> K::Output {
            kernel.run(simd)
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(self, kernel) }
    }
}

impl Avx2<true> {
    pub fn enter<K: Kernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn enabled<K: Kernel>(simd: Avx2<true>, kernel: K) -> K::Output {
            kernel.run(simd)
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(self, kernel) }
    }
}

/// Keeps sums in the order written. The compiler would otherwise regroup those of a block, and
/// run out of registers.
#[target_feature(enable = "avx2")]
#[inline]
fn pin(mut sum: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

/// A load that takes no arithmetic unit. The compiler would turn blends of these into shuffles.
#[target_feature(enable = "avx2")]
#[inline]
unsafe fn broadcast(from: *const u8) -> __m256i {
    // SAFETY: the caller has four bytes there.
    pin(_mm256_set1_epi32(unsafe { from.cast::<i32>().read_unaligned() }))
}

#[inline(always)]
unsafe fn join_words([a, b, c, d, e, f, g, h, ..]: [*const u8; MAX_LANES]) -> __m256i {
    // SAFETY: the caller has AVX2, and four bytes at each place.
    unsafe {
        let low = _mm256_blend_epi32::<0x0c>(
            _mm256_blend_epi32::<0x02>(broadcast(a), broadcast(b)),
            _mm256_blend_epi32::<0x08>(broadcast(c), broadcast(d)),
        );
        let high = _mm256_blend_epi32::<0xc0>(
            _mm256_blend_epi32::<0x20>(broadcast(e), broadcast(f)),
            _mm256_blend_epi32::<0x80>(broadcast(g), broadcast(h)),
        );
        _mm256_blend_epi32::<0xf0>(low, high)
    }
}

#[inline(always)]
unsafe fn join_pairs([a, b, c, d, ..]: [*const u8; MAX_LANES]) -> __m256i {
    // SAFETY: the caller has AVX2, and eight bytes at each place.
    unsafe {
        let [a, b, c, d] = [a, b, c, d].map(
            #[inline(always)]
            |it| pin(_mm256_set1_epi64x(it.cast::<i64>().read_unaligned())),
        );
        _mm256_blend_epi32::<0xf0>(
            _mm256_blend_epi32::<0x0c>(a, b),
            _mm256_blend_epi32::<0xc0>(c, d),
        )
    }
}

#[target_feature(enable = "avx2")]
#[inline]
fn transpose_quads([a, b, c, d]: [__m256i; 4]) -> [__m256i; 4] {
    let low = [_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d)];
    let high = [_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d)];
    [
        _mm256_unpacklo_epi64(low[0], low[1]),
        _mm256_unpackhi_epi64(low[0], low[1]),
        _mm256_unpacklo_epi64(high[0], high[1]),
        _mm256_unpackhi_epi64(high[0], high[1]),
    ]
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    const LANES: usize = 8;
    const ROOMY: bool = false;
    const SIGNED_BYTES: bool = !VNNI;

    type Floats = __m256;
    type Bytes = __m256i;

    #[inline(always)]
    unsafe fn join<const BYTES: usize>(self, places: [*const u8; MAX_LANES]) -> __m256i {
        // SAFETY: `self` proves the instructions, and the caller has the places.
        unsafe { if BYTES == 4 { join_words(places) } else { join_pairs(places) } }
    }

    operations! {
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn sum(values: __m256) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps::<1>(values));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        @unsafe fn load(float: Float, from: *const u8) -> __m256 {
            match float {
                Float::F32 => _mm256_loadu_ps(from.cast()),
                Float::F16 => _mm256_cvtph_ps(_mm_loadu_si128(from.cast())),
                Float::BF16 => {
                    let words = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
                    _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words))
                }
            }
        }
        @unsafe fn store(to: *mut f32, values: __m256) { _mm256_storeu_ps(to, values) }

        @unsafe fn spread_blocks(from: *const f32) -> __m256 {
            _mm256_castsi256_ps(_mm256_blend_epi32::<0xf0>(broadcast(from.cast()), broadcast(from.add(1).cast())))
        }
        @unsafe fn store_quads(to: *mut u8, stride: usize, values: __m256) {
            _mm256_storeu2_m128(to.add(stride).cast(), to.cast(), values)
        }
        fn sum_quads(values: __m256) -> [f32; 4] {
            bytemuck::cast(_mm_add_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps::<1>(values)))
        }
        fn widen(float: Float, words: __m256i) -> __m256 {
            match float {
                Float::F32 => _mm256_castsi256_ps(words),
                Float::F16 => {
                    let halves = _mm256_and_si256(words, _mm256_set1_epi32(0xffff));
                    _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves)))
                }
                Float::BF16 => _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words)),
            }
        }

        fn zero() -> __m256i { _mm256_setzero_si256() }
        @unsafe fn load_bytes(from: *const u8) -> __m256i { _mm256_loadu_si256(from.cast()) }
        @unsafe fn store_bytes(to: *mut u8, bytes: __m256i) { _mm256_storeu_si256(to.cast(), bytes) }
        @unsafe fn splat_bytes(from: *const u8) -> __m256i { _mm256_set1_epi32(from.cast::<i32>().read_unaligned()) }
        @unsafe fn load_quads(from: *const u8, quads: [usize; 4]) -> __m256i {
            _mm256_loadu2_m128i(from.add(quads[1]).cast(), from.add(quads[0]).cast())
        }
        @unsafe fn gather(rows: [*const u8; 4], start: usize, quads: [usize; 4]) -> __m256i {
            let mut words = [_mm256_setzero_si256(); 2];
            for quad in 0..if quads[1] == 0 { 1 } else { 2 } {
                let at = start + quads[quad];
                let first = _mm256_blend_epi32::<0x22>(broadcast(rows[0].add(at)), broadcast(rows[1].add(at)));
                let last = _mm256_blend_epi32::<0x88>(broadcast(rows[2].add(at)), broadcast(rows[3].add(at)));
                words[quad] = _mm256_blend_epi32::<0xcc>(first, last);
            }
            if quads[1] == 0 { words[0] } else { _mm256_blend_epi32::<0xf0>(words[0], words[1]) }
        }
        fn splat_word(word: u32) -> __m256i { _mm256_set1_epi32(word.cast_signed()) }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn xor(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn shift_down(words: __m256i, counts: __m256i) -> __m256i { _mm256_srlv_epi32(words, counts) }
        fn shift_up(words: __m256i, count: u32) -> __m256i { _mm256_sllv_epi32(words, _mm256_set1_epi32(count.cast_signed())) }
        fn look_up(table: __m256i, indices: __m256i) -> __m256i { _mm256_shuffle_epi8(table, indices) }
        fn flag_where(codes: __m256i, flag: u8, bytes: __m256i, masks: __m256i) -> __m256i {
            let chosen = _mm256_cmpeq_epi8(_mm256_and_si256(bytes, masks), masks);
            _mm256_or_si256(codes, _mm256_and_si256(chosen, _mm256_set1_epi8(flag.cast_signed())))
        }
        fn transpose_quads(rows: [__m256i; 4]) -> [__m256i; 4] { transpose_quads(rows) }
        fn transpose(rows: &mut [__m256i; MAX_LANES]) {
            let [a, b] = [transpose_quads([rows[0], rows[1], rows[2], rows[3]]), transpose_quads([rows[4], rows[5], rows[6], rows[7]])];
            for at in 0..4 {
                rows[at] = _mm256_permute2x128_si256::<0x20>(a[at], b[at]);
                rows[at + 4] = _mm256_permute2x128_si256::<0x31>(a[at], b[at]);
            }
        }

        // Without VNNI, products come in pairs that saturate at 16 bits. Eight steps of 4-bit
        // codes stay below that. Larger codes do so for one step, those of 8 bits once their sign
        // is moved.
        fn dot(size: Codes, total: __m256i, codes: __m256i, inputs: __m256i) -> __m256i {
            if VNNI {
                _mm256_dpbusd_avx_epi32(total, codes, inputs)
            } else if size == Codes::Bytes {
                let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(inputs, codes));
                pin(_mm256_add_epi32(total, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))))
            } else if size == Codes::Small {
                pin(_mm256_add_epi32(total, _mm256_madd_epi16(_mm256_maddubs_epi16(codes, inputs), _mm256_set1_epi16(1))))
            } else {
                pin(_mm256_add_epi16(total, _mm256_maddubs_epi16(codes, inputs)))
            }
        }
        fn dot_pairs(total: __m256i, a: __m256i, b: __m256i) -> __m256i {
            if VNNI { _mm256_dpwssd_avx_epi32(total, a, b) } else { _mm256_add_epi32(total, _mm256_madd_epi16(a, b)) }
        }
        fn finish_dot(size: Codes, total: __m256i) -> __m256 {
            _mm256_cvtepi32_ps(if VNNI || size != Codes::Nibbles { total } else { _mm256_madd_epi16(total, _mm256_set1_epi16(1)) })
        }
        fn fold_dots(size: Codes, totals: [__m256i; 4]) -> __m256 {
            let ([a, b, c, d], ones) = (totals, _mm256_set1_epi16(1));
            _mm256_cvtepi32_ps(match size {
                // Sums of up to 16 small products fit in 16 bits.
                Codes::Nibbles if VNNI => {
                    let pairs = [_mm256_madd_epi16(_mm256_packs_epi32(a, b), ones), _mm256_madd_epi16(_mm256_packs_epi32(c, d), ones)];
                    _mm256_madd_epi16(_mm256_packs_epi32(pairs[0], pairs[1]), ones)
                }
                Codes::Nibbles => {
                    let first = _mm256_add_epi16(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
                    let last = _mm256_add_epi16(_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
                    _mm256_madd_epi16(_mm256_add_epi16(_mm256_unpacklo_epi64(first, last), _mm256_unpackhi_epi64(first, last)), ones)
                }
                _ => _mm256_hadd_epi32(_mm256_hadd_epi32(a, b), _mm256_hadd_epi32(c, d)),
            })
        }

        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}
