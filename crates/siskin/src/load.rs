//! From files and options to a device and a plan.

use std::cell::Cell;
use std::sync::Arc;

use siskin_engine::{
    Demand, DeviceError, InputSpan, Phase, PlanRequest, ReadOptions, Runner, Tier,
};
use siskin_model::{Checkpoint, Folder, Integers, LocalFolder, Spec, Storage, describe};
use siskin_pager::{Access, Checksums, Extent, Reader};
use siskin_runtime::{ImageEncoder, Sight};
use siskin_store::{Location, Preview};
use siskin_text::Text;

use crate::advice::{Internal, budget_names, use_anyway};
use crate::backends::{Checks, FoundGpu, MemoryKind, OpenDevice, cpu};
use crate::drafter::Drafting;
use crate::memory::Memory;
use crate::vision::{PlannedTower, Seeing, sight_at};
use crate::working::{IDLE_DRIVER_BYTES, Overhead, USED_DRIVER_BYTES, Working};
use crate::{Device, Draft, Error, ErrorKind, Io, LoadOptions, Plan, Result, Routing, devices};

const MAX_PARALLEL: usize = 64;
/// What the default leaves free of a card, for the driver and the desktop.
const CARD_RESERVE_BYTES: u64 = 384 << 20;

/// A model whose headers and tokenizer have been read.
pub(crate) struct Described {
    pub spec: Arc<Spec>,
    storage: Storage,
    /// One that cannot be used is passed over, since no answer needs it.
    drafting: Result<Option<Drafting>>,
    pub sight: Sight,
    pub seeing: Option<Seeing>,
    pub text: Result<Text>,
    text_bytes: u64,
    checksums: Arc<Checksums>,
    /// What the checksums take, or will once the model is installed.
    checksum_bytes: u64,
    pub overhead: Overhead,
}

/// A device and a plan for it, with nothing large allocated.
pub(crate) struct Planned {
    device: OpenDevice,
    plan: siskin_engine::Plan,
    drafting: Option<Drafting>,
    tower: Option<PlannedTower>,
    pub summary: Plan,
}

/// What a plan's engine needs of a ledger that it shares.
#[derive(Clone, Copy)]
pub(crate) struct Needs {
    pub demand: Demand,
    /// What it holds when it has just been loaded.
    pub loading: u64,
}

/// The second budget if there is one, and how much of it is the host's memory after all.
fn card_budget(memory: MemoryKind, given: Option<u64>) -> (Option<u64>, u64) {
    match memory {
        MemoryKind::Host => (None, 0),
        MemoryKind::Unified => (given, given.unwrap_or(0)),
        MemoryKind::Card { free_bytes } => {
            (given.or(Some(free_bytes.saturating_sub(CARD_RESERVE_BYTES))), 0)
        }
    }
}

impl Planned {
    /// Refuses a plan that would take more than there is.
    fn check_memory(&self) -> Result<()> {
        let Plan { budget_bytes, parts, gpu, device, .. } = &self.summary;
        let host = (budget_bytes - parts.unused_bytes, Memory::detect().limit);
        let mut needs = vec![(host, Tier::Host, "the process")];
        if let (MemoryKind::Card { free_bytes }, Some(gpu)) = (self.device.memory, gpu) {
            needs.push((
                (gpu.budget_bytes - gpu.parts.unused_bytes, free_bytes),
                Tier::Card,
                device,
            ));
        }
        let Some(((used, limit), tier, owner)) =
            needs.into_iter().find(|((used, limit), ..)| used > limit)
        else {
            return Ok(());
        };
        let [used, limit] = [used.div_ceil(1 << 20), limit >> 20];
        let message =
            format!("this budget would take {used} MiB, but {owner} can have only {limit} MiB.");
        let (flag, option) = budget_names(tier);
        Err(Error::new(ErrorKind::Budget, message).advise(
            format!("Lower {flag}, or leave it out."),
            format!("Lower {option}, or leave it out."),
        ))
    }
}

impl Described {
    pub fn at(location: &Location) -> Result<Self> {
        let (checkpoint, checksums) = location.read().map_err(Internal::public)?;
        let described = Self::new(&location.folder, checkpoint, checksums.bytes(), Some(location))?;
        Ok(Self { checksums: Arc::new(checksums), ..described })
    }

