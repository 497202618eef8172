//! Decides which models are loaded. It loads one at a time, on the server's first thread, and gives
//! each a thread for its worker.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use siskin_engine::{Ledger, Reservation, Shortage};
use siskin_runtime::{Job, Lease, LoadedModel, Registry, Unavailable, WORKING_BYTES};
use siskin_server::{Need, PendingLease, Refusal, Wanted, with_current_log};
use tokio::sync::oneshot;

use super::abilities::has_encoder_part;
use super::loading::{Opened, Running};
use super::restoration::Restoration;
use crate::advice::Internal;
use crate::load::Described;
use crate::memory::Memory;
use crate::working::{IDLE_BYTES, IDLE_DRIVER_BYTES, Overhead};
use crate::{Device, Error, ErrorKind, LoadOptions, Plan, Result, ServeOptions, Sight};

/// How long a job waits for memory that other work has.
const RESERVE_TIMEOUT: Duration = Duration::from_secs(5);
/// How often it looks for models that are no longer used, and at files that have changed.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The same while a load waits.
pub const QUICK_POLL_INTERVAL: Duration = Duration::from_millis(5);
/// A worker renders templates, which walk a schema by recursion.
const STACK_BYTES: usize = 8 << 20;

/// A model, and how to load it.
#[derive(Clone)]
pub struct Selection {
    /// What the page and the settings call it.
    pub name: String,
    /// What clients see it as. It is no path.
    pub served_name: String,
    pub path: PathBuf,
    /// With `vision`, a model that has no encoder is loaded without.
    pub options: LoadOptions,
    /// How long it stays without a request, unless it is the default.
    pub keep_alive: Duration,
    /// Whether its context is more than a stored default.
    pub insists_on_context: bool,
}

/// A model that is in memory.
#[derive(Clone)]
pub struct Resident {
    pub selection: Selection,
    pub model: Arc<LoadedModel>,
    pub plan: Plan,
    /// For planning it again without reading it.
    pub described: Arc<Mutex<Described>>,
    /// Whether it takes no more requests, and goes when it has none.
    is_closing: bool,
}

/// What the page shows.
#[derive(Clone)]
pub enum Status {
    Idle,
    Loading(Selection),
    Ready(Box<Resident>),
    Failed(Selection, Error),
}

pub struct Loader {
    pub registry: Arc<Registry>,
    pub options: ServeOptions,
    /// The budget while there is no model, if the user gave one.
    pub budget: Option<u64>,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// The model that the server was started with, or that the app has chosen. It answers unknown
    /// names, and stays for as long as no other needs its memory.
    default: Option<Selection>,
    /// Why that is not loaded.
    failure: Option<Error>,
    /// If that is because its files have changed.
    restoration: Option<Restoration>,
    residents: Vec<Resident>,
    /// A load stays at the front while it runs, and is given up if it is taken out.
    queue: VecDeque<Load>,
    /// The id and the model of the load that runs.
    loading: Option<(u64, String)>,
    loads: u64,
    /// How the server ends, once it is ending.
    ending: Option<Result<()>>,
    /// As it last was with no model in it.
    memory: Memory,
    /// Whether graphics drivers are in the process, which they never leave.
    has_drivers: bool,
    /// For drivers that came after the last plan was made.
    for_drivers: Option<Reservation>,
}

struct Load {
    id: u64,
    selection: Selection,
    waiters: Vec<Waiter>,
    /// Whether the user asked for it, and not only a request.
    is_chosen: bool,
    /// Whether it is kept from the GPU that its settings ask for, since it is taken to make embeddings.
    is_aside: bool,
}

struct Waiter {
    need: Need,
    sender: oneshot::Sender<Result<Lease, Refusal>>,
}

impl Waiter {
    fn is_closed(&self) -> bool {
        self.sender.is_closed()
    }
}

impl Resident {
    fn stop(&mut self) {
        self.is_closing = true;
        let _ = self.model.jobs.send(Job::Stop);
    }

    fn is_on_gpu(&self) -> bool {
        self.plan.is_on_gpu
    }

    fn embeds(&self) -> bool {
        self.model.served.preparer.embedding_size.is_some()
    }

    /// Whether it would see images if it were loaded again.
    fn could_see(&self) -> bool {
        match self.plan.vision {
            Sight::NotLoaded => true,
            Sight::NotInstalled => has_encoder_part(&self.selection.path),
            Sight::Blind | Sight::Loaded => false,
        }
    }
}

