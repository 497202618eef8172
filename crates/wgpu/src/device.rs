//! An open adapter: its buffers and its pipelines.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use pollster::block_on;
use siskin_gpu::{
    Adapter, Address, Bindings, Buffer, Device, Fence, HostPages, Kind, Memory, Properties, Region,
    Shape, Submission,
};
use wgpu::{BindGroup, BindGroupLayout, BufferUsages, CommandEncoder};

use crate::closing::{LastHandle, note_caller};
use crate::layouts::Layouts;
use crate::queue::{Queue, Transfer};
use crate::tuning::{Tuning, matrix_side};
use crate::{Level, Portable, geometry, kernels, native, probe};

/// The driver's own memory, its shader compiler's, and the slack in its allocations.
const DRIVER_BYTES: u64 = 224 << 20;
/// Shaders count bytes in 32 bits.
const MAX_BUFFER_BYTES: u64 = 2 << 30;

#[derive(Default)]
struct Cache {
    pipelines: HashMap<(&'static str, Shape, u32), wgpu::ComputePipeline>,
    common: HashMap<Bindings, BindGroup>,
    /// By whether they may be written.
    data: HashMap<(Buffer, bool), BindGroup>,
}

pub struct Wgpu {
    properties: Properties,
    tuning: Tuning,
    queue: Queue,
    layouts: Layouts,
    cache: Mutex<Cache>,
    /// The first is bound for kernels that read neither weights nor KV.
    buffers: Mutex<Vec<wgpu::Buffer>>,
    /// Whether the device reads what the host writes to memory that they share.
    shares: bool,
    /// These two come last: the device outlives what is on it, and the memory that it reads outlives the device.
    raw: LastHandle,
    shared: Mutex<Vec<Arc<HostPages>>>,
}

impl Wgpu {
    pub fn open(adapter: &Portable) -> Result<Self, String> {
        note_caller();
        let (info, limits) = (adapter.raw.get_info(), adapter.raw.limits());
        let most = MAX_BUFFER_BYTES
            .min(limits.max_storage_buffer_binding_size)
            .min(limits.max_buffer_size);
        let descriptor = wgpu::DeviceDescriptor {
            required_features: adapter.level.features(),
            required_limits: limits,
            #[allow(unsafe_code)]
            // SAFETY: the only one is cooperative matrices, which the conformance suite covers.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let (raw, queue) = native::open(&adapter.raw, &descriptor)?;
        let queue = Queue::new(raw.clone(), queue, adapter.kind());
        let tuning = if adapter.level == Level::Plain {
            Tuning::PLAIN
        } else {
            let side = matrix_side(&adapter.raw).filter(|_| adapter.level > Level::Subgroups);
            let lanes = probe::subgroup_size(&raw, &queue, side);
            let tuning = Tuning::new(info.backend, info.subgroup_min_size, lanes, side);
            Tuning { batches: tuning.batches && adapter.batches, ..tuning }
        };
        let mut device = Self {
            properties: Properties {
                description: format!("{} ({:?})", info.name, info.backend),
                driver: format!(
                    "{:04x}:{:04x} {} {}",
                    info.vendor, info.device, info.driver, info.driver_info
                ),
                kernels: tuning.describe(),
                memory: Memory::Shared { in_place: false },
                // Shared memory is rounded up to whole pages.
                max_buffer_bytes: (most - most % (1 << 20)) as usize,
                driver_bytes: DRIVER_BYTES,
                working_set_bytes: native::working_set_bytes(&adapter.raw),
                submission_work: adapter.kind().submission_work(),
                overlaps_copies: false,
                stops_at_failure: false,
            },
            tuning,
            layouts: Layouts::new(&raw),
            raw: raw.into(),
            queue,
            cache: Mutex::default(),
            buffers: Mutex::default(),
            shares: true,
            shared: Mutex::default(),
        };
        device.allocate(16).ok_or("it is out of memory")?;
        device.shares = device.sees_shared_memory();
        let in_place =
            device.shares && (native::COMPUTES_IN_PLACE || adapter.kind() == Kind::Software);
        device.properties.memory = match native::total_and_free_bytes(&adapter.raw) {
            Some([_, free_bytes]) if adapter.kind() == Kind::Discrete => Memory::Own { free_bytes },
            _ => Memory::Shared { in_place },
        };
        device.failure().map_or(Ok(device), Err)
    }

    /// Checks that the device sees what is written to shared memory, the second time too.
    fn sees_shared_memory(&self) -> bool {
        const BYTES: usize = 256;
        let Ok(memory) = HostPages::new(BYTES) else { return false };
        let Some(buffer) = self.share(&memory) else { return false };
        [0x5a, 0xc3].into_iter().all(|pattern| {
            #[allow(unsafe_code)]
            // SAFETY: nothing else uses the memory, and it has that many bytes.
            unsafe {
                memory.bytes().cast::<u8>().write_bytes(pattern, BYTES);
            }
            let mut seen = [0; BYTES];
            self.queue.submit_and_read(|_| {}, &mut [(self.raw_buffer(buffer), 0, &mut seen)]);
            seen == [pattern; BYTES]
        })
    }

    fn add(&self, buffer: wgpu::Buffer) -> Buffer {
        let mut buffers = self.buffers.lock();
        buffers.push(buffer);
        Buffer(buffers.len() - 1)
    }

    fn raw_buffer(&self, buffer: Buffer) -> wgpu::Buffer {
        self.buffers.lock()[buffer.0].clone()
    }

    fn bind(&self, layout: &BindGroupLayout, buffers: &[Buffer]) -> BindGroup {
        let all = self.buffers.lock();
        let entries = (0..).zip(buffers).map(|(binding, buffer)| wgpu::BindGroupEntry {
            binding,
            resource: all[buffer.0].as_entire_binding(),
        });
        self.raw.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout,
            entries: &Vec::from_iter(entries),
        })
    }

