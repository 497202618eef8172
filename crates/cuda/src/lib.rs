//! The GPU back end's kernels for NVIDIA cards, from Turing on.
//!
//! The driver is loaded at run time and compiles the embedded PTX, so nothing else of CUDA is
//! needed, and the program starts without it. `scripts/make_ptx.py` makes the PTX from `kernels/`.

#![allow(unsafe_code, reason = "the driver's interface is C")]

mod card;
mod device;
mod driver;
mod fences;
mod launch;
mod modules;
mod target;

pub use card::Card;