impl State {
    fn is_default(&self, name: &str) -> bool {
        self.default.as_ref().is_some_and(|it| it.name == name)
    }

    fn open(&self) -> impl Iterator<Item = &Resident> {
        self.residents.iter().filter(|it| !it.is_closing)
    }

    /// Among the models that make embeddings, or among the others.
    fn latest(&self, embeds: bool) -> Option<&Resident> {
        self.open().filter(|it| it.embeds() == embeds).min_by_key(|it| it.model.unused_for())
    }

    /// `None` for a model that stays.
    fn time_left(&self, Resident { selection, model, .. }: &Resident) -> Option<Duration> {
        let expires = selection.keep_alive != Duration::MAX && !self.is_default(&selection.name);
        expires.then(|| selection.keep_alive.saturating_sub(model.unused_for().unwrap_or_default()))
    }

    fn enqueue(&mut self, selection: Selection, is_chosen: bool) -> &mut Load {
        self.loads += 1;
        let waiters = Vec::new();
        self.queue.push_back(Load {
            id: self.loads,
            selection,
            waiters,
            is_chosen,
            is_aside: false,
        });
        self.queue.back_mut().expect("it was just added")
    }

    /// The load of this model that meets a need, which is queued if there is none.
    fn load_for(
        &mut self,
        name: &str,
        need: Need,
        select: impl FnOnce() -> Result<Selection, Refusal>,
    ) -> Result<&mut Load, Refusal> {
        let (sees, running) = (need == Need::Vision, self.loading.as_ref().map(|it| it.0));
        let suits =
            |load: &Load| !sees || load.selection.options.vision || Some(load.id) != running;
        if let Some(at) = self.queue.iter().position(|it| it.selection.name == name && suits(it)) {
            self.queue[at].selection.options.vision |= sees;
            return Ok(&mut self.queue[at]);
        }
        let open = self.open().map(|it| &it.selection).find(|it| it.name == name).cloned();
        // The default must come back even if the client that had it unloaded hangs up.
        let is_chosen = open.is_some() && self.is_default(name);
        let mut selection = open.map_or_else(select, Ok)?;
        let options = &mut selection.options;
        options.vision |= sees;
        // On a GPU, it would take the place of the model that is there.
        let is_aside = need == Need::Embeddings
            && options.device == Device::Auto
            && options.device.loads_drivers()
            && self.open().any(|it| !it.embeds());
        if is_aside {
            options.device = Device::Cpu;
        }
        let load = self.enqueue(selection, is_chosen);
        load.is_aside = is_aside;
        Ok(load)
    }

    /// Ends the requests for these models, running or waiting, and has them unloaded.
    fn stop(&mut self, which: impl Fn(&str) -> bool) {
        self.queue.retain(|load| !which(&load.selection.name));
        self.residents.iter_mut().filter(|it| which(&it.selection.name)).for_each(Resident::stop);
    }

    fn set_default(&mut self, selection: Option<Selection>) {
        if let Some(before) = std::mem::replace(&mut self.default, selection) {
            self.stop(|name| name == before.name);
        }
        (self.failure, self.restoration) = (None, None);
    }

    /// Stops the models that are closing or have expired, if they have no request.
    fn sweep(&mut self) {
        for at in 0..self.residents.len() {
            let resident = &self.residents[at];
            let is_due = resident.is_closing || self.time_left(resident) == Some(Duration::ZERO);
            if is_due && resident.model.unused_for().is_some() {
                self.residents[at].stop();
            }
        }
    }

    fn is_wanted(&self) -> bool {
        let is_awaited =
            |load: &Load| load.is_chosen || load.waiters.iter().any(|it| !it.is_closed());
        let id = self.loading.as_ref().map(|it| it.0);
        self.queue.front().is_some_and(|load| Some(load.id) == id && is_awaited(load))
    }
}

impl Loader {
    pub fn new(options: &ServeOptions, budget: Option<u64>) -> Arc<Self> {
        Ledger::limit_heap_retention();
        let state = State {
            default: None,
            failure: None,
            restoration: None,
            residents: Vec::new(),
            queue: VecDeque::new(),
            loading: None,
            loads: 0,
            ending: None,
            memory: Memory::detect(),
            has_drivers: false,
            for_drivers: None,
        };
        let (options, changed) = (options.clone(), Condvar::new());
        let loader =
            Self { registry: Registry::new(), options, budget, state: state.into(), changed };
        loader.measure(&mut loader.state.lock());
        Arc::new(loader)
    }

