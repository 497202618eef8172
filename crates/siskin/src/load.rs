//! From files and options to a device and a plan.

use std::num::NonZero;
use std::sync::Arc;

use serde::Serialize;
use siskin_cpu::{Cpu, Isa};
use siskin_engine::{Engine, Footprint, Reading, Request, Runner};
use siskin_model::{Checkpoint, Folder, LocalFolder, Spec, Storage, describe};
use siskin_pager::{Access, Checksums, Extent, Reader};
use siskin_store::{Location, Preview};
use siskin_text::Text;
use siskin_wgpu::{Adapter, Gpu};

use crate::error::Internal;
use crate::memory::Memory;
use crate::{Error, ErrorKind, Plan, Result};

const MAX_THREADS: usize = 1024;
/// What graphics drivers leave in a process that looked for a GPU and then did without.
const IDLE_DRIVER_BYTES: u64 = 64 << 20;

/// Where a model computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// A hardware GPU if there is one that holds the model's shared weights, and else the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The best GPU, even if it is emulated in software.
    Gpu,
}

/// How weights are read from disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Io {
    /// Direct, unless buffered reads measure clearly faster or direct ones do not work.
    #[default]
    Auto,
    /// Around the system's page cache.
    Direct,
    /// Through the system's page cache, which the budget does not bound.
    Buffered,
}

/// How to load a model.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LoadOptions {
    /// The budget in bytes, for a process that holds this model and little else. By default,
    /// what is available less some room for the system.
    pub memory: Option<u64>,
    /// The most tokens in a prompt and its answer. By default 4,096, or more if that costs little.
    pub context: Option<usize>,
    /// Where to compute.
    pub device: Device,
    /// Compute threads on the CPU. By default, one for each core.
    pub threads: Option<usize>,
    /// How to read the weights.
    pub io: Io,
}

/// A model whose headers and tokenizer have been read.
pub(crate) struct Described {
    pub spec: Arc<Spec>,
    storage: Storage,
    /// A model without a tokenizer can still score ids.
    pub text: Result<Text>,
    checksums: Arc<Checksums>,
    /// What the checksums take, or will once the model is installed.
    checksum_bytes: u64,
}

enum Backend {
    Cpu(Box<Cpu>),
    Gpu(Box<Gpu>),
}

/// A device and a plan for it, with nothing large allocated.
pub(crate) struct Planned {
    backend: Backend,
    plan: siskin_engine::Plan,
    pub summary: Plan,
}

impl Described {
    pub fn at(location: &Location) -> Result<Self> {
        let (checkpoint, checksums) = location.read().map_err(Internal::public)?;
        let described = Self::new(&location.folder, checkpoint, checksums.bytes())?;
        Ok(Self { checksums: Arc::new(checksums), ..described })
    }

    /// A model as it would be installed, which can be planned and not started.
    pub fn before_pull(preview: Preview) -> Result<Self> {
        Self::new(&*preview.folder, preview.checkpoint, preview.checksum_bytes)
    }

    fn new(folder: &dyn Folder, checkpoint: Checkpoint, checksum_bytes: u64) -> Result<Self> {
        let (spec, storage) = describe(&checkpoint).map_err(Internal::public)?;
        let text = Text::load(folder, checkpoint, &spec).map_err(Internal::public);
        Ok(Self { spec: Arc::new(spec), storage, text, checksums: Arc::default(), checksum_bytes })
    }

    /// Plans for the device that the options ask for, and passes that to `next`. With
    /// [`Device::Auto`], a GPU that fails at either gives way to the CPU.
    pub fn on_device<T>(
        &self,
        options: &LoadOptions,
        next: impl Fn(Planned) -> Result<T>,
    ) -> Result<T> {
        let on_gpu = |adapter| self.plan(self.gpu(adapter)?, options, 0);
        let on_cpu = |drivers| self.plan(self.cpu(options.threads)?, options, drivers);
        match options.device {
            Device::Gpu => {
                let absent = "no GPU was found. Install a Vulkan driver, or use --device cpu.";
                next(on_gpu(Adapter::best().ok_or(Error::new(ErrorKind::Device, absent))?)?)
            }
            Device::Auto if Adapter::hardware_may_exist() => {
                let hardware = Adapter::best().filter(|adapter| !adapter.is_software());
                let planned = hardware.and_then(|adapter| on_gpu(adapter).ok());
                match planned.filter(|it| it.summary.streamed_dense_bytes == 0).map(&next) {
                    Some(Ok(done)) => Ok(done),
                    _ => next(on_cpu(IDLE_DRIVER_BYTES)?),
                }
            }
            Device::Auto | Device::Cpu => next(on_cpu(0)?),
        }
    }

