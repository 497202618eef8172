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
mod vision;

use siskin_image::MAX_IMAGES;

pub use events::{Alternative, Event, Events, Finish, Logprob, Summary};
pub use generation::Generation;
pub use memory::{InputSize, SharedReservation, share_reservation};
pub use prefix_cache::{
    CacheFolder, CacheGuard, CacheStats, DiskSettings, Epoch, LIFETIME, PrefixCache,
};
pub use prepare::{Preparer, Reserve};
pub use request::{Prompt, Request, SamplingParams, ToolChoice};
pub use sampler::{Sampler, SamplerSettings, log_sum_exp, most_likely};
pub use scheduler::{EmbeddingJob, Ending, MemoryPressure, Reuse, Scheduler, SchedulerStats, Task};
pub use serving::{
    ActivityReport, Job, Lease, LoadedModel, Registry, Served, Totals, Unavailable, WORKING_BYTES,
    Worker,
};
pub use speculation::{Draft, Drafter, PromptLookup, SimulatedDrafter, Speculator};
pub use truncation::Truncation;
pub use vision::{ImageEncoder, Sight, Tower};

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
    #[error("{}", match .0 {
        Sight::Blind => "this model cannot see images. Leave them out, or use one that can, such as gemma4.",
        Sight::NotInstalled => "this model's image encoder is not installed.",
        Sight::NotLoaded | Sight::Loaded => "this model was loaded without its image encoder.",
    })]
    Sight(Sight),
    #[error("there are {0} images, and a request may have {MAX_IMAGES}. Leave some out.")]
    TooManyImages(usize),
    #[error("this model makes no embeddings. Use an embedding model, such as nomic-embed-text.")]
    NoEmbedder,
    #[error("this model only makes embeddings, and cannot answer. Use a language model.")]
    OnlyEmbeds,
}
