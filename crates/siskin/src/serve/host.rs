//! The engine's thread: it holds one model at a time, and changes it when another thread wishes.

use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use siskin_chat::Generation;
use siskin_engine::Scheduler;
use siskin_server::{Desk, Station};
use siskin_text::SamplingDefaults;

use super::heap::tidily;
use super::{load_shared, lock};
use crate::error::Internal;
use crate::memory::Memory;
use crate::{Error, LoadOptions, Plan, Result, ServeOptions};

/// A model, and how to load it.
#[derive(Clone)]
pub struct Selection {
    /// What the page calls it.
    pub name: String,
    pub path: PathBuf,
    pub options: LoadOptions,
}

#[derive(Clone)]
pub struct Facts {
    pub plan: Plan,
    pub sampling: SamplingDefaults,
}

#[derive(Clone)]
pub enum Phase {
    Idle,
    Loading(Selection),
    Ready(Selection, Box<Facts>),
    Failed(Selection, Error),
}

pub enum Wish {
    Load(Selection),
    Unload,
    Stop,
}

pub struct Host {
    pub station: Arc<Station>,
    options: ServeOptions,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// A later one takes the place of an earlier, except of the wish to stop.
    wish: Option<Wish>,
    phase: Phase,
    /// As it last was with no model in it.
    memory: Memory,
}

pub struct Running {
    /// What clients see it as.
    pub name: String,
    scheduler: Scheduler<Generation>,
    desk: Desk,
}

impl Phase {
    /// The model whose files are open.
    fn holds(&self) -> Option<&Selection> {
        match self {
            Self::Loading(selection) | Self::Ready(selection, _) => Some(selection),
            Self::Idle | Self::Failed(..) => None,
        }
    }
}

impl State {
    /// The phase as it will be once the wish is taken up.
    fn outlook(&self) -> Phase {
        match &self.wish {
            Some(Wish::Load(selection)) => Phase::Loading(selection.clone()),
            Some(Wish::Unload | Wish::Stop) => Phase::Idle,
            None => self.phase.clone(),
        }
    }
}

impl Host {
    pub fn new(station: Arc<Station>, options: &ServeOptions) -> Arc<Self> {
        let state = State { wish: None, phase: Phase::Idle, memory: Memory::detect() };
        let (options, changed) = (options.clone(), Condvar::new());
        Arc::new(Self { station, options, state: state.into(), changed })
    }

    pub fn phase(&self) -> Phase {
        lock(&self.state).outlook()
    }

    /// What the next model can have.
    pub fn memory(&self) -> Memory {
        let mut state = lock(&self.state);
        if state.phase.holds().is_none() {
            state.memory = Memory::detect();
        }
        state.memory
    }

    /// Ends the requests that are running.
    pub fn wish(&self, wish: Wish) {
        self.post(&mut lock(&self.state), wish);
    }

    /// The same, unless a model is loaded or on its way.
    pub fn offer(&self, selection: Selection) -> bool {
        let mut state = lock(&self.state);
        let is_free = state.outlook().holds().is_none();
        if is_free {
            self.post(&mut state, Wish::Load(selection));
        }
        is_free
    }

    /// Unloads a model if it is loaded, and waits until its files are closed.
    pub fn release(&self, name: &str) {
        let mut state = lock(&self.state);
        if let Phase::Loading(it) | Phase::Ready(it, _) | Phase::Failed(it, _) = state.outlook()
            && it.name == name
        {
            self.post(&mut state, Wish::Unload);
        }
        let is_held = |state: &mut State| state.phase.holds().is_some_and(|it| it.name == name);
        // Someone may ask for it again meanwhile, and then it stays.
        drop(self.changed.wait_while(state, |state| is_held(state) && state.wish.is_some()));
    }

    fn post(&self, state: &mut MutexGuard<State>, wish: Wish) {
        if !matches!(state.wish, Some(Wish::Stop)) {
            state.wish = Some(wish);
        }
        self.station.close();
        self.changed.notify_all();
    }

    /// Answers and changes models until the wish to stop, or a failure that is no request's own.
    pub fn work(&self, mut running: Option<Running>, on_ready: impl Fn(&Selection)) -> Result<()> {
        loop {
            let ended = running.take().map_or(Ok(()), |Running { mut scheduler, desk, .. }| {
                desk.work(&mut scheduler).map_err(Internal::public)
            });
            self.station.close();
            let mut state = lock(&self.state);
            match (ended, &state.wish) {
                (Err(error), None | Some(Wish::Stop)) => return Err(error),
                (Err(error), _) => (self.station.log)(&format!("warning: {error}")),
                (Ok(()), _) => {}
            }
            if let Phase::Ready(..) = state.phase {
                (state.phase, state.memory) = (Phase::Idle, Memory::detect());
            }
            self.changed.notify_all();
            let waited = self.changed.wait_while(state, |state| state.wish.is_none());
            let mut state = waited.unwrap_or_else(PoisonError::into_inner);
            if matches!(state.wish, Some(Wish::Stop)) {
                return Ok(());
            }
            (state.phase, state.wish) = (state.outlook(), None);
            let Phase::Loading(selection) = state.phase.clone() else { continue };
            drop(state);
            match tidily(|| self.load(selection.clone())) {
                Ok(loaded) => {
                    running = Some(loaded);
                    if let Phase::Ready(..) = self.phase() {
                        on_ready(&selection);
                    }
                }
                Err(error) => {
                    (self.station.log)(&format!("cannot load {}: {error}", selection.name));
                    lock(&self.state).phase = Phase::Failed(selection, error);
                }
            }
        }
    }

    /// Reads as many experts as fit, and then lets requests in.
    pub fn load(&self, selection: Selection) -> Result<Running> {
        let ServeOptions { prompt_cache, think, queue, .. } = &self.options;
        let (Selection { path, options, .. }, log) = (&selection, self.station.log.clone());
        let (mut scheduler, mut served, plan) =
            load_shared(path, options, prompt_cache.clone(), log)?;
        served.thinking = *think;
        scheduler.set_aside(self.station.aside_bytes()).map_err(Internal::public)?;
        let is_wanted = || lock(&self.state).wish.is_none();
        scheduler.runner_mut().warm(&is_wanted).map_err(Internal::public)?;

        let (name, text, capacity) =
            (served.name.clone(), &served.preparer.text, plan.parallel + queue);
        let facts = Facts { plan, sampling: text.sampling };
        let mut state = lock(&self.state);
        let desk = self.station.open(served, capacity);
        state.phase = Phase::Ready(selection, facts.into());
        if state.wish.is_some() {
            self.station.close();
        }
        Ok(Running { name, scheduler, desk })
    }
}
