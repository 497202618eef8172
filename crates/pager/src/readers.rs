use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use crate::file::WeightFile;
use crate::{Error, Extent, Reader, Result, Slot};

pub const READ_THREADS: usize = 4;

/// A slot on its way to a read thread.
pub(crate) struct Job<S> {
    pub unit: usize,
    pub slot: S,
    /// Where the slot belongs in its pool.
    pub index: usize,
    pub reply: Sender<Done<S>>,
}

pub(crate) struct Done<S> {
    pub slot: S,
    pub index: usize,
    pub outcome: Result<()>,
}

struct Queue<S> {
    jobs: VecDeque<Job<S>>,
    closed: bool,
}

struct Shared<S> {
    units: Vec<Vec<Extent>>,
    queue: Mutex<Queue<S>>,
    changed: Condvar,
}

/// The threads that load units into slots, for any number of pools.
pub struct Readers<S> {
    shared: Arc<Shared<S>>,
    threads: Vec<JoinHandle<()>>,
    direct: bool,
}

impl<S: Slot> Readers<S> {
    /// Reads are direct if `direct` allows it and every file passes a check.
    pub fn start(paths: &[PathBuf], units: Vec<Vec<Extent>>, direct: bool) -> Result<Arc<Self>> {
        let direct = direct && paths.iter().all(|path| WeightFile::supports_direct(path));
        let queue = Mutex::new(Queue { jobs: VecDeque::new(), closed: false });
        let shared = Arc::new(Shared { units, queue, changed: Condvar::new() });
        let mut readers = Self { shared, threads: Vec::new(), direct };
        for _ in 0..READ_THREADS {
            let (shared, reader) = (readers.shared.clone(), Reader::open(paths, direct)?);
            let thread = thread::Builder::new().name("siskin-read".into());
            readers
                .threads
                .push(thread.spawn(move || shared.serve(reader)).map_err(Error::Thread)?);
        }
        Ok(Arc::new(readers))
    }

    pub fn is_direct(&self) -> bool {
        self.direct
    }

    pub(crate) fn unit_count(&self) -> usize {
        self.shared.units.len()
    }

    pub(crate) fn unit_bytes(&self, unit: usize) -> u64 {
        self.shared.units[unit].iter().map(|extent| extent.length as u64).sum()
    }

    pub(crate) fn submit(&self, job: Job<S>) {
        self.shared.lock().jobs.push_back(job);
        self.shared.changed.notify_one();
    }
}

impl<S> Shared<S> {
    fn lock(&self) -> MutexGuard<'_, Queue<S>> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<S: Slot> Shared<S> {
    fn serve(&self, mut reader: Reader) {
        while let Some(Job { unit, mut slot, index, reply }) = self.next_job() {
            let outcome = slot.load(&self.units[unit], &mut reader);
            // The pool may be gone, and then nobody needs the slot.
            let _ = reply.send(Done { slot, index, outcome });
        }
    }

    fn next_job(&self) -> Option<Job<S>> {
        let idle = |queue: &mut Queue<S>| queue.jobs.is_empty() && !queue.closed;
        self.changed.wait_while(self.lock(), idle).ok()?.jobs.pop_front()
    }
}

impl<S> Drop for Readers<S> {
    fn drop(&mut self) {
        *self.shared.lock() = Queue { jobs: VecDeque::new(), closed: true };
        self.shared.changed.notify_all();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}
