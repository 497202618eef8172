//! Loads a model beside those that are loaded, all within one budget.
//!
//! A model is planned as if it were alone, so that its context does not depend on the others. They
//! stay if the requests of each can still run, and else go, the least recently used first.

use std::cell::Cell;
use std::sync::Arc;

use parking_lot::Mutex;
use siskin_engine::{Demand, Share};
use siskin_runtime::{Epoch, LoadedModel, WORKING_BYTES, Worker};

use super::abilities::fit;
use super::loader::{Loader, QUICK_POLL_INTERVAL, Resident, Selection};
use super::restoration::Restoration;
use super::shared::{Shared, load_shared};
use crate::advice::Internal;
use crate::files::reading_bytes;
use crate::load::{Described, Needs};
use crate::working::Overhead;
use crate::{Abilities, Error, ErrorKind, LoadOptions, Plan, Result, ServeOptions, Sight};

/// What stays free for reservations while a model that sees has others beside it: enough to decode a
/// large photograph, or to run an encoder.
const IMAGE_BYTES: u64 = 320 << 20;

/// A plan's demand, and whether its model is loaded with its encoder.
type Fit = (Demand, bool);

pub struct Running {
    pub worker: Worker,
    pub opened: Opened,
    pub restoration: Restoration,
    /// Last, since it outlasts the rest.
    pub share: Arc<Share>,
}

pub struct Opened {
    pub model: Arc<LoadedModel>,
    pub plan: Plan,
    pub described: Arc<Mutex<Described>>,
}

impl Loader {
    /// `None` if the load is given up. One that the user has chosen reads as many experts as fit.
    pub(super) fn open(&self, selection: &Selection, is_chosen: bool) -> Result<Option<Running>> {
        let ledger = &self.registry.ledger;
        loop {
            let Some(mut overhead) = self.clear_way(selection) else { return Ok(None) };
            let budget = selection.options.memory.or(overhead.spare).unwrap_or_default();
            let budget = budget.saturating_sub(overhead.outside_bytes());
            let is_alone = !self.has_residents();
            // Beside others, it is one of them that gives way to what is reserved.
            let reserved = if is_alone { ledger.balance().reserved } else { 0 };
            overhead.working_bytes = WORKING_BYTES.max(reserved + WORKING_BYTES / 2);
            let share = Arc::new(Share::open(ledger, budget, overhead.working_bytes));
            let reading = Demand { busy: reading_bytes(&selection.path), ..share.demand() };
            let misfit = Cell::new(None);
            if is_alone {
                // Nothing more can be reserved until the plan is known.
                share.try_claim(share.demand().most);
                share.rebalance_unloaded();
            } else if !share.try_plan(reading) {
                misfit.set(Some((reading, false)));
            } else if !self.await_floor(&share, reading.busy) {
                return Ok(None);
            }
            if misfit.get().is_none() {
                let admit = |needs: Needs, sees| self.admit(&share, needs, sees, is_alone, &misfit);
                match self.load(selection, overhead, &share, &admit, is_chosen) {
                    Err(error) if error.kind() == ErrorKind::Cancelled => {}
                    outcome => return outcome.map(Some),
                }
            }
            // It must hold nothing while it waits, since the others' requests may need all there is.
            drop(share);
            if let Some(fit) = misfit.get() {
                while !self.try_plan(&Share::open(ledger, budget, WORKING_BYTES), fit)
                    && self.evict()
                {}
            }
        }
    }

    /// Whether the plan fits. No image is to be refused because of another model.
    fn try_plan(&self, share: &Share, (demand, sees): Fit) -> bool {
        let others = self.residents();
        let is_seeing = |it: &Resident| it.plan.vision == Sight::Loaded;
        let needs_room = !others.is_empty() && (sees || others.iter().any(|it| is_seeing(&it.0)));
        drop(others);
        share.try_plan(demand)
            && (!needs_room || self.registry.ledger.balance().capacity >= IMAGE_BYTES)
    }

    /// Returns once a plan's engine may be loaded. If it does not fit beside the others, that is
    /// cancelled, and `misfit` has its demand.
    fn admit(
        &self,
        share: &Share,
        needs: Needs,
        sees: bool,
        is_alone: bool,
        misfit: &Cell<Option<Fit>>,
    ) -> Result<()> {
        let Needs { demand, loading } = needs;
        let while_loading = Demand { busy: demand.busy.max(loading), ..demand };
        let fits = self.try_plan(share, (while_loading, sees));
        misfit.set((!fits).then_some((while_loading, sees)));
        if fits && !is_alone {
            share.rest(0);
        }
        let is_admitted = fits && self.await_floor(share, loading);
        if is_admitted {
            // Its floor holds the memory from here on.
            share.try_plan(demand);
        }
        is_admitted.then_some(()).ok_or_else(|| Error::new(ErrorKind::Cancelled, "it must wait."))
    }

    /// False if the load is given up first.
    fn await_floor(&self, share: &Share, floor: u64) -> bool {
        let mut is_booked = false;
        while self.is_wanted() {
            is_booked = is_booked || share.claim(floor);
            share.rebalance_unloaded();
            if is_booked && share.has_floor() {
                return true;
            }
            std::thread::sleep(QUICK_POLL_INTERVAL);
        }
        false
    }

    fn load(
        &self,
        Selection { served_name, path, options, insists_on_context, .. }: &Selection,
        overhead: Overhead,
        share: &Arc<Share>,
        admit: &dyn Fn(Needs, bool) -> Result<()>,
        is_chosen: bool,
    ) -> Result<Running> {
        let ServeOptions { prompt_cache, think, queue, store, .. } = &self.options;
        let epoch = store.as_ref().map_or_else(Epoch::default, |store| Epoch::read(&store.epoch()));
        let mut fitted = options.clone();
        if options.vision || options.context.is_some() {
            fitted = fit(options, Abilities::read(path)?);
        }
        // The user who names a model with a context that it cannot have is told so.
        let options = &LoadOptions {
            context: if is_chosen && *insists_on_context {
                options.context
            } else {
                fitted.context
            },
            ..fitted
        };
        let Shared { mut scheduler, mut served, plan, files, digest, described } =
            load_shared(path, options, prompt_cache.clone(), epoch, overhead, &|needs| {
                admit(needs, options.vision)
            })?;
        let digest = digest.map_or_else(|| files.digest(), Ok)?;
        (served.name, served.thinking) = (served_name.clone(), *think);
        scheduler.set_share(share.clone());
        let (model, jobs) = LoadedModel::new(served, plan.parallel + queue, files.stamps.clone());
        let mut worker = Worker::new(scheduler, share.clone(), (model.clone(), jobs));
        if is_chosen {
            worker.warm(&|| self.is_wanted()).map_err(Internal::public)?;
        }
        Ok(Running {
            worker,
            opened: Opened { model, plan, described: Arc::new(described.into()) },
            restoration: Restoration::new(files, digest),
            share: share.clone(),
        })
    }
}