    fn gpu(&self, adapter: Adapter) -> Result<Backend> {
        Ok(Backend::Gpu(Gpu::new(self.spec.clone(), adapter).map_err(Internal::public)?.into()))
    }

    fn cpu(&self, threads: Option<usize>) -> Result<Backend> {
        let threads =
            threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, NonZero::get));
        if !(1..=MAX_THREADS).contains(&threads) {
            let message = format!("--threads is {threads}, and must be from 1 to {MAX_THREADS}.");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(Backend::Cpu(
            Cpu::new(self.spec.clone(), threads, kernels()?).map_err(Internal::public)?.into(),
        ))
    }

    fn plan(&self, backend: Backend, options: &LoadOptions, driver_bytes: u64) -> Result<Planned> {
        let (device, name): (&dyn Footprint, _) = match &backend {
            Backend::Cpu(cpu) => (&**cpu, cpu.description()),
            Backend::Gpu(gpu) => (&**gpu, gpu.description()),
        };
        let memory = Memory::detect();
        let request = Request {
            budget: options.memory.unwrap_or(memory.spare),
            context: options.context,
            sequences: 1,
            other_bytes: driver_bytes + self.checksum_bytes,
            text_bytes: self.text.as_ref().map_or(0, |text| text.tokenizer.heap_bytes() as u64),
        };
        let plan = siskin_engine::Plan::new(&self.spec, &self.storage, device, request)
            .map_err(Internal::public)?;
        Ok(Planned { summary: Plan::new(&self.spec, &plan, device, name), backend, plan })
    }

    pub fn start(
        &self,
        folder: &LocalFolder,
        planned: Planned,
        io: Io,
    ) -> Result<(Box<dyn Runner>, Plan)> {
        let Planned { backend, plan, summary } = planned;
        let (used, limit) =
            (summary.budget_bytes - summary.parts.unused_bytes, Memory::detect().limit);
        if used > limit {
            let [used, limit] = [used.div_ceil(1 << 20), limit >> 20];
            let message = format!(
                "this budget would take {used} MiB, but the process can have only {limit} MiB. \
                 Lower --memory, or leave it out."
            );
            return Err(Error::new(ErrorKind::Budget, message));
        }
        let (spec, storage) = (self.spec.clone(), &self.storage);
        let access = match io {
            Io::Auto => None,
            Io::Direct => Some(Access::Direct),
            Io::Buffered => Some(Access::Buffered),
        };
        let lookahead = std::env::var_os("SISKIN_LOOKAHEAD").is_none_or(|value| value != "off");
        let reading = Reading { access, lookahead, checksums: self.checksums.clone() };
        self.check_vectors(folder).map_err(Internal::public)?;
        let runner = match backend {
            Backend::Cpu(cpu) => {
                Engine::load(spec, storage, folder, *cpu, plan, reading).map(boxed)
            }
            Backend::Gpu(gpu) => {
                Engine::load(spec, storage, folder, *gpu, plan, reading).map(boxed)
            }
        };
        Ok((runner.map_err(Internal::public)?, summary))
    }

    /// The pager checks what it reads, but the small vectors are read without it.
    fn check_vectors(&self, folder: &LocalFolder) -> siskin_pager::Result<()> {
        let paths = Vec::from_iter(self.storage.files.iter().map(|name| folder.0.join(name)));
        let reader = Reader::open(&paths, Access::Buffered, self.checksums.clone())?;
        self.storage.vectors.iter().try_for_each(|(_, vector)| {
            let (file, offset, length) = (vector.file, vector.offset, vector.length as usize);
            reader.check(Extent { file, offset, length }, &[])
        })
    }
}

fn boxed(runner: impl Runner + 'static) -> Box<dyn Runner> {
    Box::new(runner)
}

/// The fastest kernels that this CPU has, or those that `SISKIN_KERNELS` names.
fn kernels() -> Result<Isa> {
    let available = Isa::available();
    let wanted = std::env::var("SISKIN_KERNELS").unwrap_or_default();
    available.iter().copied().find(|isa| wanted.is_empty() || wanted == isa.name()).ok_or_else(
        || {
            let names = Vec::from_iter(available.iter().map(|isa| isa.name())).join(", ");
            let message = format!("SISKIN_KERNELS is `{wanted}`, but this CPU has only: {names}.");
            Error::new(ErrorKind::InvalidInput, message)
        },
    )
}