    /// The same with the image encoder, if the options ask for that.
    pub fn for_options(location: &Location, options: &LoadOptions) -> Result<Self> {
        let mut described = Self::at(location)?;
        if !options.vision {
            return Ok(described);
        } else if described.sight != Sight::NotLoaded {
            return Err(siskin_runtime::Error::Sight(described.sight).public());
        }
        let seeing = Seeing::find(location, &described.spec, options.image_tokens)?;
        let text = described.text.as_ref().map_err(Clone::clone)?;
        let token = text.tokenizer.marker(seeing.vision.placeholder());
        let token = token.ok_or_else(|| siskin_runtime::Error::Sight(Sight::Blind).public())?;
        let drafting = described.drafting.iter_mut().flatten().map(|it| &mut it.spec);
        for spec in drafting.chain([&mut described.spec]) {
            *spec = seeing.vision.adapt(spec, token).into();
        }
        Ok(Self { sight: Sight::Loaded, seeing: Some(seeing), ..described })
    }

    /// A model as it would be installed, which can be planned and not started.
    pub fn before_pull(preview: Preview) -> Result<Self> {
        Self::new(&*preview.folder, preview.checkpoint, preview.checksum_bytes, None)
    }

    fn new(
        folder: &dyn Folder,
        checkpoint: Checkpoint,
        checksum_bytes: u64,
        location: Option<&Location>,
    ) -> Result<Self> {
        let (spec, storage) = describe(&checkpoint).map_err(Internal::public)?;
        let drafting =
            location.map_or(Ok(None), |it| Drafting::find(it, &checkpoint, &spec, &storage));
        let sight = sight_at(location, &spec, &checkpoint);
        let text = Text::load(folder, checkpoint, &spec).map_err(Internal::public);
        let text_bytes = text.as_ref().map_or(0, |text| text.tokenizer.heap_bytes() as u64);
        let (spec, checksums) = (Arc::new(spec), Arc::default());
        Ok(Self {
            spec,
            storage,
            drafting,
            sight,
            seeing: None,
            text,
            text_bytes,
            checksums,
            checksum_bytes,
            overhead: Overhead::default(),
        })
    }

    /// Takes its text out. A plan needs only the sizes of its large parts.
    pub fn for_planning(self) -> (Self, Result<Text>) {
        let text = Err(Error::new(ErrorKind::Unsupported, "the model is only being planned."));
        (Self { text, checksums: Arc::default(), ..self }, self.text)
    }

    /// Plans for the device that the options ask for, and passes that to `next`. Where they leave
    /// a choice, a device that fails at either gives way to the next.
    pub fn on_device<T>(
        &self,
        options: &LoadOptions,
        checks: Checks,
        next: impl Fn(Planned) -> Result<T>,
    ) -> Result<T> {
        // What the drivers hold if the CPU is used after all.
        let driver_bytes = Cell::new(IDLE_DRIVER_BYTES);
        let tower = self.seeing.as_ref().map(|seeing| &seeing.vision.tower);
        let on_gpu = |gpu: &FoundGpu| {
            let plan = |checks| {
                let device = gpu.adapter.open_for(&self.spec, tower, options, checks)?;
                let planned = self.plan(device, options, 0)?;
                if options.device == Device::Auto { worthwhile(planned) } else { Ok(planned) }
            };
            // Checks take memory too, so they wait until the model is known to fit.
            let planned = plan(Checks::None)?;
            let (Some(bytes), Checks::Missing) = (planned.device.pending_check_bytes, checks)
            else {
                return Ok(planned);
            };
            if planned.summary.budget_bytes < planned.summary.least_load_bytes + bytes {
                return Err(use_anyway(
                    ErrorKind::Budget,
                    "the budget is too small to time it against the CPU.",
                ));
            }
            drop(planned);
            driver_bytes.set(USED_DRIVER_BYTES);
            plan(checks)
        };
        let on_cpu = |drivers| self.plan(cpu::open(&self.spec, options)?, options, drivers);
        let mut failures: Vec<(Device, Error)> = Vec::new();
        let after = |failures: &[(Device, Error)], mut planned: Planned| {
            let reasons = failures
                .iter()
                .map(|(device, error)| format!("{device}: {}", error.command_message()));
            planned.summary.passed_over.splice(..0, reasons);
            next(planned)
        };
        let any = match options.device {
            device if !device.loads_drivers() => {
                return next(on_cpu(u64::from(self.overhead.drivers) * IDLE_DRIVER_BYTES)?);
            }
            Device::Auto | Device::Gpu => options.device == Device::Gpu,
            named => return next(on_gpu(&devices::named(named)?)?),
        };
        for found in devices::gpus().filter(|gpu| any || !gpu.is_software) {
            match on_gpu(&found).and_then(|planned| after(&failures, planned)) {
                Err(error) if matches!(error.kind(), ErrorKind::Device | ErrorKind::Budget) => {
                    failures.push((found.info.device, error));
                }
                outcome => return outcome,
            }
        }
        if !any {
            return after(&failures, on_cpu(driver_bytes.get())?);
        }
        let absent = Error::new(ErrorKind::Device, "no GPU was found. Install its driver,")
            .advise("or use --device cpu.", "or use `Device::Cpu`.");
        Err(failures.into_iter().next().map_or(absent, |it| it.1))
    }

