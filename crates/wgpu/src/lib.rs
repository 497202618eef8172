//! The portable GPU back end: compute shaders for Vulkan and Metal.
//!
//! All activations live in one buffer, and all weights in a few large ones. Kernels are told
//! offsets, so no bind group is made while a token runs.

mod attention;
mod backend;
mod delta;
mod device;
mod kernels;
mod mixer;
mod products;
mod recorder;
mod scratch;
mod slot;
#[cfg(test)]
mod tests;

pub use backend::Gpu;
pub use device::Adapter;
