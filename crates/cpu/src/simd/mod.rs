//! The vector operations that kernels are written in, and the choice among their implementations.
//!
//! A vector is a row of *quads* of 128 bits. Quantized kernels give each quad one block of 32
//! values, so the same code serves every width.

/// Implements methods of [`Simd`] whose bodies are intrinsics.
macro_rules! operations {
    ($($(@$unsafety:ident)? fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        $($unsafety)? fn $name(self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: `self` exists only on a CPU that has these instructions, and the callers
            // of unsafe methods vouch for their pointers.
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use siskin_model::Float;

/// The most lanes that a vector has.
pub const MAX_LANES: usize = 16;
/// The vectors of rows that [`Simd::dot_block`] takes side by side.
pub const PANELS: usize = 2;

/// How large a format's codes can be, which decides how narrow their sums may be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Codes {
    /// Below 16.
    Nibbles,
    /// Below 128.
    Small,
    /// Of eight bits, signed if [`Simd::SIGNED_BYTES`].
    Bytes,
}

impl Codes {
    /// Indexed by `codes as usize`.
    pub const ALL: [Self; 3] = [Self::Nibbles, Self::Small, Self::Bytes];
}

/// Proof that the CPU has an instruction set. Unsafe methods need only that their pointer is
/// valid for the bytes that they describe; none needs alignment.
pub trait Simd: Copy {
    /// Lanes of 32 bits.
    const LANES: usize;
    /// The values that two vectors of byte codes cover.
    const SPAN: usize = 8 * Self::LANES;
    /// Whether there are 32 vector registers, and not 16.
    const ROOMY: bool;
    /// Whether [`Self::dot`] takes codes of eight bits as signed.
    const SIGNED_BYTES: bool;

    type Floats: Copy;
    type Bytes: Copy;

    fn splat(self, value: f32) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    fn sum(self, values: Self::Floats) -> f32;
    unsafe fn load(self, float: Float, from: *const u8) -> Self::Floats;
    unsafe fn store(self, to: *mut f32, values: Self::Floats);

    /// Fills quad `q` with `from[q]`.
    unsafe fn spread_blocks(self, from: *const f32) -> Self::Floats;
    /// Stores quad `q` at `to + q * stride`.
    unsafe fn store_quads(self, to: *mut u8, stride: usize, values: Self::Floats);
    /// Adds the quads together, from the first to the last.
    fn sum_quads(self, values: Self::Floats) -> [f32; 4];
    /// The float in the low bytes of each lane.
    fn widen(self, float: Float, words: Self::Bytes) -> Self::Floats;

    fn zero(self) -> Self::Bytes;
    unsafe fn load_bytes(self, from: *const u8) -> Self::Bytes;
    unsafe fn store_bytes(self, to: *mut u8, bytes: Self::Bytes);
    /// Fills every lane with the same four bytes.
    unsafe fn splat_bytes(self, from: *const u8) -> Self::Bytes;
    /// Loads quad `q` from `from + quads[q]`.
    unsafe fn load_quads(self, from: *const u8, quads: [usize; 4]) -> Self::Bytes;
    /// Fills lane `r` of quad `q` from `rows[r] + start + quads[q]`. `quads` rises from zero,
    /// and 64 bytes may be read from each place.
    unsafe fn gather(self, rows: [*const u8; 4], start: usize, quads: [usize; 4]) -> Self::Bytes;
    fn splat_word(self, word: u32) -> Self::Bytes;
    fn and(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes;
    fn or(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes;
    fn xor(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes;
    /// Shifts each lane by its own count.
    fn shift_down(self, words: Self::Bytes, counts: Self::Bytes) -> Self::Bytes;
    fn shift_up(self, words: Self::Bytes, count: u32) -> Self::Bytes;
    /// Replaces each index, which is below 16, by that byte of the table's own quad.
    fn look_up(self, table: Self::Bytes, indices: Self::Bytes) -> Self::Bytes;
    /// Sets the `flag`, which they lack, in those codes whose byte has the one bit of its `mask`.
    fn flag_where(
        self,
        codes: Self::Bytes,
        flag: u8,
        bytes: Self::Bytes,
        masks: Self::Bytes,
    ) -> Self::Bytes;
    /// Transposes the lanes of each quad across four vectors.
    fn transpose_quads(self, rows: [Self::Bytes; 4]) -> [Self::Bytes; 4];
    /// Transposes the lanes of the first [`Self::LANES`] vectors.
    fn transpose(self, rows: &mut [Self::Bytes; MAX_LANES]);

    /// Repeats 16 bytes in every quad.
    #[inline(always)]
    fn splat_quad(self, quad: &[u8; 16]) -> Self::Bytes {
        // SAFETY: the quad is there.
        unsafe { self.load_quads(quad.as_ptr(), [0; 4]) }
    }

    /// Fills a vector with `BYTES`, which are 4 or 8, from each of the first places.
    #[inline(always)]
    unsafe fn join<const BYTES: usize>(self, places: [*const u8; MAX_LANES]) -> Self::Bytes {
        let mut bytes = [0; 4 * MAX_LANES];
        // SAFETY: the caller has the places, and the array is as long as the longest vector.
        unsafe {
            for at in 0..4 * Self::LANES / BYTES {
                bytes[BYTES * at..][..BYTES]
                    .copy_from_slice(&places[at].cast::<[u8; BYTES]>().read());
            }
            self.load_bytes(bytes.as_ptr())
        }
    }

    /// `words >> shift & mask`, in each lane.
    #[inline(always)]
    fn field(self, words: Self::Bytes, shift: u32, mask: u32) -> Self::Bytes {
        self.and(self.shift_down(words, self.splat_word(shift)), self.splat_word(mask))
    }

    /// The low and the high halves of each byte.
    #[inline(always)]
    fn nibbles(self, bytes: Self::Bytes) -> [Self::Bytes; 2] {
        [self.field(bytes, 0, 0x0f0f_0f0f), self.field(bytes, 4, 0x0f0f_0f0f)]
    }

    /// Converts between signed bytes and the same plus 128.
    #[inline(always)]
    fn flip_sign(self, bytes: Self::Bytes) -> Self::Bytes {
        self.xor(bytes, self.splat_word(0x8080_8080))
    }

    /// The integer in each lane.
    #[inline(always)]
    fn to_floats(self, words: Self::Bytes) -> Self::Floats {
        self.finish_dot(Codes::Bytes, words)
    }

    /// Adds to each lane the products of its four codes with four signed inputs. A total may
    /// take up to eight such steps.
    fn dot(
        self,
        size: Codes,
        total: Self::Bytes,
        codes: Self::Bytes,
        inputs: Self::Bytes,
    ) -> Self::Bytes;
    fn finish_dot(self, size: Codes, total: Self::Bytes) -> Self::Floats;
    /// Puts the sum of a quad of `totals[r]`, which took two steps at most, in that quad's lane `r`.
    fn fold_dots(self, size: Codes, totals: [Self::Bytes; 4]) -> Self::Floats;

    /// Adds to each lane the products of its two signed 16-bit integers in `a` and in `b`.
    #[inline(always)]
    fn dot_pairs(self, total: Self::Bytes, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes {
        let (mut totals, mut pairs) = ([0i32; MAX_LANES], [[[0i16; 2]; MAX_LANES]; 2]);
        // SAFETY: each array is as long as the longest vector.
        unsafe {
            self.store_bytes(totals.as_mut_ptr().cast(), total);
            self.store_bytes(pairs[0].as_mut_ptr().cast(), a);
            self.store_bytes(pairs[1].as_mut_ptr().cast(), b);
            for ((total, a), b) in totals.iter_mut().zip(pairs[0]).zip(pairs[1]) {
                *total += i32::from(a[0]) * i32::from(b[0]) + i32::from(a[1]) * i32::from(b[1]);
            }
            self.load_bytes(totals.as_ptr().cast())
        }
    }

    /// Puts two consecutive steps of four codes a lane as [`Self::dot_block`] wants them.
    #[inline(always)]
    fn arrange(self, steps: [Self::Bytes; 2]) -> [Self::Bytes; 2] {
        steps
    }

    /// Multiplies a block of codes in every lane of each panel, or half a block, by each input.
    /// For each half, `codes` has four arranged steps of a vector for each panel, and an input has
    /// 16 bytes.
    #[inline(always)]
    unsafe fn dot_block<const INPUTS: usize, const HALVES: usize>(
        self,
        size: Codes,
        codes: *const u8,
        inputs: [*const u8; INPUTS],
    ) -> [[Self::Bytes; PANELS]; INPUTS] {
        let mut totals = [[self.zero(); PANELS]; INPUTS];
        // Written out, because the compiler does not unroll a loop of this size.
        macro_rules! steps {
            ($($step:literal)*) => {$(
                for (totals, input) in totals.iter_mut().zip(&inputs) {
                    let values = self.splat_bytes(input.add(4 * $step));
                    for (panel, total) in totals.iter_mut().enumerate() {
                        let codes = codes.add(($step * PANELS + panel) * 4 * Self::LANES);
                        *total = self.dot(size, *total, self.load_bytes(codes), values);
                    }
                }
            )*};
        }
        // SAFETY: the caller has these steps and inputs.
        unsafe {
            steps!(0 1 2 3);
            if HALVES == 2 {
                steps!(4 5 6 7);
            }
        }
        totals
    }

    /// A hint, which is safe at any address.
    fn prefetch(self, address: *const u8);
}

/// Work that is compiled once for each instruction set. `run` and all that it calls must be
/// `#[inline(always)]`, or they are compiled for the baseline CPU.
pub trait Kernel {
    type Output;

    fn run<S: Simd>(self, simd: S) -> Self::Output;
}

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub struct Isa(Kind);

#[derive(Clone, Copy, Debug)]
enum Kind {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2<false>),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(avx2::Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),

    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon<false, false>),
    #[cfg(target_arch = "aarch64")]
    NeonDot(neon::Neon<true, false>),
    #[cfg(target_arch = "aarch64")]
    NeonMatrix(neon::Neon<true, true>),
}

impl Isa {
    /// Fastest first.
    pub fn available() -> Vec<Self> {
        let kinds = [
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Kind::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Kind::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Kind::Avx2),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Kind::NeonMatrix),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Kind::NeonDot),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Kind::Neon),
            Some(Kind::Portable),
        ];
        kinds.into_iter().flatten().map(Self).collect()
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            Kind::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Kind::AvxVnni(_) => "avx-vnni",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512(_) => "avx512-vnni",

            #[cfg(target_arch = "aarch64")]
            Kind::Neon(_) => "neon",
            #[cfg(target_arch = "aarch64")]
            Kind::NeonDot(_) => "neon-dotprod",
            #[cfg(target_arch = "aarch64")]
            Kind::NeonMatrix(_) => "neon-i8mm",
        }
    }

    /// Whether [`Simd::dot_pairs`] is faster than two multiplications of floats.
    pub(crate) fn has_fast_pairs(self) -> bool {
        cfg!(target_arch = "x86_64") && !matches!(self.0, Kind::Portable)
    }

    /// This set, or a narrower one if the shape of the work does not suit its lanes.
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
    pub(crate) fn narrowed(self, suits: impl Fn(usize) -> bool) -> Self {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512(wide) if !suits(16) => Self(Kind::Avx2(wide.narrow())).narrowed(suits),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(_) | Kind::AvxVnni(_) if !suits(8) => Self(Kind::Portable),
            _ => self,
        }
    }

    pub(crate) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        match self.0 {
            Kind::Portable => kernel.run(portable::Portable),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(simd) => simd.enter(kernel),
            #[cfg(target_arch = "x86_64")]
            Kind::AvxVnni(simd) => simd.enter(kernel),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512(simd) => simd.enter(kernel),
            #[cfg(target_arch = "aarch64")]
            Kind::Neon(simd) => kernel.run(simd),
            #[cfg(target_arch = "aarch64")]
            Kind::NeonDot(simd) => kernel.run(simd),
            #[cfg(target_arch = "aarch64")]
            Kind::NeonMatrix(simd) => kernel.run(simd),
        }
    }

    /// Lets the compiler vectorize plain loops with this set. Mark the closure `#[inline(always)]`.
    pub(crate) fn vectorize<T>(self, loops: impl FnOnce() -> T) -> T {
        struct Plain<F>(F);
        impl<T, F: FnOnce() -> T> Kernel for Plain<F> {
            type Output = T;

            #[inline(always)]
            fn run<S: Simd>(self, _: S) -> T {
                self.0()
            }
        }
        self.run(Plain(loops))
    }
}