    fn plan(
        &self,
        mut device: OpenDevice,
        options: &LoadOptions,
        driver_bytes: u64,
    ) -> Result<Planned> {
        let (card_budget, shared_bytes) = card_budget(device.memory, options.gpu_memory);
        if let Some(count) = options.parallel.filter(|count| !(1..=MAX_PARALLEL).contains(count)) {
            let message = format!("is {count}, and must be from 1 to {MAX_PARALLEL}.");
            return Err(Error::invalid_option("--parallel", "LoadOptions::parallel", message));
        }
        let working = Working::new(options, self.spec.vocabulary, self.overhead);
        let request = PlanRequest {
            budget: options
                .memory
                .or(self.overhead.spare)
                .unwrap_or_else(|| Memory::detect().spare),
            card_budget,
            context: options.context,
            sequences: options.parallel.unwrap_or(1),
            shared: options.parallel.is_some() || options.checkpoints,
            other_bytes: driver_bytes + shared_bytes + self.checksum_bytes + working.other_bytes,
            working_bytes: working.bytes - siskin_engine::LEAST_WORKING_BYTES,
            wanted_working_bytes: working.wanted_bytes,
            text_bytes: self.text_bytes,
            other_card_bytes: 0,
        };
        let backend = &*device.backend;
        let plan = |request| siskin_engine::Plan::new(&self.spec, &self.storage, backend, request);
        let has_room = |request| plan(request).is_ok_and(|plan| plan.is_resident(backend));
        let (tower, request) = match &self.seeing {
            Some(seeing) => seeing.plan(backend, request, has_room).map(|it| (Some(it.0), it.1))?,
            None => (None, request),
        };
        let mut plan = plan(request).map_err(Internal::public)?;
        let summarize =
            |plan: &_, device: &_| Plan::new(&self.spec, plan, device, options.routing, self.sight);
        let (mut summary, mut drafting) = (summarize(&plan, &device), None);
        match &self.drafting {
            Ok(Some(found)) if options.draft == Draft::Auto => {
                summary.drafter = Some(false);
                if let Some(with_drafter) = found.plan(backend, request, &plan) {
                    (device.backend, plan) = with_drafter;
                    summary = summary.with_drafter(summarize(&plan, &device));
                    drafting = Some(found.clone());
                }
            }
            Err(error) if options.draft == Draft::Auto => {
                summary.passed_over.push(format!("its drafter: {}", error.command_message()));
            }
            _ => {}
        }
        Ok(Planned { summary, device, plan, drafting, tower })
    }

    pub fn needs(&self, Planned { device, plan, drafting, summary, .. }: &Planned) -> Needs {
        let (spec, storage) = match drafting {
            Some(drafting) => (&drafting.spec, &*drafting.storage),
            None => (&self.spec, &self.storage),
        };
        let (device, working) = (&*device.backend, plan.working_bytes);
        let shared = working + self.overhead.outside_bytes();
        let most = summary.budget_bytes.saturating_sub(shared);
        let busy = most.saturating_sub(plan.reclaimable_bytes);
        if !device.is_elastic() {
            let demand = Demand { working, least: busy, busy, most, weights: 0 };
            return Needs { demand, loading: busy };
        }
        let size = |unit: &Vec<siskin_model::Extent>| {
            let extent = |it: &siskin_model::Extent| Extent {
                file: it.file,
                offset: it.offset,
                length: it.length as usize,
            };
            device.slot_bytes(&Vec::from_iter(unit.iter().map(extent))) as u64
        };
        let experts = spec.moe_layers().flat_map(|moe| &moe.units);
        let experts: u64 = experts.map(|unit| size(&storage.units[unit.0])).sum();
        let dense = storage.units.iter().map(size).sum::<u64>().saturating_sub(experts);
        // The summary's is without the drafter.
        let least = plan
            .host(device)
            .least_budget
            .saturating_sub(shared + device.cache_bytes(plan.context));
        let least = least.min(busy);
        // The engine keeps the page tables of its whole budget out of what it is allowed.
        let slots = (plan.expert_count * (plan.expert_slot_bytes + 1)) as u64;
        let weights = dense + slots + summary.budget_bytes / 512;
        Needs {
            demand: Demand { working, least, busy, most, weights },
            loading: most.min(least + dense),
        }
    }

