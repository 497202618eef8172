//! What an install takes of its source: a model, or a part for one.

use siskin_model::{
    Checkpoint, EMBEDDER_FILES, Spec, Storage, Usage, add_drafter, describe, describe_vision,
    holds_vision,
};

use crate::origin::Origin;
use crate::source::Source;
use crate::{Error, Part, Reporter, Result};

/// Small models lose much at 4 bits, and gain little.
const FOUR_BIT_PARAMETERS: u64 = 8_000_000_000;
/// Rounding moves an embedding model's vectors, and a small one has little memory to save.
const ROUNDED_EMBEDDER_PARAMETERS: u64 = 1_000_000_000;

pub enum Contents {
    Model,
    /// A part for this model.
    Part(Part, Box<(Spec, Storage)>),
}

/// What was chosen of a source.
pub struct Selection<'a> {
    pub origin: Origin<'a>,
    pub checkpoint: Checkpoint,
    pub usage: Vec<Usage>,
    /// Those to keep beside `config.json`, if a safetensors source has them.
    pub files: Vec<&'static str>,
    /// What this many unquantized parameters are rounded to by default.
    pub usual_bits: fn(u64) -> Option<usize>,
}

impl Contents {
    pub fn select<'a>(&self, source: &Source, reporter: &Reporter<'a>) -> Result<Selection<'a>> {
        let (origin, gguf) = match self {
            Self::Part(Part::Vision, _) => Origin::open_vision(source, reporter)?,
            _ => Origin::open(source, reporter)?,
        };
        let checkpoint = match self {
            Self::Model => Checkpoint::read(origin.folder(), gguf.as_deref())?,
            Self::Part(..) => Checkpoint::read_companion(origin.folder(), gguf.as_deref())?,
        };
        let (storage, files, usual_bits): (_, _, fn(u64) -> _) = match self {
            Self::Model => match describe(&checkpoint)? {
                (Spec { embedder: None, .. }, storage) => {
                    (storage, siskin_text::FILES.into(), bits_of_model)
                }
                (_, storage) => {
                    (storage, [&siskin_text::FILES[..], &EMBEDDER_FILES].concat(), bits_of_embedder)
                }
            },
            // A drafter changes no answer.
            Self::Part(Part::Drafter, model) => {
                (add_drafter(&model.0, &model.1, &checkpoint, "")?.1, Vec::new(), |_| Some(4))
            }
            Self::Part(Part::Vision, model) if holds_vision(&checkpoint) => {
                (describe_vision(&model.0, &checkpoint, None)?.1, Vec::new(), |_| None)
            }
            Self::Part(Part::Vision, _) => return Err(Error::NoEncoder(source.to_string())),
        };
        Ok(Selection { origin, checkpoint, usage: storage.usage, files, usual_bits })
    }
}

fn bits_of_model(parameters: u64) -> Option<usize> {
    Some(if parameters < FOUR_BIT_PARAMETERS { 8 } else { 4 })
}

fn bits_of_embedder(parameters: u64) -> Option<usize> {
    (parameters >= ROUNDED_EMBEDDER_PARAMETERS).then_some(8)
}
