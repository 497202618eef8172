//! The GPU back end's kernels for Vulkan and Metal, as compute shaders.

mod adapter;
mod closing;
mod device;
mod geometry;
mod kernels;
mod layouts;
/// What wgpu has no words for: host memory as a buffer, and how much memory a card has.
#[cfg_attr(target_vendor = "apple", path = "native/metal.rs")]
#[cfg_attr(not(target_vendor = "apple"), path = "native/vulkan.rs")]
#[allow(unsafe_code)]
mod native;
mod probe;
mod queue;
mod tuning;
mod unroll;

pub use adapter::Portable;
pub use tuning::Level;
