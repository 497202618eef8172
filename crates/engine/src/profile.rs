//! Where the time goes, and how the routers choose.

use std::ops::{Index, IndexMut};
use std::time::{Duration, Instant};

use siskin_model::{Spec, Storage, UnitId};
use siskin_pager::{Slot, Traffic};

use crate::dense::DenseWeights;
use crate::experts::ExpertCache;
use crate::routing::Routing;

/// A part of the forward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The mixer: attention or a delta net.
    Attention,
    Router,
    Dense,
    Experts,
    Head,
}

impl Stage {
    pub const ALL: [Self; 5] =
        [Self::Attention, Self::Router, Self::Dense, Self::Experts, Self::Head];

    pub fn name(self) -> &'static str {
        ["attention", "router", "dense_mlp", "experts", "head"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ByStage<T>([T; Stage::ALL.len()]);

impl<T> Index<Stage> for ByStage<T> {
    type Output = T;

    fn index(&self, stage: Stage) -> &T {
        &self.0[stage as usize]
    }
}

impl<T> IndexMut<Stage> for ByStage<T> {
    fn index_mut(&mut self, stage: Stage) -> &mut T {
        &mut self.0[stage as usize]
    }
}

#[derive(Clone, Debug)]
pub struct Profile {
    /// Without the waits for the disk.
    pub times: ByStage<Duration>,
    /// The weights that one token goes through.
    pub bytes: ByStage<u64>,
    pub layers: Vec<LayerProfile>,
}

#[derive(Clone, Debug)]
pub struct LayerProfile {
    pub traffic: Traffic,
    /// Uses of an expert that the step before did not use.
    pub changes: u64,
    /// The steps that used each expert.
    pub uses: Vec<u64>,
}

impl LayerProfile {
    fn new(experts: usize) -> Self {
        Self { traffic: Traffic::default(), changes: 0, uses: vec![0; experts] }
    }
}

pub(crate) struct Profiler {
    profile: Profile,
    /// When the last lap ended, and how long the engine had stalled by then.
    lap: (Instant, Duration),
    /// Each layer's experts in its last step.
    latest: Vec<Vec<usize>>,
}

impl Profiler {
    pub fn new(spec: &Spec, storage: &Storage) -> Self {
        let size = |unit: UnitId| storage.units[unit.0].iter().map(|it| it.length).sum::<u64>();
        let mut bytes = ByStage::default();
        bytes[Stage::Head] = spec.head.slices.iter().map(|slice| size(slice.unit)).sum();
        for layer in &spec.layers[..spec.depth()] {
            bytes[Stage::Attention] += size(layer.mixer.unit());
            bytes[Stage::Dense] += layer.dense.as_ref().map_or(0, |dense| size(dense.unit));
            if let Some(experts) = &layer.experts {
                bytes[Stage::Router] += size(experts.router.unit);
                bytes[Stage::Experts] += experts.router.top_k as u64 * size(experts.units[0]);
            }
        }
        let experts =
            spec.layers.iter().map(|it| it.experts.as_ref().map_or(0, |it| it.units.len()));
        let layers = Vec::from_iter(experts.map(LayerProfile::new));
        Self {
            latest: vec![Vec::new(); layers.len()],
            profile: Profile { times: ByStage::default(), bytes, layers },
            lap: (Instant::now(), Duration::ZERO),
        }
    }

    /// Charges the time since the last lap to a stage, or to none, and returns it.
    pub fn lap<S: Slot>(
        &mut self,
        stage: impl Into<Option<Stage>>,
        dense: &DenseWeights<S>,
        experts: &ExpertCache<S>,
    ) -> Duration {
        let stalled = dense.traffic().stalled + experts.traffic().stalled;
        let (start, before) = std::mem::replace(&mut self.lap, (Instant::now(), stalled));
        let time = (self.lap.0 - start).saturating_sub(stalled - before);
        if let Some(stage) = stage.into() {
            self.profile.times[stage] += time;
        }
        time
    }

    pub fn record(&mut self, layer: usize, routing: &Routing, traffic: Traffic) {
        let chosen = Vec::from_iter(routing.groups.iter().map(|group| group.expert));
        let profile = &mut self.profile.layers[layer];
        profile.traffic = profile.traffic + traffic;
        for expert in &chosen {
            profile.uses[*expert] += 1;
            profile.changes += u64::from(self.latest[layer].binary_search(expert).is_err());
        }
        self.latest[layer] = chosen;
    }

    /// A layer's experts in its last step, in order.
    pub fn latest(&self, layer: usize) -> &[usize] {
        &self.latest[layer]
    }

    pub fn take(&mut self) -> Profile {
        let profile = self.profile.clone();
        self.profile.times = ByStage::default();
        for layer in &mut self.profile.layers {
            *layer = LayerProfile::new(layer.uses.len());
        }
        profile
    }
}