    /// Refuses a budget that the server alone would pass.
    pub fn check_budget(budget: Option<u64>) -> Result<()> {
        let least = IDLE_BYTES + WORKING_BYTES;
        if budget.is_none_or(|budget| budget >= least) {
            return Ok(());
        }
        let least = least >> 20;
        let cause = format!("the server needs {least} MiB before it has loaded any model.");
        Err(Error::new(ErrorKind::Budget, cause).advise(
            "Raise --memory, or leave it out.",
            "Raise `LoadOptions::memory`, or leave it out.",
        ))
    }

    /// With no model, the system's memory tells the default budget, and the ledger has all of it.
    fn measure(&self, state: &mut State) {
        if !state.residents.is_empty() || state.loading.is_some() {
            return;
        }
        state.memory = Memory::detect();
        let drivers =
            u64::from(state.has_drivers && state.for_drivers.is_none()) * IDLE_DRIVER_BYTES;
        let free = self.budget.unwrap_or(state.memory.spare).saturating_sub(IDLE_BYTES + drivers);
        self.registry.ledger.set_vacant_capacity(free.max(WORKING_BYTES));
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let outcome = change(&mut self.state.lock());
        self.changed.notify_all();
        outcome
    }

    /// Reserves memory for a job beside the models. Returns once the engines have freed it, which
    /// they do between two layers.
    pub fn reserve(&self, job: &str, bytes: u64) -> Result<Reservation> {
        let (mut memory, mut start) = (self.registry.ledger.reservation(), Instant::now());
        while let Err(shortage) = memory.reserve(bytes) {
            if self.state.lock().loading.is_some() {
                start = Instant::now();
            } else if shortage != Shortage::Busy || start.elapsed() > RESERVE_TIMEOUT {
                let error = shortage.public().prefixed(format!("there is no memory for {job}"));
                let unload = "Or unload the model first.";
                return Err(error.advise(unload, unload));
            }
            std::thread::sleep(RESERVE_TIMEOUT / 100);
        }
        pollster::block_on(memory.granted());
        Ok(memory)
    }

    /// The program that is to plan with these options, if planning would load drivers here.
    pub fn planner_for(&self, options: &LoadOptions) -> Option<&Path> {
        let loads_drivers = options.device.loads_drivers() && !self.state.lock().has_drivers;
        self.options.planner.as_deref().filter(|_| loads_drivers)
    }

    /// What a plan with these options must count. Reserves memory for the drivers that planning loads.
    pub fn before_planning(&self, options: &LoadOptions) -> Result<Overhead> {
        if options.device.loads_drivers() && !self.state.lock().has_drivers {
            let memory = self.reserve("graphics drivers", IDLE_DRIVER_BYTES)?;
            let mut state = self.state.lock();
            if !std::mem::replace(&mut state.has_drivers, true) {
                state.for_drivers = Some(memory);
            }
        }
        Ok(Overhead { drivers: self.state.lock().has_drivers, ..Overhead::default() })
    }

    /// Of the default model, or if that is not on its way, of the one that was used last. No model
    /// that makes embeddings counts.
    pub fn status(&self) -> Status {
        let state = self.state.lock();
        let resident = state.open().find(|it| state.is_default(&it.selection.name) && !it.embeds());
        match (&state.default, &state.failure) {
            (Some(it), _) if state.queue.iter().any(|load| load.selection.name == it.name) => {
                Status::Loading(it.clone())
            }
            (Some(it), Some(error)) => Status::Failed(it.clone(), error.clone()),
            _ => resident
                .or(state.latest(false))
                .map_or(Status::Idle, |it| Status::Ready(it.clone().into())),
        }
    }

    pub fn default(&self) -> Option<Selection> {
        self.state.lock().default.clone()
    }

    /// The model for a request that names none.
    pub fn unnamed(&self, need: Need) -> Option<Selection> {
        let state = self.state.lock();
        let latest = state.latest(need == Need::Embeddings).map(|it| &it.selection);
        let embeds =
            state.residents.iter().any(|it| it.embeds() && state.is_default(&it.selection.name));
        let default = state.default.as_ref();
        if embeds == (need == Need::Embeddings) { default.or(latest) } else { latest.or(default) }
            .cloned()
    }

    /// Each with the time that it has left.
    pub fn residents(&self) -> Vec<(Resident, Option<Duration>)> {
        let state = self.state.lock();
        state.residents.iter().map(|it| (it.clone(), state.time_left(it))).collect()
    }

