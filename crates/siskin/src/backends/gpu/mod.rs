//! Finds GPUs, and opens one once its kernels are known to work.

mod correctness;
mod findings;
mod speed;
#[cfg(test)]
mod tests;
mod trial;
mod vetting;

use std::sync::Arc;

use siskin_cuda::Card;
use siskin_gpu::{Adapter, Gpu, Kind, Properties};
use siskin_model::Spec;
use siskin_wgpu::Portable;
use sysinfo::System;

use self::correctness::Block;
use self::vetting::{Vetted, Vetting};
use super::{AnyGpu, Checks, FoundGpu, MemoryKind, OpenDevice};
use crate::advice::{Internal, use_anyway};
use crate::devices::Driver;
use crate::memory::Memory;
use crate::{Device, DeviceInfo, ErrorKind, GpuDiagnosis, LoadOptions, Result};

/// Whether it is worth loading the drivers to look. This loads none.
pub fn hardware_may_exist() -> bool {
    Portable::hardware_may_exist()
}

/// Loads a driver, and lists its GPUs. The error says why it could not.
pub fn find(driver: Driver) -> Result<Vec<FoundGpu>, String> {
    Ok(match driver {
        Driver::Cuda => describe(driver, Card::all()?),
        Driver::Vulkan | Driver::Metal => describe(driver, Portable::all()),
    })
}

fn describe(driver: Driver, adapters: Vec<impl Adapter + 'static>) -> Vec<FoundGpu> {
    let mut found = Vec::new();
    for (index, adapter) in adapters.into_iter().enumerate() {
        let info = DeviceInfo {
            device: driver.device(index),
            name: adapter.name(),
            kind: format!("{:?}", adapter.kind()).to_lowercase(),
            memory_bytes: adapter.memory_bytes(),
        };
        found.push(FoundGpu {
            info,
            is_software: adapter.kind() == Kind::Software,
            adapter: Box::new(adapter),
        });
    }
    found
}

impl<A: Adapter> AnyGpu for A {
    fn open_for(
        &self,
        spec: &Arc<Spec>,
        tower: Option<&Spec>,
        options: &LoadOptions,
        checks: Checks,
    ) -> Result<OpenDevice> {
        open(self, spec, tower, options, checks)
    }

    fn diagnose(&self, info: DeviceInfo, options: &LoadOptions) -> GpuDiagnosis {
        let driver = self.open().ok().map(|device| device.properties().driver.trim().into());
        let vetting = Vetting { blocks: Block::usual(), checks: Checks::All, options };
        let (kernels, faults, speedup) = match vetting.run(self) {
            Ok(it) => (Some(it.device.properties().kernels.clone()), it.passed_over, it.speedup),
            Err(error) => (None, vec![error.command_message().into()], None),
        };
        GpuDiagnosis { info, driver, kernels, faults, speedup }
    }
}

fn open(
    adapter: &dyn Adapter,
    spec: &Arc<Spec>,
    tower: Option<&Spec>,
    options: &LoadOptions,
    checks: Checks,
) -> Result<OpenDevice> {
    let blocks = [&**spec].into_iter().chain(tower).flat_map(Block::all_of).collect();
    let Vetted { device, passed_over, speedup, pending_check_bytes } =
        Vetting { blocks, checks, options }.run(adapter)?;
    if let Some(speedup) = speedup.filter(|&it| it <= 1.0 && options.device == Device::Auto) {
        let cause = format!("it measured {speedup:.2} times the CPU's speed.");
        return Err(use_anyway(ErrorKind::Device, cause));
    }
    let arithmetic = arithmetic(device.properties());
    let memory = match device.properties().memory {
        siskin_gpu::Memory::Shared { .. } => MemoryKind::Unified,
        siskin_gpu::Memory::Own { free_bytes } => MemoryKind::Card { free_bytes },
    };
    let gpu = Gpu::new(spec.clone(), device, options.gpu_memory.is_some());
    let gpu = gpu.map_err(Internal::public)?.pinning_at_most(pinnable_bytes());
    let description = gpu.description();
    Ok(OpenDevice {
        description,
        arithmetic,
        memory,
        passed_over,
        pending_check_bytes,
        backend: Box::new(gpu),
    })
}

/// Metal names no version of its compiler, which comes with the system.
fn arithmetic(properties: &Properties) -> String {
    let system = cfg!(target_vendor = "apple").then(System::os_version).flatten();
    properties.arithmetic() + &system.unwrap_or_default()
}

/// The memory that a GPU's driver can pin and still have some left for itself.
fn pinnable_bytes() -> u64 {
    let kernel = System::kernel_version().unwrap_or_default();
    pinnable(cfg!(windows), &kernel, Memory::detect().limit)
}

/// Windows is reported to pin about half of the machine's memory, and WSL about 1 GiB.
fn pinnable(windows: bool, kernel: &str, total: u64) -> u64 {
    if windows {
        total / 8 * 3
    } else if kernel.to_lowercase().contains("microsoft") {
        768 << 20
    } else {
        u64::MAX
    }
}
