//! Suits a server's options, which are for all its models, to what one of them can do.

use std::path::Path;

use siskin_store::{Location, Part};

use crate::{Abilities, LoadOptions, Sight};

/// Options that ask nothing of the model that it lacks.
pub fn fit(options: &LoadOptions, abilities: Abilities) -> LoadOptions {
    LoadOptions {
        context: options.context.map(|it| it.min(abilities.max_context)),
        vision: options.vision && abilities.sight == Sight::NotLoaded,
        ..options.clone()
    }
}

/// Whether an image encoder lies beside the model. Only the encoder's header is read, which is small.
pub fn has_encoder_part(path: &Path) -> bool {
    Location::at(path).is_ok_and(|it| !matches!(it.part(Part::Vision), Ok(None)))
}