    /// What the next model can have.
    pub fn memory(&self) -> Memory {
        let mut state = self.state.lock();
        self.measure(&mut state);
        state.memory
    }

    pub fn check_health(&self) -> Result<(), Unavailable> {
        let state = self.state.lock();
        if state.restoration.is_some() {
            return Err(Unavailable::FilesChanged);
        } else if state.failure.is_some() || state.queue.iter().any(|load| load.is_chosen) {
            return Err(Unavailable::NoModel);
        }
        state.residents.iter().try_for_each(|it| match it.model.check_health() {
            // The next request loads any other model anew.
            Err(Unavailable::FilesChanged) if !state.is_default(&it.selection.name) => Ok(()),
            health => health,
        })
    }

    /// Makes a model the default, and loads it anew. The requests for it and for the earlier one end.
    pub fn choose(&self, selection: Selection) {
        self.change(|state| {
            state.set_default(Some(selection.clone()));
            state.stop(|name| name == selection.name);
            if state.ending.is_none() {
                state.enqueue(selection, true);
            }
        });
    }

    /// Has a model that is loaded take up its encoder, once its requests have ended.
    pub fn add_vision(&self, name: &str) {
        self.change(|state| {
            let open = state.open().find(|it| it.selection.name == name && it.could_see());
            if let Some(mut selection) = open.map(|it| it.selection.clone()) {
                selection.options.vision = true;
                state.enqueue(selection, true);
            }
        });
    }

    /// Leaves the server without a default, if this model is that, and unloads it.
    pub fn dismiss(&self, name: &str) {
        self.change(|state| {
            if state.is_default(name) {
                state.set_default(None);
            }
            state.stop(|other| other == name);
        });
    }

    /// Ends a model's requests, unloads it, and waits until its files are closed.
    pub fn unload(&self, name: &str) {
        self.change(|state| state.stop(|other| other == name));
        // Someone may ask for it again meanwhile, and then it stays.
        self.changed.wait_while(&mut self.state.lock(), |state| {
            state.residents.iter().any(|it| it.is_closing && it.selection.name == name)
                || state.loading.as_ref().is_some_and(|it| it.1 == name) && !state.is_wanted()
        });
    }

    /// Has a model unloaded once its requests have ended.
    pub fn retire(&self, name: &str) {
        self.change(|state| {
            state.residents.iter_mut().for_each(|it| it.is_closing |= it.selection.name == name);
            state.sweep();
        });
    }

    pub fn shut_down(&self) {
        self.end(Ok(()));
    }

    /// The first error stands.
    fn end(&self, outcome: Result<()>) {
        self.change(|state| {
            state.ending = Some(state.ending.take().unwrap_or(Ok(())).and(outcome));
            state.stop(|_| true);
        });
    }

    /// `select` is called if the model has to be loaded.
    pub fn lease(
        &self,
        name: &str,
        &Wanted { keep_alive, need, .. }: &Wanted,
        select: impl FnOnce() -> Result<Selection, Refusal>,
    ) -> Result<PendingLease, Refusal> {
        let (sender, pending) = oneshot::channel();
        let mut state = self.state.lock();
        let is_default = state.is_default(name);
        if state.ending.is_some() {
            return Err(Refusal::stopping());
        } else if let Some(error) =
            state.failure.as_ref().filter(|_| is_default && state.restoration.is_some())
        {
            return Err(Refusal::unavailable(error.command_message()));
        }
        if let Some(resident) = state.residents.iter_mut().find(|it| it.selection.name == name) {
            match resident.model.check_files() {
                Err(error) if is_default => return Err(Refusal::unavailable(error.to_string())),
                Err(_) => resident.stop(),
                Ok(()) if resident.is_closing || need == Need::Vision && resident.could_see() => {}
                Ok(()) => {
                    resident.selection.keep_alive =
                        keep_alive.unwrap_or(resident.selection.keep_alive);
                    drop(sender.send(Ok(resident.model.lease())));
                    self.changed.notify_all();
                    return Ok(pending);
                }
            }
        }
        state.queue.iter_mut().for_each(|load| load.waiters.retain(|it| !it.is_closed()));
        if state.queue.iter().map(|load| load.waiters.len()).sum::<usize>() > self.options.queue {
            return Err(Refusal::queue_full());
        }
        let load = state.load_for(name, need, select)?;
        load.selection.keep_alive = keep_alive.unwrap_or(load.selection.keep_alive);
        load.waiters.push(Waiter { need, sender });
        self.changed.notify_all();
        Ok(pending)
    }