    /// The queue runs everything in order, so the submission's copies need no waiting for.
    fn record(&self, submission: &Submission, encoder: &mut CommandEncoder) {
        let Cache { pipelines, common, data } = &mut *self.cache.lock();
        let mut pass = encoder.begin_compute_pass(&Default::default());
        let Bindings { scratch, vectors, tables } = submission.bindings;
        let common = common.entry(submission.bindings).or_insert_with(|| {
            self.bind(&self.layouts.common, &[scratch, vectors, tables, scratch, vectors])
        });
        pass.set_bind_group(0, &*common, &[]);
        for dispatch in submission.dispatches {
            let (kernel, buffer) = (&dispatch.kernel, dispatch.data.unwrap_or(Buffer(0)));
            let writes = kernels::writes_data(kernel);
            let layout = if writes { &self.layouts.writing } else { &self.layouts.reading };
            let compile = || kernels::compile(kernel, self.tuning, &self.raw, &layout.pipeline);
            pass.set_pipeline(
                pipelines
                    .entry((kernel.name(), kernel.shape(), geometry::rows(kernel, self.tuning)))
                    .or_insert_with(compile),
            );
            let bind = || self.bind(&layout.data, &vec![buffer; layout.bindings]);
            pass.set_bind_group(1, &*data.entry((buffer, writes)).or_insert_with(bind), &[]);
            pass.set_immediates(0, &kernel.params());
            let [x, y, z] = geometry::workgroups(dispatch, self.tuning);
            pass.dispatch_workgroups(x, y, z);
        }
    }
}

impl Device for Wgpu {
    fn properties(&self) -> &Properties {
        &self.properties
    }

    fn allocate(&self, bytes: usize) -> Option<Buffer> {
        let scope = self.raw.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let buffer = self.raw.create_buffer(&descriptor(bytes, BufferUsages::COPY_DST));
        block_on(scope.pop()).is_none().then(|| self.add(buffer))
    }

    fn share(&self, memory: &Arc<HostPages>) -> Option<Buffer> {
        note_caller();
        let descriptor = descriptor(memory.bytes().len(), BufferUsages::empty());
        #[allow(unsafe_code)]
        // SAFETY: the memory is kept until the device is gone.
        let buffer =
            self.shares.then(|| unsafe { native::import(&self.raw, memory, &descriptor) })??;
        self.shared.lock().push(memory.clone());
        Some(self.add(buffer))
    }

    fn write(&self, target: Address, bytes: &[u8]) {
        self.queue.write(&self.raw_buffer(target.buffer), target.offset, bytes);
    }

    fn clear(&self, regions: &[Region]) {
        self.queue.wipe_readback();
        self.queue.submit(|encoder| {
            for &Region { start: Address { buffer, offset }, length } in regions {
                encoder.clear_buffer(&self.raw_buffer(buffer), offset as u64, Some(length as u64));
            }
        });
    }

    fn finish_writes(&self) {
        self.queue.finish_writes();
    }

    fn copy(&self, source: Address, target: Address, bytes: usize, _after: Fence) -> Fence {
        let [source, target] =
            [source, target].map(|it| (self.raw_buffer(it.buffer), it.offset as u64));
        self.queue.transfer(Transfer { source, target, bytes: bytes as u64 })
    }

    fn submit(&self, submission: &Submission) -> Fence {
        self.queue.submit(|encoder| self.record(submission, encoder))
    }

    fn submit_and_read(&self, submission: &Submission, reads: &mut [(Address, &mut [u8])]) {
        let reads = reads
            .iter_mut()
            .map(|(source, bytes)| (self.raw_buffer(source.buffer), source.offset, &mut **bytes));
        self.queue.submit_and_read(
            |encoder| self.record(submission, encoder),
            &mut Vec::from_iter(reads),
        );
    }

    fn wait(&self, fence: Fence) {
        self.queue.wait(fence);
    }

    fn failure(&self) -> Option<String> {
        self.queue.failure.get().cloned()
    }
}

impl Drop for Wgpu {
    /// No shared memory may go while the device reads it.
    fn drop(&mut self) {
        self.finish_writes();
    }
}

fn descriptor(bytes: usize, usage: BufferUsages) -> wgpu::BufferDescriptor<'static> {
    let usage = usage | BufferUsages::STORAGE | BufferUsages::COPY_SRC;
    wgpu::BufferDescriptor { label: None, size: bytes as u64, usage, mapped_at_creation: false }
}
