//! Opens a device for a model, whatever its back end.

pub mod cpu;
#[cfg_attr(not(feature = "gpu"), path = "no_gpu.rs")]
pub mod gpu;

use std::sync::Arc;

use siskin_engine::{Backend, Engine, Footprint, Plan, ReadOptions, Runner};
use siskin_model::{LocalFolder, Spec, Storage};

use crate::{DeviceInfo, GpuDiagnosis, LoadOptions, Result};

/// Which memory a device computes in.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "gpu"), allow(dead_code))]
pub enum MemoryKind {
    Host,
    /// A GPU that uses the host's.
    Unified,
    Card {
        free_bytes: u64,
    },
}

/// A device that has been opened for a model, with nothing large allocated.
pub struct OpenDevice {
    pub backend: Box<dyn AnyBackend>,
    pub description: String,
    /// Differs wherever the device's rounding might.
    pub arithmetic: String,
    pub memory: MemoryKind,
    /// Faster kernels that it does not use, each with the reason.
    pub passed_over: Vec<String>,
    /// If checks are still to be run: what they need beyond the least budget.
    pub pending_check_bytes: Option<u64>,
}

/// A GPU that a driver has found.
pub struct FoundGpu {
    pub info: DeviceInfo,
    /// Whether the CPU emulates it.
    pub is_software: bool,
    pub adapter: Box<dyn AnyGpu>,
}

/// Which checks of a GPU's kernels and speed may run. Earlier findings stand in for the others.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(feature = "gpu"), allow(dead_code))]
pub enum Checks {
    None,
    Missing,
    All,
}

pub trait AnyGpu {
    /// The checks also cover the `tower`, which will run on the same device.
    fn open_for(
        &self,
        spec: &Arc<Spec>,
        tower: Option<&Spec>,
        options: &LoadOptions,
        checks: Checks,
    ) -> Result<OpenDevice>;

    fn diagnose(&self, info: DeviceInfo, options: &LoadOptions) -> GpuDiagnosis;
}

/// A [`Backend`] behind a pointer.
pub trait AnyBackend: Footprint + Send {
    fn for_spec(&self, spec: Arc<Spec>) -> siskin_engine::Result<Box<dyn AnyBackend>>;

    fn load_engine(
        self: Box<Self>,
        spec: Arc<Spec>,
        storage: &Storage,
        folder: &LocalFolder,
        plan: Plan,
        reading: ReadOptions,
    ) -> siskin_engine::Result<Box<dyn Runner>>;
}

impl<B: Backend + Send + 'static> AnyBackend for B {
    fn for_spec(&self, spec: Arc<Spec>) -> siskin_engine::Result<Box<dyn AnyBackend>> {
        Ok(Box::new(Backend::for_spec(self, spec)?))
    }

    fn load_engine(
        self: Box<Self>,
        spec: Arc<Spec>,
        storage: &Storage,
        folder: &LocalFolder,
        plan: Plan,
        reading: ReadOptions,
    ) -> siskin_engine::Result<Box<dyn Runner>> {
        Ok(Box::new(Engine::load(spec, storage, folder, *self, plan, reading)?))
    }
}
