//! Reads memory and does nothing with it, to measure the limit of the other kernels.

use crate::simd::{Isa, Kernel, Simd};

const PAGE: usize = 4096;

pub fn scan(isa: Isa, bytes: &[u8]) {
    std::hint::black_box(isa.run(Scan(bytes)));
}

struct Scan<'a>(&'a [u8]);

impl Kernel for Scan<'_> {
    type Output = u8;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> u8 {
        let mut total = 0;
        // Several streams keep more requests in flight than one.
        for pages in self.0.as_chunks::<{ 4 * PAGE }>().0 {
            for line in (0..PAGE).step_by(64) {
                for page in 0..4 {
                    simd.prefetch(pages.as_ptr().wrapping_add((4 + page) * PAGE + line));
                    total ^= pages[page * PAGE + line];
                }
            }
        }
        total
    }
}
