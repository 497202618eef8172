//! An open card: its memory, a stream for kernels, and one for copies.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{
    self, CUcontext, CUdevice, CUdeviceptr, CUresult, CUstream, CUstream_flags,
};
use parking_lot::Mutex;
use siskin_gpu::{
    Adapter, Address, Bindings, Buffer, Device, Dispatch, Fence, HostPages, Kind, Memory,
    Properties, Region, Submission,
};

use crate::Card;
use crate::driver::{Result, ask, call, check};
use crate::fences::Fences;
use crate::launch::{Graph, Launch};
use crate::modules::Modules;
use crate::target::Target;

/// The driver's libraries, its context, and its compiler.
const DRIVER_BYTES: u64 = 320 << 20;
/// Kernels count 16 bytes at a time, in 32 bits.
const MAX_BUFFER_BYTES: usize = 32 << 30;
/// Fewer dispatches than this are launched sooner one by one.
const SHORTEST_GRAPH: usize = 4;
const MAX_GRAPHS: usize = 512;
const LANDING_BYTES: usize = 2 << 20;

enum Allocation {
    Card(CUdeviceptr),
    Host(Arc<HostPages>),
}

#[derive(Default)]
struct State {
    target: Target,
    multiprocessors: u32,
    buffers: Vec<Allocation>,
    fences: Fences,
    graphs: HashMap<(Bindings, Vec<Dispatch>), Graph>,
    modules: Modules,
}

pub struct Cuda {
    properties: Properties,
    card: CUdevice,
    context: CUcontext,
    kernels: CUstream,
    copies: CUstream,
    state: Mutex<State>,
    /// Pinned memory for small results, which the driver copies far sooner than into any other.
    landing: Mutex<*mut u8>,
    failure: OnceLock<String>,
}

// SAFETY: the driver's handles may be used on any thread on which their context is current, and
// `attempt` sees to that.
unsafe impl Send for Cuda {}
// SAFETY: the driver's calls are thread-safe, but for those on graphs, which are behind the mutex.
unsafe impl Sync for Cuda {}

impl Cuda {
    pub fn open(card: &Card, target: Target) -> Result<Self> {
        // SAFETY: the driver has been initialised, and each call has the context that it needs.
        unsafe {
            let context = ask!(cuDevicePrimaryCtxRetain(card.handle))?;
            call!(cuCtxSetCurrent(context))?;
            let stream = || ask!(cuStreamCreate(CUstream_flags::CU_STREAM_NON_BLOCKING as u32));
            let memory = match card.kind() {
                Kind::Discrete => Memory::Own { free_bytes: ask!(cuMemGetInfo_v2(&mut 0))? as u64 },
                _ => Memory::Shared { in_place: false },
            };
            Ok(Self {
                properties: Properties {
                    description: format!("{} (CUDA)", card.name()),
                    kernels: format!("CUDA kernels for {target:?}"),
                    driver: format!(
                        "{:?} {} {}",
                        card.capability,
                        ask!(cuDriverGetVersion())?,
                        // Several releases of the driver, which compiles the PTX, share that number.
                        std::fs::read_to_string("/sys/module/nvidia/version").unwrap_or_default()
                    ),
                    memory,
                    max_buffer_bytes: MAX_BUFFER_BYTES,
                    driver_bytes: DRIVER_BYTES,
                    working_set_bytes: None,
                    submission_work: card.kind().submission_work(),
                    overlaps_copies: true,
                    stops_at_failure: true,
                },
                card: card.handle,
                context,
                kernels: stream()?,
                copies: stream()?,
                state: Mutex::new(State {
                    target,
                    multiprocessors: card.multiprocessors,
                    ..State::default()
                }),
                landing: Mutex::new(ask!(cuMemAllocHost_v2(LANDING_BYTES))?.cast()),
                failure: OnceLock::new(),
            })
        }
    }

