//! Reads memory and does nothing with it, to measure the limit of the other kernels.

use crate::simd::{Isa, Kernel, Simd};

pub fn scan(isa: Isa, bytes: &[u8]) {
    std::hint::black_box(isa.run(Scan(bytes)));
}

struct Scan<'a>(&'a [u8]);

impl Kernel for Scan<'_> {
    type Output = u8;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> u8 {
        let mut total = 0;
        for line in self.0.as_chunks::<64>().0 {
            simd.prefetch(line.as_ptr().wrapping_add(4096));
            total ^= line[0];
        }
        total
    }
}
