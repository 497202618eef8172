//! How much working memory a plan keeps free for the reservations of requests and other work.

use siskin_engine::LEAST_WORKING_BYTES;
use siskin_runtime::WORKING_BYTES;
use siskin_text::Grammars;

use crate::LoadOptions;

/// What a server takes outside its ledger, however many models it has.
pub const IDLE_BYTES: u64 = 28 << 20;
/// What graphics drivers leave in a process that looked for a GPU and then did without.
pub const IDLE_DRIVER_BYTES: u64 = 128 << 20;
/// The same once they have compiled kernels.
pub const USED_DRIVER_BYTES: u64 = 224 << 20;
/// A pull takes less, with what it has written and not yet flushed, and so does reading the largest
/// tokenizer.
pub const JOB_BYTES: u64 = 128 << 20;
/// The server's own code, threads and stacks.
const SERVER_BYTES: u64 = 12 << 20;
/// For each token of a context that the user asks for, so that a request can fill it.
const TOKEN_BYTES: u64 = 512;

/// What the process holds already when a model is planned.
#[derive(Clone, Copy, Debug, Default)]
pub struct Overhead {
    /// Whether graphics drivers are in the process, which they never leave.
    pub drivers: bool,
    /// The least working memory, for reservations that were made before.
    pub working_bytes: u64,
    /// The default budget, if what is available now leaves out other models of this process.
    pub spare: Option<u64>,
}

impl Overhead {
    /// What a server's models share, and every plan counts.
    pub fn outside_bytes(&self) -> u64 {
        IDLE_BYTES + u64::from(self.drivers) * IDLE_DRIVER_BYTES
    }
}

pub struct Working {
    pub bytes: u64,
    /// More, on a GPU, whose weights cannot be evicted for reservations.
    pub wanted_bytes: u64,
    /// What serving takes outside the ledger.
    pub other_bytes: u64,
}

impl Working {
    pub fn new(options: &LoadOptions, vocabulary: usize, overhead: Overhead) -> Self {
        let (least, wanted_bytes, other_bytes) = match options.parallel {
            Some(_) => (WORKING_BYTES, JOB_BYTES, SERVER_BYTES + Grammars::bytes(vocabulary)),
            None => (LEAST_WORKING_BYTES, WORKING_BYTES, 0),
        };
        let tokens = options.context.map_or(0, |it| it.min(u32::MAX as usize) as u64);
        let bytes = least.max(least / 3 + tokens * TOKEN_BYTES).max(overhead.working_bytes);
        Self { bytes, wanted_bytes, other_bytes }
    }
}

/// What a server needs beyond a single answer's least budget.
pub fn serving_bytes(vocabulary: usize) -> u64 {
    SERVER_BYTES + WORKING_BYTES - LEAST_WORKING_BYTES + Grammars::bytes(vocabulary)
}