    /// Keys and values pass through it on their way to the prompt cache.
    fn wipe_landing(&self) {
        // SAFETY: it has that many bytes, and no copy into it outlasts its lock.
        unsafe { self.landing.lock().write_bytes(0, LANDING_BYTES) };
    }

    /// Does some work with the context current, unless anything has failed before.
    fn attempt<T: Default>(&self, work: impl FnOnce() -> Result<T>) -> T {
        if self.failure.get().is_some() {
            return T::default();
        }
        // SAFETY: the context is retained.
        let outcome = unsafe { call!(cuCtxSetCurrent(self.context)) }.and_then(|()| work());
        outcome.map_err(|cause| self.failure.set(cause)).unwrap_or_default()
    }
}

impl State {
    fn add(&mut self, allocation: Allocation) -> Buffer {
        self.buffers.push(allocation);
        Buffer(self.buffers.len() - 1)
    }

    fn address(&self, Address { buffer, offset }: Address) -> CUdeviceptr {
        offset as CUdeviceptr
            + match &self.buffers[buffer.0] {
                Allocation::Card(start) => *start,
                Allocation::Host(memory) => memory.bytes().as_ptr().expose_provenance() as u64,
            }
    }

    /// # Safety
    ///
    /// Here and below, the stream must be of this state's context, and that must be current.
    unsafe fn wait_on_device(&self, stream: CUstream, until: Fence) -> Result {
        let event = self.fences.event(until);
        // SAFETY: the caller's promise.
        event.map_or(Ok(()), |event| unsafe { call!(cuStreamWaitEvent(stream, event, 0)) })
    }

    unsafe fn run(&mut self, submission: &Submission, stream: CUstream) -> Result {
        // SAFETY: the caller's promise. Buffers and modules outlive the graphs and the stream's work.
        unsafe {
            self.wait_on_device(stream, submission.after)?;
            if !submission.recurs || submission.dispatches.len() < SHORTEST_GRAPH {
                return self.launches(submission)?.iter().try_for_each(|launch| launch.run(stream));
            }
            let key = (submission.bindings, submission.dispatches.to_vec());
            if let Some(graph) = self.graphs.get(&key) {
                return graph.run(stream);
            }
            if self.graphs.len() == MAX_GRAPHS {
                self.graphs.clear();
            }
            let graph = Graph::new(&self.launches(submission)?, self.target >= Target::Hopper)?;
            self.graphs.entry(key).or_insert(graph).run(stream)
        }
    }

    unsafe fn launches(&mut self, submission: &Submission) -> Result<Vec<Launch>> {
        let Bindings { scratch, vectors, tables } = submission.bindings;
        let launch = |dispatch: &Dispatch| {
            // SAFETY: the caller's promise.
            let function = unsafe { self.modules.function(dispatch, self.target) }?;
            let buffers = [scratch, vectors, tables, dispatch.data.unwrap_or(scratch)];
            Ok(Launch::new(
                function,
                dispatch,
                buffers.map(|buffer| self.address(buffer.at(0))),
                self.multiprocessors,
            ))
        };
        submission.dispatches.iter().map(launch).collect()
    }
}

impl Device for Cuda {
    fn properties(&self) -> &Properties {
        &self.properties
    }

    fn allocate(&self, bytes: usize) -> Option<Buffer> {
        self.attempt(|| {
            let mut start = 0;
            // SAFETY: it takes a place for its answer.
            match unsafe { sys::cuMemAlloc_v2(&mut start, bytes) } {
                CUresult::CUDA_ERROR_OUT_OF_MEMORY => Ok(None),
                status => {
                    check(status).map(|()| Some(self.state.lock().add(Allocation::Card(start))))
                }
            }
        })
    }

    fn share(&self, memory: &Arc<HostPages>) -> Option<Buffer> {
        self.attempt(|| {
            let (start, length) = (memory.bytes().as_ptr().cast(), memory.bytes().len());
            // SAFETY: the memory is kept until it has been unregistered.
            let pinned = unsafe { call!(cuMemHostRegister_v2(start, length, 0)) };
            Ok(pinned.ok().map(|()| self.state.lock().add(Allocation::Host(memory.clone()))))
        })
    }

