use std::path::Path;
use std::sync::{Arc, OnceLock, PoisonError, RwLock};

use pollster::block_on;
use siskin_engine::{Error, Result};
use wgpu::{BufferUsages, DeviceType};

/// The most bytes of parameters that a kernel takes.
const IMMEDIATE_BYTES: u32 = 64;
/// Shaders count bytes in 32 bits, and a failed allocation should not lose much.
const MAX_BUFFER_BYTES: u64 = 1 << 30;

/// A graphics adapter that has not been opened.
pub struct Adapter(wgpu::Adapter);

impl Adapter {
    /// The best adapter that can run the shaders: discrete, then integrated, then software.
    pub fn best() -> Option<Self> {
        let mut options = wgpu::InstanceDescriptor::new_without_display_handle();
        options.flags = wgpu::InstanceFlags::empty();
        // Leave the desktop some of the card.
        options.memory_budget_thresholds.for_resource_creation = Some(90);
        let adapters =
            block_on(wgpu::Instance::new(options).enumerate_adapters(wgpu::Backends::all()));
        let usable =
            adapters.into_iter().filter(|it| it.features().contains(wgpu::Features::IMMEDIATES));
        let order = [DeviceType::DiscreteGpu, DeviceType::IntegratedGpu, DeviceType::VirtualGpu];
        let rank = |adapter: &wgpu::Adapter| {
            order
                .iter()
                .position(|&kind| kind == adapter.get_info().device_type)
                .unwrap_or(order.len())
        };
        usable.min_by_key(rank).map(Self)
    }

    /// False when there is certainly no GPU. Asking Vulkan loads every driver, a software one's
    /// compiler included, and they stay in memory.
    pub fn hardware_may_exist() -> bool {
        let nodes = ["/dev/dri", "/dev/nvidiactl", "/dev/dxg", "/dev/mali0", "/dev/kgsl-3d0"];
        !cfg!(target_os = "linux") || nodes.iter().any(|node| Path::new(node).exists())
    }

    /// Whether it runs on the CPU, far slower than the CPU back end does.
    pub fn is_software(&self) -> bool {
        matches!(self.0.get_info().device_type, DeviceType::Cpu | DeviceType::Other)
    }
}

/// An open device, shared with the read threads.
pub struct Device {
    pub raw: wgpu::Device,
    /// A write must not overlap a submission. wgpu could order it before the zero fill that the
    /// submission does on a buffer's first use, which would wipe it.
    queue: RwLock<wgpu::Queue>,
    pub description: String,
    pub max_buffer_bytes: u64,
    /// For the scratch, vectors and tables; and for one buffer of weights or of KV.
    layouts: [wgpu::BindGroupLayout; 2],
    pub pipeline_layout: wgpu::PipelineLayout,
    /// The first error that the driver reported. wgpu would otherwise panic.
    failure: Arc<OnceLock<String>>,
}

/// A buffer of weights or of KV, ready to be bound.
#[derive(Clone, PartialEq)]
pub struct Bound {
    pub buffer: wgpu::Buffer,
    pub group: wgpu::BindGroup,
}

impl Device {
    pub fn open(Adapter(adapter): Adapter) -> Result<Self> {
        let (info, limits) = (adapter.get_info(), adapter.limits());
        let description = format!("{} ({:?})", info.name, info.backend);
        let max_buffer_bytes = MAX_BUFFER_BYTES
            .min(limits.max_storage_buffer_binding_size)
            .min(limits.max_buffer_size);
        let (raw, queue) = block_on(adapter.request_device(&wgpu::DeviceDescriptor {
            required_features: wgpu::Features::IMMEDIATES,
            required_limits: limits,
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        }))
        .map_err(|error| {
            Error::Device(format!("cannot open {description}: {error}. Use --device cpu."))
        })?;

        let failure = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (failure.clone(), failure.clone());
        raw.on_uncaptured_error(Arc::new(move |error: wgpu::Error| {
            drop(on_error.set(error.to_string()))
        }));
        raw.set_device_lost_callback(move |_, message| drop(on_loss.set(message)));

        let layouts = [storage_layout(&raw, &[false, true, true]), storage_layout(&raw, &[false])];
        let pipeline_layout = raw.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label: None,
            bind_group_layouts: &layouts.each_ref().map(Some),
            immediate_size: IMMEDIATE_BYTES,
        });
        let queue = RwLock::new(queue);
        Ok(Self { raw, queue, description, max_buffer_bytes, layouts, pipeline_layout, failure })
    }

    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |cause| Err(self.failed(cause)))
    }

    pub fn failed(&self, cause: impl std::fmt::Display) -> Error {
        Error::Device(format!("{} failed: {cause}. Use --device cpu.", self.description))
    }

    pub fn buffer(&self, purpose: &str, bytes: u64, usage: BufferUsages) -> Result<wgpu::Buffer> {
        let refusal = |cause: &str| {
            Error::Device(format!(
                "{} cannot hold {} MiB for {purpose}: {cause}. Lower --context or --memory, or use --device cpu.",
                self.description,
                bytes.div_ceil(1 << 20),
            ))
        };
        if bytes > self.max_buffer_bytes {
            return Err(refusal("that is more than it allows in one buffer"));
        }
        let scope = self.raw.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let buffer = self.raw.create_buffer(&wgpu::BufferDescriptor {
            label: Some(purpose),
            size: bytes.max(4),
            usage: usage | BufferUsages::COPY_DST,
            mapped_at_creation: false,
        });
        block_on(scope.pop()).map_or(Ok(buffer), |_| Err(refusal("it is out of memory")))
    }

    pub fn bound(&self, purpose: &str, bytes: u64) -> Result<Bound> {
        let buffer = self.buffer(purpose, bytes, BufferUsages::STORAGE)?;
        Ok(Bound { group: self.bind(1, &[&buffer]), buffer })
    }

    pub fn bind(&self, group: usize, buffers: &[&wgpu::Buffer]) -> wgpu::BindGroup {
        let entries = (0..).zip(buffers).map(|(binding, buffer)| wgpu::BindGroupEntry {
            binding,
            resource: buffer.as_entire_binding(),
        });
        self.raw.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &self.layouts[group],
            entries: &Vec::from_iter(entries),
        })
    }

    /// Takes effect after all that has been submitted, and before all that has not.
    pub fn write(&self, buffer: &wgpu::Buffer, offset: usize, bytes: &[u8]) {
        let queue = self.queue.read().unwrap_or_else(PoisonError::into_inner);
        queue.write_buffer(buffer, offset as u64, bytes);
    }

    pub fn submit(&self, commands: Option<wgpu::CommandBuffer>) -> Option<wgpu::SubmissionIndex> {
        self.queue.write().unwrap_or_else(PoisonError::into_inner).submit(commands)
    }

    /// A failure shows in the next [`Self::check`].
    pub fn wait(&self, submission: Option<wgpu::SubmissionIndex>) {
        if let Err(error) =
            self.raw.poll(wgpu::PollType::Wait { submission_index: submission, timeout: None })
        {
            let _ = self.failure.set(error.to_string());
        }
    }
}

fn storage_layout(device: &wgpu::Device, read_only: &[bool]) -> wgpu::BindGroupLayout {
    let entries = (0..).zip(read_only).map(|(binding, &read_only)| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer {
            ty: wgpu::BufferBindingType::Storage { read_only },
            has_dynamic_offset: false,
            min_binding_size: None,
        },
        count: None,
    });
    device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: None,
        entries: &Vec::from_iter(entries),
    })
}
