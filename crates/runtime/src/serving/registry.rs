//! The models that are loaded, and what their engines have done together. It outlasts them.

use std::sync::Arc;
use std::sync::mpsc::channel;

use parking_lot::Mutex;
use siskin_engine::{Ledger, Statistics};

use super::model::{Job, LoadedModel};
use crate::SchedulerStats;

/// The least that a server's ledger has at all times.
pub const WORKING_BYTES: u64 = 40 << 20;

pub struct Registry {
    /// Connections and downloads reserve from it too, even while no model is loaded.
    pub ledger: Arc<Ledger>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    loaded: Vec<Arc<LoadedModel>>,
    /// What the models that are gone had counted, so that no counter falls.
    retired: Totals,
}

#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub scheduler: SchedulerStats,
    /// Absent until an engine has run a step.
    pub traffic: Option<Statistics>,
}

impl Totals {
    fn add(mut self, model: &Arc<LoadedModel>) -> Self {
        let (sum, more) = (&mut self.scheduler, *model.scheduler_stats.lock());
        sum.waiting += more.waiting;
        sum.running += more.running;
        sum.decoded += more.decoded;
        sum.drafted += more.drafted;
        sum.accepted += more.accepted;
        sum.cache.memory_bytes += more.cache.memory_bytes;
        // They share a folder, and each counts what it found there.
        sum.cache.disk_bytes = sum.cache.disk_bytes.max(more.cache.disk_bytes);
        sum.cache.written_bytes += more.cache.written_bytes;
        sum.cache.failures += more.cache.failures;
        self.traffic = self
            .traffic
            .into_iter()
            .chain(*model.traffic.lock())
            .reduce(|a, b| Statistics { experts: a.experts + b.experts, dense: a.dense + b.dense });
        self
    }
}

impl Registry {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { ledger: Ledger::new(WORKING_BYTES), state: Mutex::default() })
    }

    pub fn register(&self, model: Arc<LoadedModel>) {
        self.state.lock().loaded.push(model);
    }

    /// For a model whose worker has ended.
    pub fn unregister(&self, model: &Arc<LoadedModel>) {
        let mut state = self.state.lock();
        state.loaded.retain(|other| !Arc::ptr_eq(other, model));
        state.retired = state.retired.add(model);
        let SchedulerStats { waiting, running, cache, .. } = &mut state.retired.scheduler;
        (*waiting, *running, cache.memory_bytes, cache.disk_bytes) = (0, 0, 0, 0);
    }

    /// Returns once every worker has dropped the prefixes of a cache that has been cleared.
    pub fn refresh(&self) {
        let (done, waited) = channel();
        for model in &self.state.lock().loaded {
            let _ = model.jobs.send(Job::Refresh(done.clone()));
        }
        drop(done);
        let _ = waited.recv();
    }

    pub fn totals(&self) -> Totals {
        let state = self.state.lock();
        state.loaded.iter().fold(state.retired, Totals::add)
    }
}
