//! A loaded model, as other threads than the engine's see it.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use siskin_engine::{Breakdown, FileStamps, Statistics};
use tokio::sync::Semaphore;

use super::activity::{Activity, ActivityReport};
use super::health::{Health, Unavailable};
use crate::{EmbeddingJob, Generation, Preparer, SchedulerStats};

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
    pub(super) scheduler_stats: Mutex<SchedulerStats>,
    /// Absent until the engine has run a step.
    pub(super) traffic: Mutex<Option<Statistics>>,
    pub(super) activity: Mutex<Activity>,
    pub(super) health: Mutex<Health>,
    /// How many there are, and when the latest ended.
    leases: Mutex<(usize, Instant)>,
}

/// Keeps a model from being unloaded for disuse, or to make room for another.
pub struct Lease(Arc<LoadedModel>);

impl LoadedModel {
    /// For up to `capacity` requests at once, running or waiting. Also returns its jobs.
    pub fn new(
        served: Served,
        capacity: usize,
        files: Arc<FileStamps>,
    ) -> (Arc<Self>, Receiver<Job>) {
        let (jobs, receiver) = channel();
        let model = Self {
            served: served.into(),
            jobs,
            queue: Semaphore::new(capacity).into(),
            since: jiff::Timestamp::now(),
            scheduler_stats: Mutex::default(),
            traffic: Mutex::default(),
            activity: Mutex::default(),
            health: Health::new(files).into(),
            leases: (0, Instant::now()).into(),
        };
        (model.into(), receiver)
    }

    pub fn lease(self: &Arc<Self>) -> Lease {
        self.leases.lock().0 += 1;
        Lease(self.clone())
    }

    /// `None` while it has a lease.
    pub fn unused_for(&self) -> Option<Duration> {
        let (count, ended) = *self.leases.lock();
        (count == 0).then(|| ended.elapsed())
    }

    /// Fails if its files have changed.
    pub fn check_files(&self) -> siskin_pager::Result<()> {
        self.health.lock().files.check()
    }

    pub fn check_health(&self) -> Result<(), Unavailable> {
        self.health.lock().check()
    }

    pub fn activity(&self) -> ActivityReport {
        self.activity.lock().report()
    }

    /// What its engine holds of the host's budget.
    pub fn usage(&self) -> Breakdown {
        self.activity.lock().usage
    }
}

impl Clone for Lease {
    fn clone(&self) -> Self {
        self.0.lease()
    }
}

impl Deref for Lease {
    type Target = LoadedModel;

    fn deref(&self) -> &LoadedModel {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut leases = self.0.leases.lock();
        *leases = (leases.0 - 1, Instant::now());
    }
}

/// A message to the worker.
pub enum Job {
    /// A prompt's tokens, and its generation.
    Generate(Vec<u32>, Box<Generation>),
    Embed(EmbeddingJob),
    /// Wakes the worker, since the ledger needs memory from the weights or has some to return.
    Rebalance,
    /// Drops the prefixes in memory if the cache has been cleared. The worker drops the sender when
    /// it has done so.
    Refresh(Sender<()>),
    Stop,
}