    /// Loads and unloads models until the server is shut down. `on_chosen` hears of each that the
    /// user asked for, before its first request.
    pub fn run(self: &Arc<Self>, on_chosen: impl Fn(&Selection)) {
        let mut state = self.state.lock();
        while state.ending.is_none() {
            state.sweep();
            if !state.queue.is_empty() {
                if let Err(error) = MutexGuard::unlocked(&mut state, || self.load_next(&on_chosen))
                {
                    tracing::info!("{}", error.command_message());
                }
                continue;
            } else if state.restoration.is_none() && state.residents.is_empty() {
                self.changed.wait(&mut state);
                continue;
            }
            self.changed.wait_for(&mut state, POLL_INTERVAL);
            let Some(mut restoration) = state.restoration.clone() else { continue };
            let loads = state.loads;
            let is_current = |state: &State| {
                state.loads == loads && state.ending.is_none() && state.restoration.is_some()
            };
            let goes_on = || is_current(&self.state.lock());
            let is_restored = MutexGuard::unlocked(&mut state, || restoration.is_done(goes_on));
            if is_current(&state) && is_restored {
                tracing::info!("The model's files are as they were, so it is loaded again.");
                let selection = state.default.clone().expect("only the default is restored");
                (state.failure, state.restoration) = (None, None);
                state.enqueue(selection, true);
            } else if is_current(&state) {
                state.restoration = Some(restoration);
            }
        }
    }

