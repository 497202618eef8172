//! Where the HTTP side finds the model that is loaded, which may change while it runs.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde_json::Value;

use crate::activity::Activity;
use crate::metrics::Metrics;
use crate::queue::Queue;
use crate::{Desk, Log, Order, Served};

pub struct Station {
    pub log: Log,
    loaded: Mutex<Option<Arc<Loaded>>>,
    pub(crate) metrics: Mutex<Metrics>,
    pub(crate) activity: Mutex<Activity>,
    aside_bytes: AtomicU64,
}

pub(crate) struct Loaded {
    pub served: Arc<Served>,
    pub outbox: Sender<Order>,
    pub queue: Queue,
    pub since: jiff::Timestamp,
}

/// A part of the budget that the model leaves free for as long as this lives.
pub struct Aside {
    station: Arc<Station>,
    bytes: u64,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Station {
    pub fn new(log: Log) -> Arc<Self> {
        Arc::new(Self {
            log,
            loaded: Mutex::default(),
            metrics: Mutex::default(),
            activity: Mutex::default(),
            aside_bytes: AtomicU64::new(0),
        })
    }

    /// Sends requests to a new desk, up to `capacity` at once, running or waiting.
    pub fn open(self: &Arc<Self>, served: Served, capacity: usize) -> Desk {
        let (served, (outbox, inbox)) = (Arc::new(served), channel());
        let (queue, since) = (Queue::new(capacity), jiff::Timestamp::now());
        *lock(&self.activity) = Activity::default();
        *lock(&self.loaded) =
            Some(Arc::new(Loaded { served: served.clone(), outbox, queue, since }));
        Desk { inbox, station: self.clone(), served }
    }

    /// Takes no more requests, and orders the desk to stop.
    pub fn close(&self) {
        if let Some(loaded) = lock(&self.loaded).take() {
            let _ = loaded.outbox.send(Order::Stop);
        }
    }

    /// Returns once the engine has made way, which waits for the layer that it is in.
    pub fn set_aside(self: &Arc<Self>, bytes: u64) -> Aside {
        self.aside_bytes.fetch_add(bytes, SeqCst);
        let (done, waited) = channel();
        if let Some(loaded) = self.loaded() {
            let _ = loaded.outbox.send(Order::MakeWay(done));
            let _ = waited.recv();
        }
        Aside { station: self.clone(), bytes }
    }

    pub fn aside_bytes(&self) -> u64 {
        self.aside_bytes.load(SeqCst)
    }

    /// The engine's recent pace and its map of experts, as the page shows them.
    pub fn activity(&self) -> Value {
        lock(&self.activity).report()
    }

    pub(crate) fn loaded(&self) -> Option<Arc<Loaded>> {
        lock(&self.loaded).clone()
    }
}

impl Drop for Aside {
    fn drop(&mut self) {
        self.station.aside_bytes.fetch_sub(self.bytes, SeqCst);
        if let Some(loaded) = self.station.loaded() {
            let _ = loaded.outbox.send(Order::MakeWay(channel().0));
        }
    }
}
