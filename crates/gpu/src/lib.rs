//! The back end for every GPU. It turns a layer into dispatches of a few [`Kernel`]s, and keeps
//! slots on the card and behind it. A [`Device`] compiles and runs those kernels.
//!
//! All activations live in one buffer, and all weights and KV caches in a few large ones. Kernels
//! are told offsets, so nothing is allocated or bound anew while a token runs.

mod adapter;
mod attention;
mod backend;
mod buffer;
mod compute;
mod delta;
mod device;
mod experts;
mod feed_forward;
mod graph;
mod head;
#[allow(unsafe_code)]
mod host_pages;
mod kernel;
mod kv;
mod matmul;
mod mixer;
pub mod params;
#[allow(unsafe_code)]
mod pinned;
mod recorder;
mod residual;
mod scratch;
mod shortlist;
mod slot;
mod tentative;
mod trigonometry;
mod watchdog;

pub use adapter::{Adapter, Kind};
pub use backend::Gpu;
pub use buffer::{Address, Buffer, Region};
pub use device::{Bindings, Device, Fence, Memory, Properties, Submission};
pub use host_pages::HostPages;
pub use kernel::{Dispatch, Kernel, Shape};
pub use siskin_engine::DeviceError;
