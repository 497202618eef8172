//! Siskin runs mixture-of-experts language models that are far larger than memory.
//!
//! The shared weights and the KV cache stay in memory, and the experts stream from disk through
//! a small cache. One budget bounds it all, and never changes an answer.
//!
//! ```no_run
//! use std::ops::ControlFlow::Continue;
//!
//! use siskin::{LoadOptions, Message, Model, Prompt, Store};
//!
//! let store = Store::open()?;
//! let path = match store.find("granite")? {
//!     Some(path) => path,
//!     None => store.pull("granite", &Default::default(), |_| Continue(()))?.path,
//! };
//! let mut options = LoadOptions::default();
//! options.memory = Some(600 << 20);
//! let mut model = Model::load(path, &options)?;
//!
//! let chat = [Message::new("user", "Why is the sky blue?")];
//! let answer = model.generate(Prompt::Chat(&chat), &Default::default(), |_| Continue(()))?;
//! println!("{}", answer.text);
//! # Ok::<(), siskin::Error>(())
//! ```
//!
//! A model can also call [tools](GenerateOptions::tools), continue [tokens](Prompt::Tokens), give
//! [log-probabilities](GenerateOptions::logprobs), see [images](LoadOptions::vision), or [embed](Model::embed) texts.
//!
//! Structs of options may gain fields, so make them with `default()` and then set what you need.
//!
//! # Features
//!
//! All are on by default. With none, this is a library that runs models on the CPU.
//!
//! | Feature | Adds |
//! |---|---|
//! | `gpu` | The CUDA, Vulkan and Metal back ends |
//! | `server` | `Server` and `Batch` |
//! | `cli` | The `siskin` command, and `server` |

#![warn(missing_docs)]
// Some of the loader is there for the server alone.
#![cfg_attr(not(feature = "server"), allow(dead_code))]

mod advice;
mod backends;
#[cfg(feature = "server")]
mod batch;
mod bench;
mod catalog;
mod completion;
mod devices;
mod diagnosis;
mod drafter;
mod embed;
mod error;
mod files;
mod generate;
mod image;
mod load;
mod memory;
mod model;
mod options;
mod plan;
mod prompts;
mod score;
#[cfg(feature = "server")]
mod serve;
#[cfg(feature = "server")]
mod settings;
mod store;
mod task;
mod tools;
mod vision;
mod working;

#[cfg(feature = "server")]
pub use batch::{Batch, BatchOptions, BatchProgress};
pub use bench::{BenchOptions, BenchReport, LayerRouting, TokenPhase};
pub use catalog::{CatalogModel, Resources};
pub use completion::{Completion, Event, Finish, Logprob};
pub use devices::{Device, DeviceInfo, Devices};
pub use diagnosis::{Diagnosis, GpuDiagnosis};
pub use embed::EmbedOptions;
pub use error::{Error, ErrorKind, Result};
pub use generate::{GenerateOptions, Message, Prompt};
pub use image::Image;
pub use model::Model;
pub use options::{Draft, Io, LoadOptions, Routing, Sampling};
pub use plan::{GpuPlan, Plan, PlanParts};
pub use score::Score;
#[cfg(feature = "server")]
pub use serve::{
    Attachment, Conversation, LoadedModel, PromptCache, RemoteAnswer, RunningServer, ServeOptions,
    ServedModel, Server,
};
#[cfg(feature = "server")]
pub use settings::{Origin, Setting, Settings};
#[doc(inline)]
pub use siskin_model::decode_text;
#[doc(inline)]
pub use siskin_runtime::Sight;
pub use store::{
    Abilities, Damage, FoundModel, InstalledModel, PartSource, PullOptions, PullProgress,
    PullStage, Quantize, Store,
};
pub use tools::{Tool, ToolCall, ToolChoice};
