//! The fields that protocols share. Every route but Ollama's takes each spelling of them, whether its
//! own protocol defines that one or not. A null counts as absent.

pub mod content;
mod format;
mod reasoning;
mod sampling;
pub mod tools;
mod unsupported;
pub mod values;

use serde_json::Value;
use siskin_runtime::Request;

pub use self::reasoning::{Effort, OutputConfig, keep_reasoning};
pub use self::sampling::Fields as Sampling;
pub use self::unsupported::refuse_unsupported;
use crate::json;
use crate::refusal::Result;

/// Completes a request that has its prompt and tools. Returns the field that asked for a format.
pub fn apply(body: &Value, request: &mut Request) -> Result<Option<&'static str>> {
    json::read::<sampling::Fields>(body)?.apply(request)?;
    json::read::<reasoning::Fields>(body)?.apply(request);
    json::read::<format::Fields>(body)?.apply(request)
}