    /// Unloads every model, and tells how that went.
    pub fn finish(&self) -> Result<()> {
        self.shut_down();
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| !state.residents.is_empty());
        state.ending.clone().unwrap_or(Ok(()))
    }

    /// Runs the first load of the queue.
    pub fn load_next(self: &Arc<Self>, on_chosen: impl Fn(&Selection)) -> Result<()> {
        let mut state = self.state.lock();
        let Some(&Load { id, ref selection, is_chosen, .. }) = state.queue.front() else {
            return Ok(());
        };
        let selection = selection.clone();
        state.loading = Some((id, selection.name.clone()));
        let outcome = MutexGuard::unlocked(&mut state, || {
            let running = self.open(&selection, is_chosen)?;
            if is_chosen && self.is_wanted() {
                on_chosen(&selection);
            }
            Ok(running)
        });
        let load = state.queue.pop_front_if(|load| load.id == id);
        let outcome = match (outcome, load) {
            (Ok(Some(running)), Some(load)) => {
                self.start(&mut state, load, running);
                Ok(())
            }
            // A request came just after the load was given up.
            (Ok(None), Some(load)) if load.waiters.iter().any(|it| !it.is_closed()) => {
                state.queue.push_front(load);
                Ok(())
            }
            (Err::<_, Error>(error), Some(load)) => {
                let message =
                    format!("cannot load {}: {}", selection.served_name, error.command_message());
                // A model that has no room for its encoder still answers without.
                let was_for_image = load.selection.options.vision;
                let (failed, others): (Vec<_>, Vec<_>) = load
                    .waiters
                    .into_iter()
                    .partition(|it| it.need == Need::Vision || !was_for_image);
                for waiter in failed {
                    drop(waiter.sender.send(Err(Refusal::unavailable(&message))));
                }
                if was_for_image {
                    let mut selection = load.selection;
                    selection.options.vision = false;
                    state.enqueue(selection, is_chosen).waiters = others;
                } else if state.is_default(&selection.name) {
                    state.failure = Some(error.clone());
                }
                Err(error)
            }
            (outcome, _) => {
                MutexGuard::unlocked(&mut state, || drop(outcome));
                Ok(())
            }
        };
        state.loading = None;
        self.measure(&mut state);
        self.changed.notify_all();
        outcome
    }

    /// Lets the requests in, and gives the worker its thread.
    fn start(self: &Arc<Self>, state: &mut State, load: Load, running: Running) {
        let (Load { mut selection, mut waiters, is_aside, .. }, loader) = (load, self.clone());
        let Running { worker, opened: Opened { model, plan, described }, restoration, share } =
            running;
        if state.is_default(&selection.name) {
            state.failure = None;
        }
        selection.options.vision = plan.vision == Sight::Loaded;
        // Those that came with an image meanwhile need no other load, unless it would add an encoder.
        state.queue.retain_mut(|later| {
            let is_met = later.selection.name == selection.name
                && !later.is_chosen
                && plan.vision != Sight::NotLoaded;
            waiters.extend(later.waiters.extract_if(.., |_| is_met));
            !is_met
        });
        waiters.into_iter().for_each(|waiter| drop(waiter.sender.send(Ok(model.lease()))));
        let is_closing = is_aside && model.served.preparer.embedding_size.is_none();
        self.registry.register(model.clone());
        let name = selection.name.clone();
        state.residents.push(Resident { selection, model, plan, described, is_closing });
        let work = with_current_log(move || {
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| worker.run()));
            match outcome {
                Ok(outcome) => loader.remove(&name, outcome, restoration, share),
                Err(_) => {
                    loader.end(Err(Error::new(
                        ErrorKind::Io,
                        format!("the engine of {name} crashed."),
                    )));
                    loader.remove(&name, Ok(()), restoration, share);
                }
            }
        });
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
        thread.spawn(work).expect("the system has a thread to spare");
    }

    /// For a model whose worker has ended. Its `share` goes after all that it stands for.
    fn remove(
        &self,
        name: &str,
        outcome: siskin_engine::Result<()>,
        restoration: Restoration,
        share: impl Send,
    ) {
        self.change(|state| {
            let at = state.residents.iter().position(|it| it.selection.name == name);
            let Resident { model, is_closing, .. } =
                state.residents.remove(at.expect("it is resident"));
            self.registry.unregister(&model);
            match (outcome, &mut state.ending) {
                (Ok(()), None) => tracing::info!("Unloaded {}.", model.served.name),
                (Ok(()), Some(_)) => {}
                (Err(error), _) if error.is_change() => {
                    tracing::error!("{}", error.to_public());
                    if state.is_default(name) && !is_closing {
                        (state.failure, state.restoration) =
                            (Some(error.public()), Some(restoration));
                    }
                }
                (Err(error), Some(ending)) => *ending = Err(error.public()),
                (Err(error), None) => tracing::warn!("{}", error.public().command_message()),
            }
            drop((model, share));
            self.measure(state);
        });
    }

    /// Whether the load that runs should go on.
    pub(super) fn is_wanted(&self) -> bool {
        self.state.lock().is_wanted()
    }

    /// Waits until these models have ended their requests and are unloaded. False if the load that
    /// runs is given up first.
    fn drain(&self, which: impl Fn(&Resident) -> bool) -> bool {
        let mut state = self.state.lock();
        while state.is_wanted() && state.residents.iter().any(&which) {
            state.residents.iter_mut().for_each(|it| it.is_closing |= which(it));
            state.sweep();
            self.changed.wait_for(&mut state, QUICK_POLL_INTERVAL);
        }
        state.is_wanted()
    }

    /// Unloads the model that has gone unused for longest, and the default only if it is the last.
    /// False if there is none, or the load is given up.
    pub(super) fn evict(&self) -> bool {
        let state = self.state.lock();
        let rank = |it: &&Resident| {
            (it.is_closing, !state.is_default(&it.selection.name), it.model.unused_for())
        };
        let victim = state.residents.iter().max_by_key(rank).map(|it| it.selection.name.clone());
        drop(state);
        victim.is_some_and(|name| self.drain(|it| it.selection.name == name))
    }

    /// Unloads the models that this one cannot be beside whatever the budget. Returns what its plan
    /// must count, or `None` if the load is given up.
    pub(super) fn clear_way(
        &self,
        Selection { name, options, .. }: &Selection,
    ) -> Option<Overhead> {
        let (wants_gpu, state) = (options.device.loads_drivers(), self.state.lock());
        // Every plan must count the drivers, and a model on a GPU takes all that is free there.
        let brings_drivers = state.for_drivers.is_some() || wants_gpu && !state.has_drivers;
        drop(state);
        let is_in_way = |it: &Resident| {
            brings_drivers || wants_gpu && it.is_on_gpu() || it.selection.name == *name
        };
        self.drain(is_in_way).then_some(())?;
        let mut state = self.state.lock();
        if state.residents.is_empty() {
            (state.for_drivers, state.memory) = (None, Memory::detect());
        }
        state.has_drivers |= wants_gpu;
        let spare = Some(state.memory.spare);
        Some(Overhead { drivers: state.has_drivers, spare, working_bytes: 0 })
    }

    pub(super) fn has_residents(&self) -> bool {
        !self.state.lock().residents.is_empty()
    }

    /// Removes all that this server and the others of its store keep of prompts.
    pub fn clear_prompts(&self) -> Result<()> {
        let cleared = self.options.clear_prompts();
        self.registry.refresh();
        cleared
    }
}
