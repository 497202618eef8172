//! Finding the adapters.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use pollster::block_on;
use siskin_gpu::{Adapter, Device, DeviceError, Kind};
use wgpu::DeviceType;

use crate::closing::note_caller;
use crate::device::Wgpu;
use crate::{Level, native};

/// An adapter of Metal on Apple's systems, and of Vulkan on all others.
#[derive(Clone)]
pub struct Portable {
    pub(crate) raw: wgpu::Adapter,
    /// By default, all that the adapter can do.
    pub level: Level,
    /// Whether decoded rows may share a pass over the weights. That takes shaders of their own, which a
    /// driver's compiler is free to round differently.
    pub(crate) batches: bool,
}

impl Portable {
    /// Those that can run the shaders: discrete ones, then integrated ones, then software.
    pub fn all() -> Vec<Self> {
        /// Each instance loads the drivers anew, and NVIDIA's finds no GPU after some dozens of those.
        static INSTANCE: LazyLock<wgpu::Instance> = LazyLock::new(|| {
            let mut options = wgpu::InstanceDescriptor::new_without_display_handle();
            options.flags = wgpu::InstanceFlags::empty();
            wgpu::Instance::new(options)
        });
        note_caller();
        let found = block_on(INSTANCE.enumerate_adapters(native::BACKEND));
        let usable = found.into_iter().filter(|it| it.features().contains(Level::Plain.features()));
        let mut all =
            Vec::from_iter(usable.map(|raw| Self { level: Level::of(&raw), batches: true, raw }));
        all.sort_by_key(Self::kind);
        all
    }

    /// False when there is certainly no GPU. Asking Vulkan loads every driver, a software one's
    /// compiler included, and they stay in memory.
    pub fn hardware_may_exist() -> bool {
        let nodes = ["/dev/dri", "/dev/nvidiactl", "/dev/dxg", "/dev/mali0", "/dev/kgsl-3d0"];
        !cfg!(target_os = "linux") || nodes.iter().any(|node| Path::new(node).exists())
    }
}

impl Adapter for Portable {
    fn name(&self) -> String {
        self.raw.get_info().name
    }

    fn kind(&self) -> Kind {
        match self.raw.get_info().device_type {
            DeviceType::DiscreteGpu => Kind::Discrete,
            DeviceType::IntegratedGpu | DeviceType::VirtualGpu => Kind::Integrated,
            DeviceType::Cpu | DeviceType::Other => Kind::Software,
        }
    }

    fn memory_bytes(&self) -> Option<u64> {
        native::total_and_free_bytes(&self.raw)
            .filter(|_| self.kind() == Kind::Discrete)
            .map(|it| it[0])
    }

    fn fallback(&self) -> Option<Box<dyn Adapter>> {
        let lower = self.level.lower()?;
        let level = if self.batches { self.level } else { lower };
        Some(Box::new(Self { raw: self.raw.clone(), level, batches: false }))
    }

    fn open(&self) -> Result<Arc<dyn Device>, DeviceError> {
        let failed = |cause| DeviceError::Open { device: self.name(), cause };
        Ok(Arc::new(Wgpu::open(self).map_err(failed)?))
    }
}
