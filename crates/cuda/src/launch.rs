//! From dispatches to launches, one by one or as a graph.

use std::ffi::c_void;
use std::ptr::{from_ref, null_mut};

use cudarc::driver::sys::{
    CUDA_KERNEL_NODE_PARAMS, CUdeviceptr, CUfunction, CUgraphEdgeData, CUgraphExec, CUstream,
};
use siskin_gpu::params::MatmulParams;
use siskin_gpu::{Dispatch, Kernel, Shape, params};
use siskin_model::{DeltaHeads, Format};

use crate::driver::{Result, ask, call};

/// The kernels' `Launch`.
#[repr(C)]
struct Argument {
    /// The scratch, the vectors, the tables, and the dispatch's own data.
    buffers: [CUdeviceptr; 4],
    shape: [u32; 6],
    params: [u8; params::MAX_BYTES],
}

pub struct Launch {
    function: CUfunction,
    grid: [u32; 3],
    block: [u32; 2],
    argument: Argument,
}

impl Launch {
    pub fn new(
        function: CUfunction,
        dispatch: &Dispatch,
        buffers: [CUdeviceptr; 4],
        multiprocessors: u32,
    ) -> Self {
        let (grid, block) = geometry(dispatch, multiprocessors);
        let shape = shape(dispatch.kernel.shape()).map(|count| count as u32);
        let argument = Argument { buffers, shape, params: dispatch.kernel.params() };
        Self { function, grid, block, argument }
    }

    /// # Safety
    ///
    /// The function, the buffers and the stream must be alive, in the current context.
    pub unsafe fn run(&self, stream: CUstream) -> Result {
        let Self { function, grid: [x, y, z], block: [width, height], .. } = *self;
        let mut arguments = self.arguments();
        let arguments = arguments.as_mut_ptr();
        // SAFETY: the driver copies the argument before it returns.
        unsafe {
            call!(cuLaunchKernel(
                function,
                x,
                y,
                z,
                width,
                height,
                1,
                0,
                stream,
                arguments,
                null_mut()
            ))
        }
    }

    fn arguments(&self) -> [*mut c_void; 1] {
        [from_ref(&self.argument).cast_mut().cast()]
    }
}

/// Launches that run in turn, and cost the host as much as one.
pub struct Graph(CUgraphExec);

impl Graph {
    /// With `overlaps`, each launch may start once the one before it has called `await_inputs`.
    ///
    /// # Safety
    ///
    /// As for [`Launch::run`], until this is dropped.
    pub unsafe fn new(launches: &[Launch], overlaps: bool) -> Result<Self> {
        const PROGRAMMATIC: CUgraphEdgeData =
            CUgraphEdgeData { from_port: 1, to_port: 0, type_: 1, reserved: [0; 5] };
        // SAFETY: the driver copies each argument, and the instance outlives the graph.
        unsafe {
            let graph = ask!(cuGraphCreate(0))?;
            let chain = launches.iter().try_fold(None, |previous: Option<_>, launch| {
                let mut arguments = launch.arguments();
                let node = CUDA_KERNEL_NODE_PARAMS {
                    func: launch.function,
                    gridDimX: launch.grid[0],
                    gridDimY: launch.grid[1],
                    gridDimZ: launch.grid[2],
                    blockDimX: launch.block[0],
                    blockDimY: launch.block[1],
                    blockDimZ: 1,
                    kernelParams: arguments.as_mut_ptr(),
                    ..std::mem::zeroed()
                };
                let after = if overlaps { &[] } else { previous.as_slice() };
                let node =
                    ask!(cuGraphAddKernelNode_v2(graph, after.as_ptr(), after.len(), &node))?;
                if let Some(previous) = previous.filter(|_| overlaps) {
                    call!(cuGraphAddDependencies_v2(graph, &previous, &node, &PROGRAMMATIC, 1))?;
                }
                Ok(Some(node))
            });
            let instance = chain.and_then(|_| ask!(cuGraphInstantiateWithFlags(graph, 0)));
            call!(cuGraphDestroy(graph)).and(instance.map(Self))
        }
    }

