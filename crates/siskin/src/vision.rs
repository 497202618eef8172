//! Finds a model's image encoder, and makes room for it in a plan.
//!
//! On the CPU it is loaded for each image, in memory that the experts give up meanwhile. A GPU's memory
//! cannot be given up, so there it is set aside.

use std::path::PathBuf;
use std::sync::Arc;

use siskin_engine::{Plan, PlanRequest, ReadOptions, Tier};
use siskin_model::{
    Checkpoint, IMAGE_TOKENS, LocalFolder, Spec, Storage, Vision, describe_vision, holds_vision,
    sees_images,
};
use siskin_pager::Checksums;
use siskin_runtime::{ImageEncoder, Sight, Tower};
use siskin_store::{FoundPart, Location, Part};

use crate::advice::Internal;
use crate::backends::AnyBackend;
use crate::load::Described;
use crate::{Error, Result};

/// What it takes to decode a screenshot and keep a few images' rows, and to decode a large photograph.
const IMAGE_BYTES: [u64; 2] = [48 << 20, 320 << 20];

/// An image encoder whose headers have been read.
#[derive(Clone)]
pub(crate) struct Seeing {
    pub vision: Arc<Vision>,
    storage: Arc<Storage>,
    checksums: Arc<Checksums>,
}

/// The encoder's part of a plan.
pub(crate) struct PlannedTower {
    backend: Box<dyn AnyBackend>,
    plan: Plan,
}

/// Of a model that has not been loaded with its encoder. A part that cannot be read counts, so that
/// loading it says what is wrong.
pub(crate) fn sight_at(location: Option<&Location>, spec: &Spec, own: &Checkpoint) -> Sight {
    let has_part = || location.is_some_and(|it| !matches!(it.part(Part::Vision), Ok(None)));
    match sees_images(spec, own) {
        false => Sight::Blind,
        true if holds_vision(own) || has_part() => Sight::NotLoaded,
        true => Sight::NotInstalled,
    }
}

impl Seeing {
    /// Takes the encoder in the model's folder, or else the one in its own files.
    pub fn find(location: &Location, spec: &Spec, tokens: Option<usize>) -> Result<Self> {
        if let Some(count) = tokens.filter(|count| !IMAGE_TOKENS.contains(count)) {
            let (least, most) = IMAGE_TOKENS.into_inner();
            let message = format!("is {count}, and must be from {least} to {most}.");
            return Err(Error::invalid_option(
                "--image-tokens",
                "LoadOptions::image_tokens",
                message,
            ));
        }
        let FoundPart { prefix, checkpoint, checksums } =
            match location.part(Part::Vision).map_err(Internal::public)? {
                Some(part) => part,
                None => {
                    let (checkpoint, checksums) = location.read().map_err(Internal::public)?;
                    FoundPart { prefix: String::new(), checkpoint, checksums }
                }
            };
        let (vision, mut storage) =
            describe_vision(spec, &checkpoint, tokens).map_err(Internal::public)?;
        storage.files.iter_mut().for_each(|name| name.insert_str(0, &prefix));
        Ok(Self { vision: vision.into(), storage: storage.into(), checksums: checksums.into() })
    }

    pub fn paths(&self, folder: &LocalFolder) -> impl Iterator<Item = PathBuf> {
        self.storage.files.iter().map(|name| folder.0.join(name))
    }

    /// Plans the tower on the model's device, and returns what is left for the model. The tower keeps
    /// its weights on a GPU if `has_room` says that this costs the model nothing.
    pub fn plan(
        &self,
        model: &dyn AnyBackend,
        request: PlanRequest,
        has_room: impl Fn(PlanRequest) -> bool,
    ) -> Result<(PlannedTower, PlanRequest)> {
        let (spec, has_card) = (&self.vision.tower, request.card_budget.is_some());
        let backend = model.for_spec(spec.clone().into()).map_err(Internal::public)?;
        let tables = self.checksums.bytes() + self.storage.index_bytes();
        let request = PlanRequest { other_bytes: request.other_bytes + tables, ..request };
        let plan = |resident| Plan::of_tower(spec, &self.storage, &*backend, has_card, resident);
        if backend.is_elastic() {
            return Ok((PlannedTower { plan: plan(false), backend }, request));
        }
        let beside = |plan: &Plan| PlanRequest {
            other_bytes: request.other_bytes + plan.budget(Tier::Host),
            other_card_bytes: plan.budget(Tier::Card),
            working_bytes: request.working_bytes + IMAGE_BYTES[0],
            wanted_working_bytes: request.wanted_working_bytes + IMAGE_BYTES[1],
            ..request
        };
        let plan = plan(has_room(beside(&plan(true))));
        let request = beside(&plan);
        Ok((PlannedTower { plan, backend }, request))
    }

    pub fn start(
        &self,
        folder: &LocalFolder,
        PlannedTower { backend, plan }: PlannedTower,
        reading: ReadOptions,
    ) -> siskin_engine::Result<ImageEncoder> {
        let (Self { vision, storage, checksums }, folder) =
            (self.clone(), LocalFolder(folder.0.clone()));
        let (is_elastic, bytes) = (backend.is_elastic(), plan.budget(Tier::Host));
        let spec = Arc::new(vision.tower.clone());
        let load = move || {
            Described::check_vectors(&folder, &storage, checksums.clone())?;
            let reading = ReadOptions { checksums: checksums.clone(), ..reading.clone() };
            backend.for_spec(spec.clone())?.load_engine(
                spec.clone(),
                &storage,
                &folder,
                plan.clone(),
                reading,
            )
        };
        let tower = match is_elastic {
            true => Tower::OnDemand { bytes, load: Box::new(load) },
            false => Tower::Loaded(load()?),
        };
        Ok(ImageEncoder { vision, tower })
    }
}
