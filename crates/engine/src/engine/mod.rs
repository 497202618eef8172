//! Sequences and steps, and the moving of memory between KV, scratch and weights.

mod encoding;
mod input;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use siskin_model::graph::{Place, Value};
use siskin_model::{LocalFolder, Rope, Spec, Storage, UnitId};
use siskin_pager::{Access, Checksums, Pages, Presence, Reader, Readers};

use crate::batch::divided;
use crate::experts::{ExpertCache, RouterData};
use crate::forward::Forward;
use crate::plan::extents;
use crate::profile::Profiler;
use crate::table::TableReader;
use crate::weights::Weights;
use crate::{
    Backend, Batch, Breakdown, Compute, Error, Executor, ExpertState, HostMemory, ImageRows,
    InputSpan, KvCache, KvStore, LOGIT_ROWS, LayerGroup, Monitor, Phase, Plan, Profile, Result,
    Sequence, Shortlist, Span, Statistics, image_runs,
};

const DISK_SAMPLE_BYTES: usize = 2_000_000_000;

/// How to read the weights.
#[derive(Clone, Debug)]
pub struct ReadOptions {
    /// By default, whichever measures best.
    pub access: Option<Access>,
    /// Whether experts may be prefetched.
    pub prefetch: bool,
    /// Whether decoding prefers an expert in memory to one on disk that nearly ties with it.
    pub prefer_cached: bool,
    /// What an installed model's weights must match. By default, nothing.
    pub checksums: Arc<Checksums>,
}

impl Default for ReadOptions {
    fn default() -> Self {
        Self { access: None, prefetch: true, prefer_cached: false, checksums: Arc::default() }
    }
}

/// A step, and its next layer.
struct Unfinished {
    batch: Batch,
    layer: usize,
}

impl Unfinished {
    fn includes(&self, sequence: usize) -> bool {
        self.batch.spans.iter().any(|span| span.sequence == sequence)
    }
}

pub struct Engine<B: Backend> {
    forward: Forward<B::Compute>,
    plan: Plan,
    groups: Vec<LayerGroup>,
    sequences: Vec<Sequence>,
    ropes: Vec<Rope>,
    table: Option<TableReader>,
    /// By their numbers among the vectors: an encoder's tables of positions.
    position_tables: Vec<Vec<f32>>,
    current: Option<Unfinished>,
    /// Each with its residual and its carried values.
    paused: Vec<(Unfinished, Pages)>,
    /// The rows that the back end's scratch is sized for.
    rows: usize,
    prefix_cache_bytes: u64,
    /// Kept free for reservations.
    ledger_bytes: u64,
    /// The most slots for experts while the system is short of memory.
    expert_limit: usize,
    access: Access,
}

