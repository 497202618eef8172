//! The back end before a model is loaded, and the memory that one will take.

use std::sync::Arc;

use siskin_engine::{Footprint, Phase, Result, ScratchSizes};
use siskin_model::{Layer, Spec};
use siskin_pager::{Extent, HostSlot, host_bytes};

use crate::cache::LayerCache;
use crate::machine::{FloatKernel, Machine};
use crate::operand::Order;
use crate::scratch::Scratch;
use crate::simd::Isa;
use crate::threads::Threads;
use crate::{UBATCH, attention, delta};

/// A thread's stack, its part of the heap, and its tile of unpacked weights.
const THREAD_BYTES: u64 = 1 << 20;

pub struct Cpu {
    pub(crate) spec: Arc<Spec>,
    pub(crate) machine: Machine,
}

impl Cpu {
    pub fn new(spec: Arc<Spec>, threads: usize, isa: Isa) -> Result<Self> {
        let threads = Threads::new(threads).map_err(siskin_pager::Error::Thread)?;
        let (phase, hidden_size, epsilon) = (Phase::Decode, spec.hidden_size, spec.epsilon);
        let orders =
            Order::ALL.map(|order| spec.matrices().any(|it| Order::of(it.format) == Some(order)));
        let float_kernel = match &spec.encoder {
            None => FloatKernel::Rows,
            Some(it) if it.pixels.is_some() && isa.has_fast_pairs() && !orders.contains(&true) => {
                FloatKernel::Q16Gemm
            }
            Some(_) => FloatKernel::Gemm,
        };
        Ok(Self {
            machine: Machine {
                threads,
                isa,
                phase,
                vectors: Vec::new(),
                hidden_size,
                epsilon,
                float_kernel,
                orders,
            },
            spec,
        })
    }

    pub(crate) fn scratch(&self, capacity: usize) -> Result<Scratch> {
        Scratch::new(ScratchSizes::new(&self.spec, capacity, UBATCH), self.workspace(capacity))
    }

    fn workspace(&self, capacity: usize) -> usize {
        self.spec.most(|Layer { mixer, .. }| {
            let attention = mixer.attention().map(|it| attention::workspace_floats(it.shape));
            let delta =
                mixer.delta().map(|it| delta::workspace_floats(it.shape, capacity.min(UBATCH)));
            attention.or(delta).unwrap_or(0)
        })
    }
}

impl Footprint for Cpu {
    fn overhead_bytes(&self) -> u64 {
        // The rows of dense slots and of expert slots may each be in use only in part.
        let others = 2 * HostSlot::SLACK_BYTES + delta::TentativeRows::bytes(&self.spec);
        self.machine.threads.count() as u64 * THREAD_BYTES + others as u64
    }

    fn slot_bytes(&self, unit: &[Extent]) -> usize {
        host_bytes(unit)
    }

    fn cache_bytes(&self, length: usize) -> u64 {
        self.spec.caches().map(|layout| LayerCache::bytes(layout, length) as u64).sum()
    }

    fn scratch_bytes(&self, capacity: usize) -> u64 {
        let sizes = ScratchSizes::new(&self.spec, capacity, UBATCH);
        Scratch::bytes(sizes, self.workspace(capacity)) as u64
    }

    fn max_capacity(&self) -> usize {
        usize::MAX
    }

    fn is_elastic(&self) -> bool {
        true
    }
}