    /// # Safety
    ///
    /// The stream must be alive, in the current context.
    pub unsafe fn run(&self, stream: CUstream) -> Result {
        // SAFETY: the caller's promise.
        unsafe { call!(cuGraphLaunch(self.0, stream)) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the driver lets a graph that is running finish.
        let _ = unsafe { call!(cuGraphExecDestroy(self.0)) };
    }
}

pub fn entry_point(dispatch: &Dispatch) -> &'static str {
    match dispatch.kernel {
        Kernel::Gemv(..) if dispatch.extent[1] > 1 => "gemv_batch",
        Kernel::Attention(heads, _) if heads.size > 256 => "attention_wide",
        kernel => kernel.name(),
    }
}

/// Each block stages its inputs once, so there are no more than can run at a time, unless a second
/// round of them fills the card much better.
fn vector_geometry(
    format: Format,
    params: MatmulParams,
    [rows, inputs, jobs]: [u32; 3],
    multiprocessors: u32,
) -> ([u32; 3], [u32; 2]) {
    const THREADS: u32 = 512;
    let (step, team_rows, block_inputs) = if format.block() == 1 { (4, 1, 2) } else { (32, 2, 4) };
    // A lane loads up to three steps along a row at once.
    let team = (params.operand.columns / step).div_ceil(3).next_power_of_two().clamp(8, 32);
    let (warps, batches) = (rows.div_ceil(32 / team * team_rows), inputs.div_ceil(block_inputs));
    let room = if inputs == 1 { 2 * multiprocessors } else { multiprocessors };
    let share = room as f32 * rows as f32 / (batches * params.all_rows) as f32;
    let blocks = if share.fract() > 0.2 * share { 2.0 * share } else { share };
    ([(blocks as u32).clamp(1, warps.div_ceil(2)), batches, jobs], [team, THREADS / team])
}

/// The grid of blocks and the threads of each, as the kernels' sources expect them.
fn geometry(
    &Dispatch { kernel, extent: [x, y, z], .. }: &Dispatch,
    multiprocessors: u32,
) -> ([u32; 3], [u32; 2]) {
    const THREADS: u32 = 256;
    let grid = match kernel {
        Kernel::Gemv(format, params) => {
            return vector_geometry(format, params, [x, y, z], multiprocessors);
        }
        Kernel::WeightedSum(_) => return ([x.div_ceil(256), y, z], [64, 1]),
        Kernel::Rope(heads, _) => return ([x, y, z], [32 * heads.size.div_ceil(64) as u32, 1]),
        Kernel::TopK(_) => return ([x, y, z], [32, 1]),
        Kernel::Combine(heads, _) => [x, heads.size.div_ceil(256) as u32, z],
        Kernel::Gemm(format, _) => {
            let rows = if format.block() == 1 { 64 } else { 128 };
            return ([x.div_ceil(rows), y.div_ceil(64), z], [128, 1]);
        }
        Kernel::Attention(heads, params) if params.consecutive | params.shares_splits != 0 => {
            [x, (y * heads.group() as u32).div_ceil(16), z]
        }
        Kernel::DeltaRule(..) | Kernel::Summarize(_) | Kernel::Shortlist(_) => {
            [x.div_ceil(THREADS / 32), y, z]
        }
        Kernel::Conv(..)
        | Kernel::Softcap(_)
        | Kernel::Map(_)
        | Kernel::Rotate(_)
        | Kernel::Store(_)
        | Kernel::Pool(_)
        | Kernel::Score(_)
        | Kernel::Connect(_) => [x.div_ceil(THREADS), y, z],
        _ => [x, y, z],
    };
    (grid, [THREADS, 1])
}

/// The kernels' `Groups`, `Heads` or `DeltaHeads`.
fn shape(shape: Shape) -> [usize; 6] {
    match shape {
        Shape::Weights(Format::Affine { group, scales, .. }) => {
            [(group / 32).ilog2() as usize, scales as usize, 0, 0, 0, 0]
        }
        Shape::Weights(Format::Fp8(scales)) => [0, scales.number(), 0, 0, 0, 0],
        Shape::Weights(Format::Ggml(kind)) => {
            [0, 0, kind.grid().map_or(0, |grid| grid.start), 0, 0, 0]
        }
        Shape::Attention(it) => [it.query_heads, it.kv_heads, it.size, it.query_stride(), 0, 0],
        Shape::Delta(it) => {
            let DeltaHeads { key_heads, key_size, value_heads, value_size, taps, alternating } = it;
            [key_heads, key_size, value_heads, value_size, taps, alternating.into()]
        }
        _ => [0; 6],
    }
}
