//! Plans for a model while another may be running, without passing that one's budget.

use std::path::PathBuf;

use siskin_server::Aside;
use siskin_store::Location;

use super::heap::tidily;
use super::host::{Host, Phase, Selection};
use super::shared::for_many;
use crate::error::Internal;
use crate::load::{Described, IDLE_DRIVER_BYTES};
use crate::{Plan, Result};

/// Reading the largest tokenizer takes less.
const READING_BYTES: u64 = 128 << 20;

#[derive(Default)]
pub struct Previews {
    /// A slider asks for the same model again and again.
    latest: Option<(PathBuf, Described)>,
    /// Whether graphics drivers are in the process, which they never leave.
    has_drivers: bool,
    for_drivers: Option<Aside>,
}

impl Previews {
    pub fn plan(
        &mut self,
        host: &Host,
        Selection { path, options, .. }: &Selection,
    ) -> Result<Plan> {
        let (mut options, phase) = (for_many(options), host.phase());
        options.memory = options.memory.or(Some(host.memory().spare));
        self.has_drivers |= options.device.loads_drivers();
        if let Phase::Ready(running, facts) = &phase {
            // What is free on a card now leaves out what this process would give back.
            let held = facts.plan.gpu.as_ref().filter(|_| running.options.gpu_memory.is_none());
            options.gpu_memory = options.gpu_memory.or(held.map(|gpu| gpu.budget_bytes));
            self.make_way_for_drivers(host, running);
        }
        let described = match self.latest.take() {
            Some((known, described)) if known == *path => described,
            _ => {
                let _aside = host.station.set_aside(READING_BYTES);
                let location = Location::at(path).map_err(Internal::public)?;
                tidily(|| Described::at(&location).map(Described::for_planning))?
            }
        };
        self.latest.insert((path.clone(), described)).1.on_device(&options, |it| Ok(it.summary))
    }

    /// A plan counts drivers only if its own device needs them.
    pub fn make_way_for_drivers(&mut self, host: &Host, running: &Selection) {
        let are_planned = running.options.device.loads_drivers();
        self.has_drivers |= are_planned;
        let aside =
            || self.for_drivers.take().unwrap_or_else(|| host.station.set_aside(IDLE_DRIVER_BYTES));
        self.for_drivers = (self.has_drivers && !are_planned).then(aside);
    }

    /// A model's files are about to change.
    pub fn forget(&mut self) {
        self.latest = None;
    }
}
