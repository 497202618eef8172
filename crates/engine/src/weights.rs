//! Turns a plan into slots, and reads what stays in them.

use std::sync::Arc;

use siskin_model::Spec;
use siskin_pager::{Pool, Readers, Slot};

use crate::dense::DenseWeights;
use crate::experts::ExpertCache;
use crate::{Compute, Plan, Purpose, Result};

pub struct Weights<S> {
    pub dense: DenseWeights<S>,
    pub experts: ExpertCache<S>,
}

impl<S: Slot> Weights<S> {
    pub fn load<C: Compute<Slot = S>>(
        spec: &Spec,
        plan: &Plan,
        compute: &mut C,
        readers: &Arc<Readers<S>>,
    ) -> Result<Self> {
        let (largest, stream_slots) =
            (plan.during(compute.footprint(), 0, 1), plan.most_stream_slots(compute.footprint()));
        let host = plan.behind_card(compute.footprint()).unwrap_or_default();
        let backed = |compute: &mut C, slots: Vec<S>, backing_sizes: Vec<usize>| {
            let backing = compute.slots(&backing_sizes, Purpose::Backing)?;
            Result::<_>::Ok(Pool::backed(readers.clone(), slots, backing))
        };

        let resident = Vec::from_iter(plan.dense[..largest.resident_units].iter().map(|it| it.1));
        let resident = Pool::new(readers.clone(), compute.slots(&resident, Purpose::Fixed)?);
        let own = compute.slots(&vec![plan.stream_slot_bytes; stream_slots], Purpose::Paged)?;
        let backing = vec![host.stream as usize / host.stream_slots.max(1); host.stream_slots];
        let mut dense = DenseWeights::new(plan, resident, backed(compute, own, backing)?);
        dense.resize(&largest);

        let classes = &plan.classes;
        let layers = || spec.moe_layers().zip(classes.layers.iter().copied());
        let units =
            || layers().flat_map(|(moe, class)| moe.units.iter().map(move |unit| (unit.0, class)));
        if !plan.fixes_experts(compute.footprint()) {
            let mut slots = compute.slots(&classes.sizes(largest.expert_slots), Purpose::Paged)?;
            if compute.footprint().lends_cache() {
                slots.extend(compute.lend_slots(&classes.sizes(plan.expert_count)[slots.len()..]));
            }
            let experts = backed(compute, slots, classes.sizes(host.expert_slots))?;
            let experts = experts.with_classes(&classes.slots, units());
            // Reading pins memory, which Windows charges to the card, so allocating comes first.
            dense.fill()?;
            return Ok(Self { dense, experts: ExpertCache::new(experts, false) });
        }
        let mut slots = Vec::new();
        for (moe, class) in layers() {
            slots.extend(
                compute.slots(&vec![classes.size(class); moe.units.len()], Purpose::Fixed)?,
            );
        }
        // They fill in order, so each expert meets a slot of its own size.
        let mut experts = Pool::new(readers.clone(), slots);
        dense.fill()?;
        experts.fill(units().map(|(unit, _)| unit))?;
        Ok(Self { dense, experts: ExpertCache::new(experts, true) })
    }
}
