//! The back end before a model is loaded, and the memory that one will take.

use std::sync::Arc;

use siskin_engine::{DeviceError, Footprint, LOGIT_ROWS, Result};
use siskin_model::graph::Op;
use siskin_model::{Layer, Mixer, Spec};
use siskin_pager::{Extent, READ_THREADS, Reader};

use crate::kv::Geometry;
use crate::pinned::PinLimit;
use crate::scratch::Scratch;
use crate::slot::GpuSlot;
use crate::{Device, Memory};

/// Drivers round each buffer up to this.
const ALLOCATION_BYTES: u64 = 2 << 20;

pub struct Gpu {
    pub(crate) spec: Arc<Spec>,
    pub(crate) device: Arc<dyn Device>,
    pub(crate) geometry: Geometry,
    /// Whether paged slots are host memory that the kernels read.
    pub(crate) in_place: bool,
    pub(crate) pin_limit: Arc<PinLimit>,
}

impl Gpu {
    /// With `as_card`, even memory that the device shares with the host is a tier of its own.
    pub fn new(spec: Arc<Spec>, device: Arc<dyn Device>, as_card: bool) -> Result<Self> {
        spec.layers.iter().try_for_each(check_limits)?;
        Ok(Self {
            geometry: Geometry::new(&spec),
            spec,
            in_place: !as_card && device.properties().memory == Memory::Shared { in_place: true },
            device,
            pin_limit: PinLimit::new(u64::MAX),
        })
    }

    /// Pins no more of the memory behind a card than this. The rest is copied through the driver.
    pub fn pinning_at_most(self, bytes: u64) -> Self {
        Self { pin_limit: PinLimit::new(bytes), ..self }
    }

    pub fn description(&self) -> String {
        self.device.properties().description.clone()
    }

    /// Differs wherever its rounding might.
    pub fn arithmetic(&self) -> String {
        self.device.properties().arithmetic()
    }
}

/// What the kernels have registers and shared memory for.
fn check_limits(layer: &Layer) -> Result<()> {
    let mut limits = Vec::new();
    if let Some(it) = layer.mixer.attention() {
        limits.extend([
            ("values in a head", it.shape.size, 512),
            ("query heads for a KV head", it.shape.group(), 16),
            ("query values for a KV head", it.shape.group() * it.shape.size, 4096),
        ]);
    }
    if let Some(it) = layer.mixer.delta() {
        limits.push(("values in a delta net's key", it.shape.key_size, 256));
        limits.push(("taps in a convolution", it.shape.taps, 8));
    }
    let ops = if let Mixer::Graph(graph) = &layer.mixer { &graph.ops[..] } else { &[] };
    limits.extend(ops.iter().filter_map(|op| match op {
        Op::Attend(it) => {
            Some(("values in a head", it.queries.lanes.max(it.entry.value_size), 1024))
        }
        Op::Connect(it) => Some(("residual streams", it.streams, 8)),
        _ => None,
    }));
    limits.extend(layer.experts.as_ref().map(|it| ("experts for a token", it.router.top_k, 64)));
    match limits.into_iter().find(|(_, count, limit)| count > limit) {
        None => Ok(()),
        Some((what, count, limit)) => Err(DeviceError::KernelLimit { what, count, limit }.into()),
    }
}

impl Footprint for Gpu {
    fn overhead_bytes(&self) -> u64 {
        let staging = 2 * READ_THREADS * Reader::STAGING_BYTES;
        let readback = 4 * LOGIT_ROWS * self.spec.vocabulary;
        self.device.properties().driver_bytes + (staging + readback) as u64
    }

    fn driver_bytes(&self) -> u64 {
        self.device.properties().driver_bytes
    }

    fn slack_bytes(&self) -> u64 {
        // A layer may have a buffer for its experts, and a few more hold all else.
        (self.spec.layers.len() as u64 + 8) * ALLOCATION_BYTES
    }

    fn slot_bytes(&self, unit: &[Extent]) -> usize {
        GpuSlot::bytes(unit)
    }

    fn cache_bytes(&self, length: usize) -> u64 {
        self.geometry.bytes(length) as u64
    }

    fn page_table_bytes(&self, context: usize) -> u64 {
        4 * self.geometry.sequence_table_words(context) as u64
    }

    fn scratch_bytes(&self, capacity: usize) -> u64 {
        Scratch::new(&self.spec, capacity).bytes() as u64
    }

    fn max_capacity(&self) -> usize {
        // Kernels count floats in 32 bits.
        let limit = (self.device.properties().max_buffer_bytes as u64).min(8 << 30);
        let fits = |&capacity: &usize| self.scratch_bytes(capacity) <= limit;
        (4..16).map(|power| 1 << power).take_while(fits).last().unwrap_or(0)
    }

    fn can_address(&self, context: usize, sequences: usize) -> bool {
        let most_pages = self.device.properties().max_buffer_bytes / self.geometry.page_bytes;
        (0..self.geometry.counts.len())
            .all(|layer| sequences * self.geometry.layer_pages(layer, context) <= most_pages)
    }

    fn working_set_bytes(&self) -> Option<u64> {
        self.device.properties().working_set_bytes
    }

    fn lends_cache(&self) -> bool {
        !self.in_place
    }

    fn is_elastic(&self) -> bool {
        false
    }
}
