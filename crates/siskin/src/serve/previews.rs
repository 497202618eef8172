//! Plans for a model while another may be running, without passing that one's budget.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::{Map, Value, json};
use siskin_engine::Reservation;
use siskin_store::Location;
use siskin_store::settings::LoadSettings;

use super::loader::{Loader, Selection};
use super::preferences::settings_of;
use super::shared::for_many;
use crate::advice::Internal;
use crate::backends::Checks;
use crate::files::reading_bytes;
use crate::load::Described;
use crate::working::{IDLE_DRIVER_BYTES, JOB_BYTES};
use crate::{Error, ErrorKind, LoadOptions, Plan, Result, Routing};

/// A model's description without its tokenizer.
const DESCRIBED_BYTES: u64 = 4 << 20;
/// A budget in which any model has a plan, which then tells its limits.
const AMPLE_BYTES: u64 = 1 << 44;

#[derive(Default)]
pub struct Previews {
    /// A slider asks for the same model again and again.
    latest: Option<(PathBuf, Described, Reservation)>,
    /// For each model, with the choice that they hold for.
    limits: HashMap<PathBuf, (LoadSettings, Option<Limits>)>,
}

#[derive(Clone, Copy, serde::Deserialize)]
pub struct Limits {
    pub least_load_bytes: u64,
    pub max_context: usize,
}

impl Previews {
    /// As `siskin plan --json` prints it.
    pub fn plan(
        &mut self,
        loader: &Loader,
        Selection { path, options, .. }: &Selection,
    ) -> Result<Value> {
        let mut options = for_many(options);
        options.memory = options.memory.or(Some(loader.memory().spare));
        let Some(planner) = loader.planner_for(&options) else {
            return Ok(json!(self.plan_here(loader, path, options)?));
        };
        let is_loaded = loader.has_residents();
        let _memory = is_loaded
            .then(|| loader.reserve("graphics drivers", IDLE_DRIVER_BYTES + JOB_BYTES))
            .transpose()?;
        plan_in_subprocess(planner, path, &options)
    }

    /// What holds whatever the budget. None if the model cannot be planned at all.
    pub fn limits(&mut self, loader: &Loader, selection: &Selection) -> Option<Limits> {
        let mut ample = selection.clone();
        ample.options.memory = Some(AMPLE_BYTES);
        let choice = settings_of(&ample.options);
        if self.limits.get(&ample.path).is_none_or(|known| known.0 != choice) {
            let limits =
                self.plan(loader, &ample).ok().and_then(|it| serde_json::from_value(it).ok());
            self.limits.insert(ample.path.clone(), (choice, limits));
        }
        self.limits[&ample.path].1
    }

    fn plan_here(
        &mut self,
        loader: &Loader,
        path: &Path,
        mut options: LoadOptions,
    ) -> Result<Plan> {
        let (overhead, mut loaded) = (loader.before_planning(&options)?, None);
        for (resident, _) in loader.residents() {
            // What is free on a card now leaves out what this process would give back.
            let Selection { options: running, path: running_path, .. } = resident.selection;
            let held = resident.plan.gpu.as_ref().filter(|_| running.gpu_memory.is_none());
            options.gpu_memory = options.gpu_memory.or(held.map(|gpu| gpu.budget_bytes));
            loaded = loaded.or((running_path == path).then_some(resident.described));
        }
        let plan = |described: &mut Described| {
            described.overhead = overhead;
            described.on_device(&options, Checks::None, |planned| Ok(planned.summary))
        };
        if let Some(described) = loaded {
            return plan(&mut described.lock());
        }
        let latest = match self.latest.take().filter(|latest| latest.0 == *path) {
            Some(latest) => latest,
            None => {
                let mut memory = loader.reserve("reading that model", reading_bytes(path))?;
                let location = Location::at(path).map_err(Internal::public)?;
                let described = Described::at(&location)?.for_planning().0;
                memory.shrink_to(DESCRIBED_BYTES);
                (path.into(), described, memory)
            }
        };
        plan(&mut self.latest.insert(latest).1)
    }

    /// A model's files are about to change.
    pub fn forget(&mut self) {
        *self = Self::default();
    }
}

/// Drivers never leave a process, so a look at a GPU is taken in one that ends.
fn plan_in_subprocess(planner: &Path, model: &Path, options: &LoadOptions) -> Result<Value> {
    let flags = [
        options.memory.map(|bytes| format!("--memory={bytes}B")),
        options.gpu_memory.map(|bytes| format!("--gpu-memory={bytes}B")),
        options.context.map(|tokens| format!("--context={tokens}")),
        options.parallel.map(|count| format!("--parallel={count}")),
        options.threads.map(|count| format!("--threads={count}")),
        Some(format!("--device={}", options.device)),
        (options.routing == Routing::Cached).then(|| "--routing=cached".into()),
    ];
    let failed = |cause: &dyn std::fmt::Display| {
        Error::new(ErrorKind::Device, format!("cannot plan for a GPU: {cause}. Use --device cpu."))
    };
    let mut command = Command::new(planner);
    command.args(["plan", "--json", "--no-config"]).args(flags.into_iter().flatten()).arg(model);
    let output = command.stdin(Stdio::null()).output().map_err(|error| failed(&error))?;
    let log = String::from_utf8_lossy(&output.stderr);
    match log.lines().rev().find_map(|line| line.strip_prefix("error: ")) {
        _ if output.status.success() => {
            let mut plan: Map<_, _> =
                serde_json::from_slice(&output.stdout).map_err(|it| failed(&it))?;
            plan.shift_remove("settings");
            Ok(plan.into())
        }
        Some(message) => Err(Error::new(ErrorKind::Device, message)),
        None => Err(failed(&output.status)),
    }
}