impl<B: Backend> Engine<B> {
    /// Allocates what the plan allows, and reads the dense weights.
    pub fn load(
        spec: Arc<Spec>,
        storage: &Storage,
        folder: &LocalFolder,
        backend: B,
        plan: Plan,
        reading: ReadOptions,
    ) -> Result<Self> {
        let mut vectors = storage.read_vectors(folder)?;
        spec.adjustments.iter().for_each(|(id, adjustment)| adjustment.apply(&mut vectors[id.0]));
        let ropes = spec.ropes.iter().map(|rope| divided(rope, &vectors)).collect();
        let routers = RouterData::new(&spec, &vectors, storage.read_integers(folder)?);

        let paths: Vec<PathBuf> = storage.files.iter().map(|name| folder.0.join(name)).collect();
        let access = Access::choose(&paths, reading.access)?;
        let table = spec.table.as_ref().map(|table| {
            let reader = Reader::open(&paths, access, reading.checksums.clone())?;
            TableReader::new(table, storage, &vectors, &routers.integers, reader)
        });
        let mut position_tables = vec![Vec::new(); vectors.len()];
        for id in spec.encoder.iter().flat_map(|it| it.positions).flat_map(|it| it.1.tables()) {
            std::mem::swap(&mut position_tables[id.0], &mut vectors[id.0]);
        }
        let (table, mut compute) = (table.transpose()?, backend.load(vectors, &plan)?);
        let units = (0..storage.units.len()).map(|unit| extents(storage, UnitId(unit))).collect();
        let readers = Readers::start(&paths, units, access, reading.checksums)?;
        let mut weights = Weights::load(&spec, &plan, &mut compute, &readers)?;
        (weights.experts.prefers_cached, weights.experts.routers) =
            (reading.prefer_cached, routers);
        let ExpertCache { pool, is_fixed, .. } = &weights.experts;
        let can_prefetch = !is_fixed && (!pool.is_backed() || compute.overlaps_copies());
        let groups = LayerGroup::all(&spec, |layout| compute.entries(layout));
        Ok(Self {
            access,
            forward: Forward {
                prefetch: (reading.prefetch && can_prefetch).then(Default::default),
                profiler: Profiler::new(&spec, storage),
                spec,
                compute,
                weights,
                is_drafting: false,
            },
            sequences: vec![Sequence::new(&groups); plan.sequences],
            groups,
            plan,
            ropes,
            table,
            position_tables,
            current: None,
            paused: Vec::new(),
            rows: 1,
            prefix_cache_bytes: 0,
            ledger_bytes: 0,
            expert_limit: usize::MAX,
        })
    }

    /// Frees what the sequences, and `more_bytes` beside them, are about to take, so that the
    /// total never passes the budget. Returns with dense weights still to be filled in.
    fn divide(&mut self, more_bytes: usize) {
        let division = self.division(more_bytes);
        let expert_slots = division.expert_slots + self.forward.compute.lent_slots();
        self.forward.weights.experts.pool.resize(expert_slots.min(self.expert_limit));
        self.forward.weights.dense.resize(&division);
    }

    fn division(&self, more_bytes: usize) -> Breakdown {
        let footprint = self.forward.compute.footprint();
        let kv: u64 = self.sequences.iter().map(|it| footprint.cache_bytes(it.allocated)).sum();
        let paused: usize = self.paused.iter().map(|(_, residual)| residual.len()).sum();
        let held = kv + self.prefix_cache_bytes + self.ledger_bytes + (paused + more_bytes) as u64;
        self.plan.during(footprint, held, self.rows)
    }

    fn resident_experts(&self) -> usize {
        let (spec, experts) = (&self.forward.spec, &self.forward.weights.experts.pool);
        let units = spec.moe_layers().flat_map(|moe| &moe.units);
        units.filter(|unit| experts.presence(unit.0) == Presence::Resident).count()
    }

    /// Divides the memory anew at any time between two layers.
    fn rebalance(&mut self, more_bytes: usize) -> Result<()> {
        self.divide(more_bytes);
        self.forward.weights.dense.fill()?;
        if let Some(current) = &self.current {
            self.forward.announce_from(current.layer);
        }
        Ok(())
    }

    fn pause(&mut self) -> Result<()> {
        let Some(current) = self.current.take() else { return Ok(()) };
        let (spec, rows) = (self.forward.spec.clone(), current.batch.rows());
        let bytes = 4 * rows * (spec.hidden_size + spec.carried_floats());
        self.divide(bytes);
        let mut saved = Pages::new(bytes)?;
        let mut free = cast_slice_mut(&mut saved);
        for value in lasting_values(&spec) {
            let own = free.split_off_mut(..rows * value.width).expect("the widths add up");
            self.forward.compute.read_rows(value, own)?;
        }
        self.paused.push((current, saved));
        Ok(())
    }

    fn enter(&mut self, batch: &Batch, more_bytes: usize) -> Result<()> {
        (self.rows, self.forward.is_drafting) = (batch.capacity, false);
        self.divide(more_bytes);
        self.forward.compute.begin(batch)?;
        self.forward.weights.dense.fill()
    }
}

/// What a step has between two layers.
fn lasting_values(spec: &Spec) -> impl Iterator<Item = Value> {
    let residual = Value { place: Place::Residual, width: spec.hidden_size };
    [residual].into_iter().chain(spec.carried.iter().copied())
}

