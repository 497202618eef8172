//! The engine's thread. It loads one model at a time and runs its worker, until another thread
//! sends a command.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use siskin_engine::{Ledger, Reservation, Shortage};
use siskin_runtime::{Epoch, Registry, WORKING_BYTES, Worker};
use siskin_text::SamplingDefaults;

use super::shared::{Shared, load_shared};
use crate::advice::Internal;
use crate::files::ModelFiles;
use crate::load::Described;
use crate::memory::Memory;
use crate::working::{IDLE_DRIVER_BYTES, Overhead};
use crate::{Error, ErrorKind, LoadOptions, Plan, Result, ServeOptions};

/// What the process takes outside its ledger while it has no model.
const IDLE_BYTES: u64 = 28 << 20;
/// How long a job waits for memory that other work has.
const RESERVE_TIMEOUT: Duration = Duration::from_secs(5);
/// How often it looks at files that have changed.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// A model, and how to load it.
#[derive(Clone)]
pub struct Selection {
    /// What the page calls it.
    pub name: String,
    pub path: PathBuf,
    pub options: LoadOptions,
}

/// What the page shows of a loaded model.
#[derive(Clone)]
pub struct ModelDetails {
    pub plan: Plan,
    pub sampling: SamplingDefaults,
    /// For planning it again without reading it.
    pub described: Arc<Mutex<Described>>,
}

#[derive(Clone)]
pub enum Status {
    Idle,
    Loading(Selection),
    Ready(Selection, Box<ModelDetails>),
    Failed(Selection, Error),
}

pub enum Command {
    Load(Box<Selection>),
    Unload,
    Stop,
}

pub struct Loader {
    pub registry: Arc<Registry>,
    pub options: ServeOptions,
    /// The budget while there is no model, if the user gave one.
    budget: Option<u64>,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// The command that the engine's thread has yet to take. A later one replaces any but `Stop`.
    command: Option<Command>,
    status: Status,
    /// As it last was with no model in it.
    memory: Memory,
    /// Whether graphics drivers are in the process, which they never leave.
    has_drivers: bool,
    /// For drivers that came after the last plan was made.
    for_drivers: Option<Reservation>,
}

pub struct Running {
    /// What clients see it as.
    pub name: String,
    worker: Worker,
    files: ModelFiles,
    /// A hash of the files' contents.
    digest: String,
}

impl Status {
    /// The model whose files are open.
    fn open_model(&self) -> Option<&Selection> {
        match self {
            Self::Loading(selection) | Self::Ready(selection, _) => Some(selection),
            Self::Idle | Self::Failed(..) => None,
        }
    }
}

impl State {
    /// The status as it will be once the command has been taken.
    fn next_status(&self) -> Status {
        match &self.command {
            Some(Command::Load(selection)) => Status::Loading(Selection::clone(selection)),
            Some(Command::Unload | Command::Stop) => Status::Idle,
            None => self.status.clone(),
        }
    }
}

impl Loader {
    pub fn new(options: &ServeOptions, load: &LoadOptions) -> Arc<Self> {
        Ledger::limit_heap_retention();
        let (status, memory) = (Status::Idle, Memory::detect());
        let state = State { command: None, status, memory, has_drivers: false, for_drivers: None };
        let (options, changed) = (options.clone(), Condvar::new());
        let budget = load.memory;
        let loader =
            Self { registry: Registry::new(), options, budget, state: state.into(), changed };
        loader.free_budget(&loader.state.lock());
        Arc::new(loader)
    }

    /// Refuses a budget that the server alone would pass.
    pub fn check_budget(load: &LoadOptions) -> Result<()> {
        let least = IDLE_BYTES + WORKING_BYTES;
        if load.memory.is_none_or(|budget| budget >= least) {
            return Ok(());
        }
        let least = least >> 20;
        let cause = format!("the app needs {least} MiB before it has loaded any model.");
        Err(Error::new(ErrorKind::Budget, cause).advise(
            "Raise --memory, or leave it out.",
            "Raise `LoadOptions::memory`, or leave it out.",
        ))
    }

    /// With no model, the ledger has the whole budget.
    fn free_budget(&self, state: &State) {
        let drivers =
            u64::from(state.has_drivers && state.for_drivers.is_none()) * IDLE_DRIVER_BYTES;
        let free = self.budget.unwrap_or(state.memory.spare).saturating_sub(IDLE_BYTES + drivers);
        self.registry.ledger.set_capacity(free.max(WORKING_BYTES), 0);
    }

