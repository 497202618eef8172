//! Runs requests on an engine: the scheduler, the prefix cache, the sampler, generation, and
//! a server's worker. The library, every protocol of the server, and batches all come through here.

mod echo;
mod events;
mod generation;
mod logprobs;
mod memory;
mod prefix_cache;
mod prepare;
mod request;
mod sampler;
mod scheduler;
mod serving;
mod speculation;
mod truncation;

pub use events::{Alternative, Event, Events, Finish, Logprob, Summary};
pub use generation::Generation;
pub use memory::{InputSize, SharedReservation, share_reservation};
pub use prefix_cache::{
    CacheFolder, CacheGuard, CacheStats, DiskSettings, Epoch, LIFETIME, PrefixCache,
};
pub use prepare::{Preparer, Reserve};
pub use request::{Prompt, Request, SamplingParams, ToolChoice};
pub use sampler::{Sampler, SamplerSettings, log_sum_exp, most_likely};
pub use scheduler::{Ending, MemoryPressure, Reuse, Scheduler, SchedulerStats, Task};
pub use serving::{
    ActivityReport, Job, Lease, LoadedModel, Registry, Served, Totals, Unavailable, WORKING_BYTES,
    Worker,
};
pub use speculation::{Draft, Drafter, PromptLookup, SimulatedDrafter, Speculator};
pub use truncation::Truncation;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a request cannot begin.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Text(#[from] siskin_text::Error),
    /// The grammar of calls, where the answer has none.
    #[error(transparent)]
    Calls(siskin_text::Error),
    #[error(transparent)]
    Engine(#[from] siskin_engine::Error),
    /// A token that is to be made more or less likely.
    #[error(transparent)]
    Bias(siskin_engine::Error),
    #[error("there is no memory for this request: {0}")]
    Memory(#[from] siskin_engine::Shortage),
    #[error("the prompt is empty. Give some text.")]
    Empty,
}
