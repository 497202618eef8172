//! Finds a model's drafter, and plans with it where it pays.

use std::sync::Arc;

use siskin_engine::{Plan, PlanRequest};
use siskin_model::{Checkpoint, Spec, Storage, add_drafter, holds_drafter};
use siskin_pager::Checksums;
use siskin_store::{FoundPart, Location, Part};

use crate::Result;
use crate::advice::Internal;
use crate::backends::AnyBackend;

/// A model together with its drafter.
#[derive(Clone)]
pub(crate) struct Drafting {
    pub spec: Arc<Spec>,
    pub storage: Arc<Storage>,
    /// Of the drafter's own files.
    pub checksums: Arc<Checksums>,
}

impl Drafting {
    /// Takes the drafter in the model's folder, or else the one in its own files.
    pub fn find(
        location: &Location,
        own: &Checkpoint,
        spec: &Spec,
        storage: &Storage,
    ) -> Result<Option<Self>> {
        let (joined, checksums) = match location.part(Part::Drafter).map_err(Internal::public)? {
            Some(FoundPart { prefix, checkpoint, checksums }) => {
                (add_drafter(spec, storage, &checkpoint, &prefix), checksums)
            }
            None if holds_drafter(spec, own) => {
                (add_drafter(spec, storage, own, ""), Checksums::default())
            }
            None => return Ok(None),
        };
        let (spec, storage) = joined.map_err(Internal::public)?;
        Ok(Some(Self { spec: spec.into(), storage: storage.into(), checksums: checksums.into() }))
    }

    /// A back end and a plan for the same context as one `without` it, if those promise to be faster.
    pub fn plan(
        &self,
        backend: &dyn AnyBackend,
        request: PlanRequest,
        without: &Plan,
    ) -> Option<(Box<dyn AnyBackend>, Plan)> {
        let other_bytes = request.other_bytes + self.checksums.bytes();
        let request = PlanRequest { context: Some(without.context), other_bytes, ..request };
        let own = backend.for_spec(self.spec.clone()).ok()?;
        let plan = Plan::new(&self.spec, &self.storage, &*own, request).ok()?;
        plan.repays_drafter(&*own, without, backend).then_some((own, plan))
    }
}
