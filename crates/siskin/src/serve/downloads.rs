//! Pulls that the page or a client has asked for. They take turns, each on a thread of its own.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};
use serde::Serialize;
use siskin_server::app::PullState;
use siskin_server::{Refusal, with_current_log};
use siskin_store::Progress;

use super::loader::Loader;
use crate::working::JOB_BYTES;
use crate::{ErrorKind, PartSource, PullOptions, PullProgress, PullStage, Store};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    Queued,
    Starting,
    Waiting,
    Checking,
    Fetching,
    Retrying,
    /// Paused, but a silent hub keeps its thread waiting.
    #[serde(rename = "paused")]
    Pausing,
    #[default]
    Paused,
    Failed,
    /// The source is no model that can be pulled, so another try would not help.
    Refused,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Download {
    pub stage: Stage,
    done_bytes: u64,
    /// 0 until it is known.
    total_bytes: u64,
    error: Option<String>,
    #[serde(skip)]
    pub source: String,
    /// Whether it adds the image encoder to an installed model.
    is_vision: bool,
}

pub struct Downloads {
    store: Store,
    loader: Arc<Loader>,
    /// By the name that each is installed under.
    all: Mutex<BTreeMap<String, Download>>,
    changed: Condvar,
}

impl Download {
    /// One that an earlier run left.
    pub fn paused(Progress { done, total, .. }: Progress) -> Self {
        Self { done_bytes: done, total_bytes: total, ..Self::default() }
    }

    pub fn state(&self) -> PullState {
        let error = self
            .error
            .clone()
            .unwrap_or_else(|| "the download was paused. Pull again to resume it.".into());
        match self.stage {
            Stage::Refused => PullState::Failed(Refusal::bad_request(error)),
            stage if stage.has_thread() => {
                PullState::Running { done: self.done_bytes, total: self.total_bytes }
            }
            _ => PullState::Failed(Refusal::unavailable(error)),
        }
    }
}

impl Stage {
    fn has_thread(self) -> bool {
        !matches!(self, Self::Paused | Self::Failed | Self::Refused)
    }

    fn has_turn(self) -> bool {
        self.has_thread() && !matches!(self, Self::Queued | Self::Pausing)
    }
}

impl Downloads {
    pub fn new(store: Store, loader: Arc<Loader>) -> Arc<Self> {
        Arc::new(Self { store, loader, all: Mutex::default(), changed: Condvar::new() })
    }

    pub fn all(&self) -> BTreeMap<String, Download> {
        self.all.lock().clone()
    }

    /// Does nothing if that pull is under way.
    pub fn start(
        self: &Arc<Self>,
        name: String,
        source: String,
        vision: bool,
        when_installed: impl Fn(&str) + Send + 'static,
    ) {
        let mut all = self.all.lock();
        let is_its_turn = !all.values().any(|it| it.stage.has_turn());
        let earlier = || Download::paused(self.store.0.progress_of(&name));
        let download = all.entry(name.clone()).or_insert_with(earlier);
        if download.stage == Stage::Pausing {
            // Its thread carries on.
            download.stage = if is_its_turn { Stage::Starting } else { Stage::Queued };
            self.changed.notify_all();
        }
        if download.stage.has_thread() {
            return;
        }
        (download.stage, download.error, download.source) = (Stage::Queued, None, source.clone());
        download.is_vision = vision;
        let this = self.clone();
        std::thread::spawn(with_current_log(move || {
            while this.pull(&name, &source, vision, &when_installed) {}
        }));
    }

    pub fn pause(&self, name: &str) {
        if let Some(download) = self.all.lock().get_mut(name)
            && download.stage.has_thread()
        {
            download.stage = Stage::Pausing;
        }
        self.changed.notify_all();
    }

    pub fn pause_all(&self) {
        self.all().keys().for_each(|name| self.pause(name));
    }

    /// Ends a pull and waits for its thread. Tells whether there was one, running or not.
    pub fn forget(&self, name: &str) -> bool {
        self.pause(name);
        let is_pausing = |all: &mut BTreeMap<String, Download>| {
            all.get(name).is_some_and(|it| it.stage == Stage::Pausing)
        };
        let mut all = self.all.lock();
        self.changed.wait_while(&mut all, is_pausing);
        all.get(name).is_some_and(|it| !it.stage.has_thread()) && all.remove(name).is_some()
    }

    /// Returns whether it was paused and resumed meanwhile, and must be run again.
    fn pull(&self, name: &str, source: &str, vision: bool, when_installed: impl Fn(&str)) -> bool {
        let outcome = self.await_turn(name).then(|| {
            let _memory = self.loader.reserve("a download", JOB_BYTES)?;
            let report = |progress| self.report(name, progress);
            match vision {
                true => {
                    self.store.pull_vision(name, &PartSource::Usual, report).map(|()| name.into())
                }
                false => self.store.pull(source, &PullOptions::default(), report).map(|it| it.name),
            }
        });
        if let Some(Ok::<String, _>(installed)) = &outcome {
            when_installed(installed);
        }
        let mut all = self.all.lock();
        let download = all.get_mut(name).expect("it stays while it has a thread");
        match outcome {
            Some(Ok(_)) => drop(all.remove(name)),
            Some(Err(error)) if error.kind() != ErrorKind::Cancelled => {
                let is_hopeless = download.total_bytes == 0
                    && !matches!(error.kind(), ErrorKind::Io | ErrorKind::Budget);
                download.stage = if is_hopeless { Stage::Refused } else { Stage::Failed };
                download.error = Some(error.command_message().into());
            }
            _ if download.stage == Stage::Pausing => download.stage = Stage::Paused,
            _ => download.stage = Stage::Queued,
        }
        self.changed.notify_all();
        all.get(name).is_some_and(|it| it.stage == Stage::Queued)
    }

    /// False if it was paused first.
    fn await_turn(&self, name: &str) -> bool {
        let must_wait = |all: &mut BTreeMap<String, Download>| {
            all[name].stage == Stage::Queued && all.values().any(|it| it.stage.has_turn())
        };
        let mut all = self.all.lock();
        self.changed.wait_while(&mut all, must_wait);
        let download = all.get_mut(name).filter(|it| it.stage != Stage::Pausing);
        download.map(|it| it.stage = Stage::Starting).is_some()
    }

    fn report(&self, name: &str, progress: PullProgress) -> ControlFlow<()> {
        let mut all = self.all.lock();
        let Some(download) = all.get_mut(name).filter(|it| it.stage.has_turn()) else {
            return ControlFlow::Break(());
        };
        download.stage = match progress.stage {
            PullStage::Waiting => Stage::Waiting,
            PullStage::Checking => Stage::Checking,
            PullStage::Fetching => Stage::Fetching,
            PullStage::Retrying => Stage::Retrying,
        };
        if progress.total_bytes > 0 {
            (download.done_bytes, download.total_bytes) =
                (progress.done_bytes, progress.total_bytes);
        }
        ControlFlow::Continue(())
    }
}
