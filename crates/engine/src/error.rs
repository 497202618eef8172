//! The engine's errors. They give causes, and the library and the server add advice on settings.

use crate::{Breakdown, Tier};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Model(#[from] siskin_model::Error),
    #[error(transparent)]
    Pager(#[from] siskin_pager::Error),
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error(
        "a budget of {} MiB is too small for this model with a context of {context} tokens. \
         It needs {} MiB at least: {} for the KV cache, {} for weights in use and {} for the rest.",
        budget >> 20,
        mebibytes(least.total()),
        mebibytes(least.kv),
        mebibytes(least.weights()),
        mebibytes(least.total()) - mebibytes(least.kv) - mebibytes(least.weights())
    )]
    BudgetTooSmall {
        tier: Tier,
        budget: u64,
        context: usize,
        least: Box<Breakdown>,
        /// Whether a shorter context would fit in this budget.
        shorter_fits: bool,
    },
    #[error("a context of {context} tokens is outside this model's 1 to {limit}.")]
    BadContext { context: usize, limit: usize },
    #[error("{tokens} tokens do not fit in the context of {context}.")]
    ContextFull { tokens: usize, context: usize },
    #[error("the token id {token} is outside this model's vocabulary of {vocabulary}.")]
    UnknownToken { token: u32, vocabulary: usize },
    #[error("the model's output is not a number, so its weights are damaged. Download it again.")]
    NotFinite,
    /// A request's image cannot be decoded. The message names it.
    #[error("{0}")]
    Image(String),
}

/// Why a GPU cannot run a model. `device` is the GPU's name, and `cause` is the driver's message.
#[derive(Debug, thiserror::Error)]
pub enum DeviceError {
    #[error("cannot open {device}: {cause}.")]
    Open { device: String, cause: String },
    #[error("cannot open {device} through CUDA: it is older than Turing.")]
    TooOldForCuda { device: String },
    #[error("{device} failed or was lost: {cause}.")]
    Lost { device: String, cause: String },
    /// `tier` is the budget that the allocation counts against.
    #[error("{device} cannot hold {} MiB for {purpose}: it is out of memory.", mebibytes(*bytes))]
    OutOfMemory { device: String, purpose: String, bytes: u64, tier: Tier },
    #[error(
        "{device} cannot hold {} MiB for {purpose}: that is more than it allows in one buffer.",
        mebibytes(*bytes)
    )]
    BufferTooLarge { device: String, purpose: String, bytes: u64 },
    /// A dimension of the model exceeds the kernels' registers or shared memory.
    #[error("this model has {count} {what}, and a GPU takes {limit} at most.")]
    KernelLimit { what: &'static str, count: usize, limit: usize },
    /// A GPU that shares the host's memory may use only a part of it.
    #[error(
        "this model needs {} MiB with a context of {context} tokens, and the GPU can work on only \
         {} MiB of this machine's memory.",
        mebibytes(*needed),
        limit >> 20
    )]
    WorkingSetTooSmall { needed: u64, context: usize, limit: u64 },
    /// A trial token gave logits that are not finite.
    #[error("its output is not a number.")]
    NotFinite,
}

impl Error {
    pub fn is_damage(&self) -> bool {
        matches!(self, Self::NotFinite | Self::Pager(siskin_pager::Error::Damaged { .. }))
    }

    pub fn is_change(&self) -> bool {
        matches!(self, Self::Pager(siskin_pager::Error::Changed(_)))
    }
}

/// Refuses the first token that is outside the vocabulary.
pub fn check_known(tokens: impl IntoIterator<Item = u32>, vocabulary: usize) -> Result<()> {
    match tokens.into_iter().find(|&token| token as usize >= vocabulary) {
        Some(token) => Err(Error::UnknownToken { token, vocabulary }),
        None => Ok(()),
    }
}

fn mebibytes(bytes: u64) -> u64 {
    bytes.div_ceil(1 << 20)
}