    pub fn start(
        &self,
        folder: &LocalFolder,
        planned: Planned,
        options: &LoadOptions,
    ) -> Result<(Box<dyn Runner>, Option<ImageEncoder>, Plan)> {
        planned.check_memory()?;
        let Planned { device, plan, drafting, tower, summary } = planned;
        let (spec, storage, checksums) = match &drafting {
            Some(Drafting { spec, storage, checksums }) => (
                spec,
                &**storage,
                self.checksums.followed_by(self.storage.files.len(), checksums).into(),
            ),
            None => (&self.spec, &self.storage, self.checksums.clone()),
        };
        let access = match options.io {
            Io::Auto => None,
            Io::Direct => Some(Access::Direct),
            Io::Buffered => Some(Access::Buffered),
        };
        let on_gpu = !matches!(device.memory, MemoryKind::Host);
        let prefetch = std::env::var_os("SISKIN_LOOKAHEAD").is_none_or(|value| value != "off");
        let reading = ReadOptions {
            access,
            prefetch,
            prefer_cached: options.routing == Routing::Cached,
            checksums: checksums.clone(),
        };
        Self::check_vectors(folder, storage, checksums).map_err(Internal::public)?;
        let runner =
            device.backend.load_engine(spec.clone(), storage, folder, plan, reading.clone());
        let mut runner = runner.map_err(Internal::public)?;
        if on_gpu && options.device == Device::Auto {
            try_out(&mut *runner, spec).map_err(Internal::public)?;
        }
        let reading = ReadOptions { access: Some(runner.access()), ..reading };
        let encoder =
            self.seeing.as_ref().zip(tower).map(|(it, tower)| it.start(folder, tower, reading));
        Ok((runner, encoder.transpose().map_err(Internal::public)?, summary))
    }

    /// The pager checks what it reads, but the small vectors, of floats and of integers, are read without it.
    pub fn check_vectors(
        folder: &LocalFolder,
        storage: &Storage,
        checksums: Arc<Checksums>,
    ) -> siskin_pager::Result<()> {
        let paths = Vec::from_iter(storage.files.iter().map(|name| folder.0.join(name)));
        let reader = Reader::open(&paths, Access::Buffered, checksums)?;
        let vectors = storage.vectors.iter().map(|vector| vector.extent);
        let integers = storage.integers.iter().filter_map(|integers| match integers {
            Integers::Given(_) => None,
            Integers::Stored { extent, .. } => Some(*extent),
        });
        vectors.chain(integers).try_for_each(|vector| {
            let (file, offset, length) = (vector.file, vector.offset, vector.length as usize);
            reader.check(Extent { file, offset, length }, &[])
        })
    }
}

/// A bus is slower than the host's memory, so a GPU that fetches most weights loses to the CPU.
fn worthwhile(planned: Planned) -> Result<Planned> {
    let Plan { parts, gpu, streamed_dense_bytes, .. } = &planned.summary;
    if *streamed_dense_bytes <= gpu.as_ref().map_or(parts, |gpu| &gpu.parts).dense_bytes {
        return Ok(planned);
    }
    Err(use_anyway(ErrorKind::Budget, "it holds less than half of the shared weights."))
}

/// Runs a token in each phase, since a driver compiles a kernel only when it is first needed.
fn try_out(runner: &mut dyn Runner, spec: &Spec) -> siskin_engine::Result<()> {
    if spec.encoder.is_some() {
        runner.begin_texts(&[vec![0]])?;
        while runner.advance()? {}
        return runner.read_encoding(&mut vec![0.0; spec.hidden_size]);
    }
    for phase in [Phase::Prefill, Phase::Decode] {
        runner.step(phase, &[InputSpan { sequence: 0, tokens: &[0] }])?;
        runner.logits(&[0]).map_err(|error| match error {
            // If the weights are to blame, the CPU will say so.
            siskin_engine::Error::NotFinite => DeviceError::NotFinite.into(),
            other => other,
        })?;
        runner.clear(0)?;
    }
    Ok(())
}
