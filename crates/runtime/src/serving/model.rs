//! A loaded model, as other threads than the engine's see it.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use tokio::sync::Semaphore;

use crate::{Generation, Preparer};

/// What it takes to read a model's requests and write its answers.
pub struct Served {
    pub name: String,
    pub preparer: Preparer,
    /// Whether it reasons when a request does not say. By default, as its template has it.
    pub thinking: Option<bool>,
    /// The system prompt of a conversation that does not begin with one.
    pub system: Option<String>,
}

pub struct LoadedModel {
    pub served: Arc<Served>,
    pub jobs: Sender<Job>,
    /// Has a permit for each request that may run or wait.
    pub queue: Arc<Semaphore>,
    pub since: jiff::Timestamp,
}

/// A message to the worker.
pub enum Job {
    /// A prompt's tokens, and its generation.
    Generate(Vec<u32>, Box<Generation>),
    /// Wakes the worker, since the ledger needs memory from the weights or has some to return.
    Rebalance,
    /// Drops the prefixes in memory if the cache has been cleared. The worker drops the sender when
    /// it has done so.
    Refresh(Sender<()>),
    Stop,
}
