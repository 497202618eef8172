//! Records dispatches, and the tables that they read, until they are submitted.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};

use bytemuck::cast_slice;
use siskin_engine::Result;
use siskin_model::VectorId;
use wgpu::BufferUsages;

use crate::device::{Bound, Device};
use crate::kernels::Kernel;
use crate::scratch::Scratch;

/// An absent offset, as the shaders know it.
pub const NONE: usize = u32::MAX as usize;

/// A float among a kernel's parameters.
pub fn float(value: f32) -> usize {
    value.to_bits() as usize
}

pub struct Recorder {
    device: Arc<Device>,
    pub at: Scratch,
    scratch: wgpu::Buffer,
    table_buffer: wgpu::Buffer,
    readback: wgpu::Buffer,
    common: wgpu::BindGroup,
    /// Bound for kernels that read neither weights nor KV.
    nothing: Bound,
    vector_offsets: Vec<usize>,
    pipelines: HashMap<Kernel, wgpu::ComputePipeline>,
    tables: Vec<u32>,
    /// The pass comes first, because it must end before its encoder.
    open: Option<(wgpu::ComputePass<'static>, wgpu::CommandEncoder)>,
    results: Vec<f32>,
}

impl Recorder {
    pub fn new(device: Arc<Device>, at: Scratch, vectors: &[Vec<f32>]) -> Result<Self> {
        let storage = BufferUsages::STORAGE;
        let scratch =
            device.buffer("activations", 4 * at.floats as u64, storage | BufferUsages::COPY_SRC)?;
        let table_buffer = device.buffer("tables", 4 * at.table_words as u64, storage)?;
        let readback =
            device.buffer("results", 4 * at.result_floats as u64, BufferUsages::MAP_READ)?;
        let joined = vectors.concat();
        let vector_buffer = device.buffer("norms", 4 * joined.len() as u64, storage)?;
        device.write(&vector_buffer, 0, cast_slice(&joined));
        let starts =
            vectors.iter().scan(0, |end, vector| Some(std::mem::replace(end, *end + vector.len())));
        Ok(Self {
            common: device.bind(0, &[&scratch, &vector_buffer, &table_buffer]),
            nothing: device.bound("nothing", 4)?,
            vector_offsets: starts.collect(),
            device,
            at,
            scratch,
            table_buffer,
            readback,
            pipelines: HashMap::new(),
            tables: Vec::new(),
            open: None,
            results: Vec::new(),
        })
    }

    pub fn vector(&self, id: impl Into<Option<VectorId>>) -> usize {
        id.into().map_or(NONE, |id| self.vector_offsets[id.0])
    }

    /// Adds a table to this submission, and returns its offset.
    pub fn table(&mut self, words: impl IntoIterator<Item = u32>) -> usize {
        let offset = self.tables.len();
        self.tables.extend(words);
        offset
    }

    /// `parameters` are in the order of the shader's `Parameters`.
    pub fn dispatch(
        &mut self,
        kernel: Kernel,
        data: Option<&Bound>,
        parameters: &[usize],
        groups: [usize; 3],
    ) {
        let (pass, _) = self.open.get_or_insert_with(|| {
            let mut encoder = self.device.raw.create_command_encoder(&Default::default());
            let mut pass = encoder.begin_compute_pass(&Default::default()).forget_lifetime();
            pass.set_bind_group(0, &self.common, &[]);
            (pass, encoder)
        });
        pass.set_pipeline(
            self.pipelines.entry(kernel).or_insert_with(|| kernel.compile(&self.device)),
        );
        pass.set_bind_group(1, &data.unwrap_or(&self.nothing).group, &[]);
        pass.set_immediates(
            0,
            cast_slice(&Vec::from_iter(parameters.iter().map(|&word| word as u32))),
        );
        pass.dispatch_workgroups(groups[0] as u32, groups[1] as u32, groups[2] as u32);
    }

    /// Takes effect before anything that has not been submitted.
    pub fn write(&self, offset: usize, values: &[f32]) {
        self.device.write(&self.scratch, 4 * offset, cast_slice(values));
    }

    pub fn submit(&mut self) -> Result<()> {
        self.submit_with(|_| {});
        self.device.check()
    }

    fn submit_with(
        &mut self,
        last: impl FnOnce(&mut wgpu::CommandEncoder),
    ) -> Option<wgpu::SubmissionIndex> {
        let (pass, mut encoder) = self.open.take()?;
        drop(pass);
        last(&mut encoder);
        self.device.write(&self.table_buffer, 0, cast_slice(&self.tables));
        self.tables.clear();
        self.device.submit(Some(encoder.finish()))
    }

    /// Submits, and waits for the first `count` results.
    pub fn read_results(&mut self, count: usize) -> Result<&mut [f32]> {
        let (scratch, readback) = (self.scratch.clone(), self.readback.clone());
        let (start, bytes) = (4 * self.at.results as u64, 4 * count as u64);
        let submission = self.submit_with(|encoder| {
            encoder.copy_buffer_to_buffer(&scratch, start, &readback, 0, bytes)
        });
        let (sender, mapped) = mpsc::channel();
        readback.map_async(wgpu::MapMode::Read, ..bytes, move |outcome| drop(sender.send(outcome)));
        self.device.wait(submission);
        // A read thread may be the one that finishes the mapping, and may be late with it.
        while !self.is_mapped(&mapped)? {
            self.device.wait(None);
        }
        let view = readback.get_mapped_range(..bytes).map_err(|error| self.device.failed(error))?;
        self.results.clear();
        self.results.extend_from_slice(cast_slice(&view));
        drop(view);
        readback.unmap();
        Ok(&mut self.results)
    }

    fn is_mapped(
        &self,
        mapped: &mpsc::Receiver<Result<(), wgpu::BufferAsyncError>>,
    ) -> Result<bool> {
        self.device.check()?;
        match mapped.try_recv() {
            Ok(outcome) => outcome.map(|()| true).map_err(|error| self.device.failed(error)),
            Err(mpsc::TryRecvError::Empty) => Ok(false),
            Err(error) => Err(self.device.failed(error)),
        }
    }
}