impl<B: Backend> Executor for Engine<B> {
    fn plan(&self) -> &Plan {
        &self.plan
    }

    fn phases_agree(&self) -> bool {
        B::PHASES_AGREE
    }

    fn begin(&mut self, phase: Phase, inputs: &[InputSpan], images: &[ImageRows]) -> Result<()> {
        inputs.iter().try_for_each(|&input| self.check(input))?;
        self.pause()?;
        let (mut tokens, mut spans) = (Vec::new(), Vec::new());
        for input in inputs {
            let sequence = &mut self.sequences[input.sequence];
            let rows = tokens.len()..tokens.len() + input.tokens.len();
            spans.push(Span { sequence: input.sequence, rows, first_position: sequence.written });
            tokens.extend(input.tokens);
            sequence.write_until(&self.groups, sequence.written + input.tokens.len());
            self.forward.compute.resize(input.sequence, sequence.allocated)?;
        }
        assert!((1..=self.plan.chunk).contains(&tokens.len()), "the step fits the plan");

        let hidden_size = self.forward.spec.hidden_size;
        let mut batch = Batch::new(phase, hidden_size, tokens, spans);
        self.rotate(&mut batch, 0);
        if self.forward.spec.longest_block > 0 {
            batch.blocks = image_runs(&batch.tokens).collect();
        }
        self.enter(&batch, 0)?;
        self.look_up(&batch)?;
        self.forward.weights.experts.begin(&self.forward.spec, &batch);
        self.forward.embed(&batch, images)?;
        self.current = Some(Unfinished { batch, layer: 0 });
        Ok(())
    }

    fn resume(&mut self, sequence: usize) -> Result<()> {
        let Some(at) = self.paused.iter().position(|(paused, _)| paused.includes(sequence)) else {
            return Ok(());
        };
        self.pause()?;
        let (resumed, saved) = self.paused.remove(at);
        self.enter(&resumed.batch, saved.len())?;
        let mut rest = cast_slice(&saved);
        for value in lasting_values(&self.forward.spec) {
            let own =
                rest.split_off(..resumed.batch.rows() * value.width).expect("the widths add up");
            self.forward.compute.write_rows(value, 0, own)?;
        }
        self.forward.announce_from(resumed.layer);
        self.current = Some(resumed);
        Ok(())
    }

    fn cancel(&mut self, sequence: usize) {
        self.current.take_if(|current| current.includes(sequence));
        self.paused.retain(|(paused, _)| !paused.includes(sequence));
    }

    fn advance(&mut self) -> Result<bool> {
        let Unfinished { batch, layer } = self.current.take().expect("a step has begun");
        self.forward.layer(layer, &batch)?;
        if layer + 1 < self.plan.layers {
            self.current = Some(Unfinished { batch, layer: layer + 1 });
            return Ok(true);
        }
        if self.forward.spec.encoder.is_some() {
            return self.forward.finish_encoding(&batch).map(|()| false);
        }
        let as_prefilled = batch.phase == Phase::Prefill || B::PHASES_AGREE;
        for span in batch.spans {
            self.sequences[span.sequence].extend(&batch.tokens[span.rows], as_prefilled);
        }
        Ok(false)
    }

    fn has_drafter(&self) -> bool {
        self.forward.spec.drafter.is_some()
    }