    fn write(&self, target: Address, bytes: &[u8]) {
        let (target, source) = (self.state.lock().address(target), bytes.as_ptr().cast());
        // SAFETY: the driver copies memory that is not pinned before it returns.
        self.attempt(|| unsafe {
            call!(cuMemcpyHtoDAsync_v2(target, source, bytes.len(), self.kernels))
        });
    }

    fn clear(&self, regions: &[Region]) {
        self.wipe_landing();
        for &Region { start, length } in regions {
            let start = self.state.lock().address(start);
            // SAFETY: the buffer outlives the stream's work.
            self.attempt(|| unsafe { call!(cuMemsetD8Async(start, 0, length, self.kernels)) });
        }
    }

    fn finish_writes(&self) {
        // SAFETY: the stream is alive.
        self.attempt(|| unsafe { call!(cuStreamSynchronize(self.kernels)) });
    }

    fn copy(&self, source: Address, target: Address, bytes: usize, after: Fence) -> Fence {
        let mut state = self.state.lock();
        let source = std::ptr::with_exposed_provenance(state.address(source) as usize);
        // SAFETY: both buffers outlive the stream's work.
        self.attempt(|| unsafe {
            state.wait_on_device(self.copies, after)?;
            call!(cuMemcpyHtoDAsync_v2(state.address(target), source, bytes, self.copies))?;
            state.fences.record(self.copies)
        })
    }

    fn submit(&self, submission: &Submission) -> Fence {
        let mut state = self.state.lock();
        // SAFETY: the stream is of the current context.
        self.attempt(|| unsafe {
            state.run(submission, self.kernels)?;
            state.fences.record(self.kernels)
        })
    }

    fn submit_and_read(&self, submission: &Submission, reads: &mut [(Address, &mut [u8])]) {
        // SAFETY: each target has room for its bytes, and the copies end before this does.
        self.attempt(|| unsafe {
            self.state.lock().run(submission, self.kernels)?;
            let (landing, mut landed, mut used) = (self.landing.lock(), Vec::new(), 0);
            for (source, bytes) in reads {
                let (source, length) = (self.state.lock().address(*source), bytes.len());
                let mut target = bytes.as_mut_ptr();
                if used + length <= LANDING_BYTES {
                    target = landing.add(used);
                    used += length;
                    landed.push((target, bytes));
                }
                call!(cuMemcpyDtoHAsync_v2(target.cast(), source, length, self.kernels))?;
            }
            call!(cuStreamSynchronize(self.kernels))?;
            for (place, bytes) in landed {
                bytes.copy_from_slice(std::slice::from_raw_parts(place, bytes.len()));
            }
            Ok(())
        });
    }

    fn wait(&self, fence: Fence) {
        let Some(event) = self.state.lock().fences.event(fence) else { return };
        // SAFETY: events live as long as the device.
        self.attempt(|| unsafe { call!(cuEventSynchronize(event)) });
    }

    fn failure(&self) -> Option<String> {
        self.failure.get().cloned()
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        self.wipe_landing();
        let state = std::mem::take(self.state.get_mut());
        // SAFETY: nothing is freed before the streams are idle, and the context goes last. A
        // failure here leaves nothing to be done.
        unsafe {
            let _ = call!(cuCtxSetCurrent(self.context));
            for stream in [self.kernels, self.copies] {
                let _ = call!(cuStreamSynchronize(stream)).and(call!(cuStreamDestroy_v2(stream)));
            }
            for buffer in &state.buffers {
                let _ = match buffer {
                    Allocation::Card(start) => call!(cuMemFree_v2(*start)),
                    Allocation::Host(it) => call!(cuMemHostUnregister(it.bytes().as_ptr().cast())),
                };
            }
            let _ = call!(cuMemFreeHost(self.landing.get_mut().cast()));
            drop(state);
            let _ = call!(cuDevicePrimaryCtxRelease_v2(self.card));
        }
    }
}
