//! What a model is, and where its bytes lie.
//!
//! A [`Checkpoint`] is a config and a table of tensors, read from the headers of safetensors or
//! GGUF files. A family turns it into a [`Spec`], which describes the forward pass, and a
//! [`Storage`], which says where each weight is. Neither step reads a weight.

mod adjustment;
mod binder;
mod cache;
mod checkpoint;
mod config;
mod drafter;
mod embedder;
mod encoder;
mod encoding;
mod error;
mod families;
mod folder;
mod foreign;
mod format;
pub mod gguf;
pub mod graph;
mod json;
mod ollama;
mod random;
mod safetensors;
mod shards;
mod spec;
mod storage;
mod strings;
pub mod synthetic;
mod table;
mod tensor;
#[cfg(feature = "testing")]
pub mod testing;
mod vision;

pub use adjustment::Adjustment;
pub use cache::CacheLayout;
pub use checkpoint::Checkpoint;
pub use config::Config;
pub use drafter::{Drafter, Pass};
pub use embedder::{EMBEDDER_FILES, Embedder, Pooled};
pub use encoder::{Encoder, Positions};
pub use encoding::decode_text;
pub use error::{Error, Result};
pub use families::{
    add_drafter, describe, describe_vision, holds_drafter, holds_vision, sees_images,
};
pub use folder::{Folder, LocalFolder, stays_inside};
pub use format::{
    AFFINE_GROUP, FP8_BLOCK, Float, Format, Fp8Scales, GRID_BYTES, Ggml, Grid, IQ4_VALUES,
    MXFP4_VALUES, fp8_value, quantize_group,
};
pub use graph::Graph;
pub use spec::*;
pub use storage::{Integers, Role, Storage, Usage, Vector};
pub use strings::Strings;
pub use table::{Ngrams, Table};
pub use tensor::{DType, Extent, Tensor};
pub use vision::{IMAGE_TOKENS, Patches, Style, Tiling, Vision};