    fn draft(&mut self, inputs: &[InputSpan]) -> Result<()> {
        inputs.iter().try_for_each(|&input| self.check(input))?;
        self.pause()?;
        let spec = self.forward.spec.clone();
        let drafter = spec.drafter.as_ref().expect("the model has a drafter");
        let (mut tokens, mut spans) = (Vec::new(), Vec::new());
        for (row, input) in inputs.iter().enumerate() {
            let sequence = &mut self.sequences[input.sequence];
            let end = sequence.written + if drafter.advances { input.tokens.len() } else { 0 };
            sequence.allocated = sequence.allocated.max(end);
            self.forward.compute.resize(input.sequence, sequence.allocated)?;
            tokens.extend(input.tokens.last());
            spans.push(Span {
                sequence: input.sequence,
                rows: row..row + 1,
                first_position: end - 1,
            });
        }
        let mut batch = Batch::new(Phase::Decode, drafter.hidden_size, tokens, spans);
        self.rotate(&mut batch, usize::from(!drafter.advances));
        self.enter(&batch, 0)?;
        self.forward.is_drafting = true;
        self.forward.embed(&batch, &[])?;
        (drafter.first_layer..spec.layers.len())
            .try_for_each(|layer| self.forward.layer(layer, &batch))
    }

    fn logits(&mut self, rows: &[u32]) -> Result<&mut [f32]> {
        assert!(self.current.is_none() && rows.len() <= LOGIT_ROWS);
        let logits = self.forward.logits(rows)?;
        let finite = logits.iter().fold(true, |finite, logit| finite & logit.is_finite());
        if finite { Ok(logits) } else { Err(Error::NotFinite) }
    }

    fn has_shortlists(&self) -> bool {
        B::HAS_SHORTLISTS
    }

    fn shortlists(&mut self, rows: &[u32]) -> Result<Vec<Shortlist>> {
        assert!(self.current.is_none() && rows.len() <= LOGIT_ROWS);
        self.forward.shortlists(rows)
    }
}

impl<B: Backend> KvCache for Engine<B> {
    fn layer_groups(&self) -> &[LayerGroup] {
        &self.groups
    }

    fn sequence(&self, index: usize) -> &Sequence {
        &self.sequences[index]
    }

    fn restore_prefix(&mut self, index: usize, tokens: &[u32]) -> Result<Vec<Range<usize>>> {
        self.cancel(index);
        let sequence = &mut self.sequences[index];
        let held = sequence.allocated;
        let missing = sequence.restore_prefix(&self.groups, tokens);
        // The CPU can give back only a whole cache.
        if tokens.is_empty() || !self.forward.compute.footprint().is_elastic() {
            sequence.allocated = tokens.len();
        }
        if sequence.allocated != held {
            self.forward.compute.resize(index, sequence.allocated)?;
        }
        if missing.iter().any(|positions| !positions.is_empty()) {
            self.rebalance(0)?;
        }
        Ok(missing)
    }

    fn rewindable_until(&self, length: usize) -> usize {
        let limiting = self.groups.iter().filter(|group| !group.is_recurrent);
        limiting.map(|group| group.truncatable_until(length)).fold(usize::MAX, usize::min)
    }

    fn rewind(&mut self, sequence: usize, length: usize) {
        let written = self.sequences[sequence].written;
        assert!(written <= self.rewindable_until(length), "a layer has overwritten what it needs");
        self.forward.compute.rewind(sequence, written - length);
        self.sequences[sequence].rewind(&self.groups, length);
    }

    fn snapshot(
        &mut self,
        sequence: usize,
        cache: usize,
        positions: Range<usize>,
        bytes: &mut [u8],
    ) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        self.forward.compute.snapshot(sequence, cache, positions, bytes)
    }

    fn restore(
        &mut self,
        sequence: usize,
        cache: usize,
        positions: Range<usize>,
        bytes: &[u8],
    ) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        self.forward.compute.restore(sequence, cache, positions, bytes)
    }
}

impl<B: Backend> HostMemory for Engine<B> {
    fn kv_capacity(&self) -> u64 {
        self.plan.guaranteed_sequences as u64 * self.sequence_bytes(self.plan.context)
            + self.plan.spare_bytes
    }

    fn sequence_bytes(&self, length: usize) -> u64 {
        let footprint = self.forward.compute.footprint();
        if footprint.is_elastic() { footprint.cache_bytes(length) } else { 0 }
    }

    fn reserve_for_prefix_cache(&mut self, bytes: u64) -> Result<()> {
        let grows = bytes > std::mem::replace(&mut self.prefix_cache_bytes, bytes);
        if grows { self.rebalance(0) } else { Ok(()) }
    }

