//! Kernels, written once over [`Simd`](crate::simd::Simd) and offered as safe functions.

// Loops over small constant ranges unroll into registers; iterator adapters may not be inlined.
#![allow(clippy::needless_range_loop)]

pub mod attend;
mod decoders;
mod float;
mod float_gemm;
pub mod gather;
mod gemm;
mod gemv;
pub mod lanes;
pub mod matmul;
pub mod q16;
mod q16_gemm;
pub mod q8;
pub mod recur;
pub mod rowwise;
pub mod scan;
mod summation;
pub mod task;
#[cfg(test)]
mod tests;