    /// Reserves memory for a job beside the model. Returns once the engine has freed it, which it
    /// does between two layers.
    pub fn reserve(&self, job: &str, bytes: u64) -> Result<Reservation> {
        let (mut memory, start) = (self.registry.ledger.reservation(), Instant::now());
        while let Err(shortage) = memory.reserve(bytes) {
            if shortage != Shortage::Busy || start.elapsed() > RESERVE_TIMEOUT {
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
        Ok(Overhead { drivers: self.state.lock().has_drivers, working_bytes: 0 })
    }

    pub fn status(&self) -> Status {
        self.state.lock().next_status()
    }

    /// What the next model can have.
    pub fn memory(&self) -> Memory {
        let mut state = self.state.lock();
        if state.status.open_model().is_none() {
            state.memory = Memory::detect();
        }
        state.memory
    }

    /// Any command ends the requests that are running.
    pub fn send(&self, command: Command) {
        self.post(&mut self.state.lock(), command);
    }

    /// Loads a model, unless one is loaded or on its way.
    pub fn load_if_idle(&self, selection: Selection) {
        let mut state = self.state.lock();
        if state.next_status().open_model().is_none() {
            self.post(&mut state, Command::Load(selection.into()));
        }
    }

    /// Unloads a model if it is loaded, and waits until its files are closed.
    pub fn release(&self, name: &str) {
        let mut state = self.state.lock();
        if let Status::Loading(it) | Status::Ready(it, _) | Status::Failed(it, _) =
            state.next_status()
            && it.name == name
        {
            self.post(&mut state, Command::Unload);
        }
        let is_held =
            |state: &mut State| state.status.open_model().is_some_and(|it| it.name == name);
        // Someone may ask for it again meanwhile, and then it stays.
        self.changed.wait_while(&mut state, |state| is_held(state) && state.command.is_some());
    }

    fn post(&self, state: &mut State, command: Command) {
        if !matches!(state.command, Some(Command::Stop)) {
            state.command = Some(command);
        }
        self.registry.unregister();
        self.changed.notify_all();
    }

    /// Runs and changes models until `Stop`, or a failure that is no request's own.
    pub fn run(&self, mut running: Option<Running>, on_ready: impl Fn(&Selection)) -> Result<()> {
        loop {
            let ended = running.take().map_or(Ok(()), |running| self.serve(running));
            self.registry.watch(Arc::default());
            let mut state = self.state.lock();
            match (ended, &state.command) {
                (Err(error), None | Some(Command::Stop)) => return Err(error),
                (Err(error), _) => tracing::warn!("{}", error.command_message()),
                (Ok(()), _) => {}
            }
            if let Status::Ready(..) = state.status {
                (state.status, state.memory) = (Status::Idle, Memory::detect());
            }
            self.free_budget(&state);
            self.changed.notify_all();
            self.changed.wait_while(&mut state, |state| state.command.is_none());
            if matches!(state.command, Some(Command::Stop)) {
                return Ok(());
            }
            (state.status, state.command) = (state.next_status(), None);
            let Status::Loading(selection) = state.status.clone() else { continue };
            drop(state);
            match self.load(selection.clone()) {
                Ok(loaded) => {
                    running = Some(loaded);
                    if let Status::Ready(..) = self.status() {
                        on_ready(&selection);
                    }
                }
                Err(error) => {
                    tracing::info!("cannot load {}: {}", selection.name, error.command_message());
                    self.state.lock().status = Status::Failed(selection, error);
                }
            }
        }
    }

    /// Returns once the model is dropped, and if its files have changed, once there is a command.
    fn serve(&self, Running { worker, files, digest, .. }: Running) -> Result<()> {
        let error = match worker.run() {
            Err(error) if error.is_change() => error.public(),
            outcome => return outcome.map_err(Internal::public),
        };
        tracing::error!("{error}");
        let mut state = self.state.lock();
        let Status::Ready(selection, _) = state.status.clone() else { return Ok(()) };
        state.status = Status::Failed(selection.clone(), error);
        self.free_budget(&state);
        self.changed.notify_all();
        drop(state);
        if self.wait_until_restored(&files, &digest) {
            tracing::info!("The model's files are as they were, so it is loaded again.");
            self.state.lock().command.get_or_insert(Command::Load(selection.into()));
        }
        Ok(())
    }

    /// Gives up at any command.
    fn wait_until_restored(&self, files: &ModelFiles, digest: &str) -> bool {
        let has_no_command = || self.state.lock().command.is_none();
        let mut tried = files.clone();
        while has_no_command() {
            let latest = files.again();
            self.changed.wait_while_for(
                &mut self.state.lock(),
                |it| it.command.is_none(),
                POLL_INTERVAL,
            );
            // Each state of the files is read once, and not while they are being written.
            let is_new = latest.stamps != tried.stamps && latest.check().is_ok();
            if files.check().is_ok() || is_new && latest.still_hold(digest, has_no_command) {
                return true;
            } else if is_new {
                tried = latest;
            }
        }
        false
    }

    /// Removes all that this server and the others of its store keep of prompts.
    pub fn clear_prompts(&self) -> Result<()> {
        let cleared = self.options.clear_prompts();
        self.registry.refresh();
        cleared
    }

    /// Reads as many experts as fit, and then lets requests in.
    pub fn load(&self, selection: Selection) -> Result<Running> {
        let ServeOptions { prompt_cache, think, queue, store, .. } = &self.options;
        let epoch = store.as_ref().map_or_else(Epoch::default, |store| Epoch::read(&store.epoch()));
        let Selection { path, options, .. } = &selection;
        let mut state = self.state.lock();
        // The plan counts the drivers from now on.
        state.for_drivers = None;
        state.has_drivers |= options.device.loads_drivers();
        let working_bytes = self.registry.ledger.freeze(WORKING_BYTES);
        let overhead = Overhead { drivers: state.has_drivers, working_bytes };
        drop(state);
        let Shared { mut scheduler, mut served, plan, files, digest, described } =
            load_shared(path, options, prompt_cache.clone(), epoch, overhead)?;
        let digest = digest.map_or_else(|| files.digest(), Ok)?;
        served.thinking = *think;
        scheduler.set_ledger(self.registry.ledger.clone());
        let is_wanted = || self.state.lock().command.is_none();
        scheduler.warm(&is_wanted).map_err(Internal::public)?;

        let (name, text, capacity) =
            (served.name.clone(), &served.preparer.text, plan.parallel + queue);
        let details =
            ModelDetails { plan, sampling: text.sampling, described: Arc::new(described.into()) };
        let mut state = self.state.lock();
        self.registry.watch(files.stamps.clone());
        let worker = Worker::new(scheduler, served, self.registry.clone(), capacity);
        state.status = Status::Ready(selection, details.into());
        if state.command.is_some() {
            self.registry.unregister();
        }
        Ok(Running { name, worker, files, digest })
    }
}