    fn reserve_for_ledger(&mut self, bytes: u64) -> Result<()> {
        self.ledger_bytes = bytes;
        if self.forward.compute.footprint().is_elastic() { self.rebalance(0) } else { Ok(()) }
    }

    fn limit_experts(&mut self, surplus: i64) -> Result<()> {
        if !self.forward.compute.footprint().is_elastic() {
            return Ok(());
        }
        let held = self.resident_experts();
        let more = surplus.div_euclid(self.plan.expert_slot_bytes as i64);
        self.expert_limit = (held as i64 + more).max(self.plan.least_expert_slots as i64) as usize;
        if self.expert_limit < held { self.rebalance(0) } else { Ok(()) }
    }

    fn warm(&mut self, goes_on: &dyn Fn() -> bool) -> Result<()> {
        self.rebalance(0)?;
        let (spec, experts) = (&self.forward.spec, &mut self.forward.weights.experts.pool);
        let evenly = (0..spec.most_experts()).flat_map(|expert| {
            spec.moe_layers().filter_map(move |moe| Some(moe.units.get(expert)?.0))
        });
        Ok(experts.fill_empty(evenly, goes_on)?)
    }
}

impl<B: Backend> Monitor for Engine<B> {
    fn statistics(&self) -> Statistics {
        let Weights { dense, experts } = &self.forward.weights;
        Statistics { experts: experts.traffic(), dense: dense.traffic() }
    }

    fn usage(&self) -> Breakdown {
        let (plan, footprint) = (&self.plan, self.forward.compute.footprint());
        let mut parts;
        if footprint.is_elastic() {
            parts = self.division(0);
            parts.kv -= self.ledger_bytes;
            parts.expert_slots = self.resident_experts();
            parts.experts = plan.classes.bytes(parts.expert_slots);
        } else {
            // A GPU takes its slots and its KV cache when it loads.
            parts = plan.host(footprint).parts;
            parts.kv = parts.kv - plan.spare_bytes + self.prefix_cache_bytes;
        }
        Breakdown { program: parts.program - plan.working_bytes, ..parts }
    }

    fn expert_map(&self) -> Vec<Vec<ExpertState>> {
        let Forward { spec, weights, profiler, .. } = &self.forward;
        let ExpertCache { pool, unseen_uses, .. } = &weights.experts;
        let layers = spec.layers[..spec.depth()].iter().enumerate().filter_map(|(index, layer)| {
            // A device that chooses by itself does not tell.
            let used = if *unseen_uses > 0 { &[] } else { profiler.latest(index) };
            let state = |(expert, unit): (usize, &UnitId)| ExpertState {
                presence: pool.presence(unit.0),
                missed: used.binary_search(&expert).ok().map(|_| pool.missed(unit.0)),
            };
            Some(layer.experts.as_ref()?.units.iter().enumerate().map(state).collect())
        });
        layers.collect()
    }

    fn take_profile(&mut self) -> Profile {
        self.forward.profiler.take()
    }

    fn access(&self) -> Access {
        self.access
    }

    fn disk_bandwidth(&mut self) -> Result<f64> {
        let Forward { spec, weights: Weights { dense, experts }, .. } = &mut self.forward;
        if self.plan.expert_count == 0 || experts.is_fixed {
            return dense.bandwidth(DISK_SAMPLE_BYTES.div_ceil(self.plan.stream_slot_bytes));
        }
        let units = spec.moe_layers().flat_map(|moe| &moe.units);
        let mut units = Vec::from_iter(units.map(|unit| unit.0));
        fastrand::shuffle(&mut units);
        units.truncate(DISK_SAMPLE_BYTES.div_ceil(self.plan.expert_slot_bytes));
        Ok(experts.pool.bandwidth(&units)?)
    }

    fn memory_bandwidth(&self) -> Option<f64> {
        self.forward.compute.bandwidth(&self.forward.weights.dense.residents())
    }
}
