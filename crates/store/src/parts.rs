//! The optional parts of a model. Each lies in a subfolder of the model's, and is an install of its own.

use std::path::Path;

use siskin_model::{Checkpoint, Folder, LocalFolder, describe, sees_images};
use siskin_pager::Checksums;

use crate::contents::Contents;
use crate::install::{install, repair};
use crate::journal::{JOURNAL, Journal};
use crate::manifest::{Manifest, Provenance};
use crate::source::Source;
use crate::store::{check_same, relocate};
use crate::{Error, Location, Quantize, Reporter, Result, Store, choice};

/// The drafters of the catalog's models that lack one in their own files.
const DRAFTERS: [(&str, &str); 3] = [
    ("gemma4", "google/gemma-4-26B-A4B-it-assistant"),
    ("gemma4-e2b", "google/gemma-4-E2B-it-assistant"),
    ("qwen3.6", "Qwen/Qwen3.6-35B-A3B"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Drafter,
    /// The encoder of images.
    Vision,
}

impl Part {
    pub const ALL: [Self; 2] = [Self::Drafter, Self::Vision];

    pub fn folder(self) -> &'static str {
        match self {
            Self::Drafter => "drafter",
            Self::Vision => "vision",
        }
    }

    /// Where it is until it is complete.
    fn partial_folder(self) -> &'static str {
        match self {
            Self::Drafter => "partial",
            Self::Vision => "partial-vision",
        }
    }

    /// Where it comes from, for a model that came from there.
    fn usual_source(self, model: &Provenance) -> Result<Source> {
        let is_model = |name| Source::parse(name).is_ok_and(|listed| listed.matches(model));
        let listed =
            DRAFTERS.into_iter().find(|&(name, _)| self == Self::Drafter && is_model(name));
        listed.map_or_else(|| Ok(Source::recorded(model)), |(_, source)| Source::parse(source))
    }
}

/// A part as it was found.
pub struct FoundPart {
    /// What its files' names lack to be those in the model's folder.
    pub prefix: String,
    pub checkpoint: Checkpoint,
    pub checksums: Checksums,
}

impl Location {
    /// Reads the headers of a part, if the model's folder has it. A GGUF file's projector counts.
    pub fn part(&self, part: Part) -> Result<Option<FoundPart>> {
        let path = self.folder.0.join(part.folder());
        if !path.is_dir() {
            let Some(file) = (part == Part::Vision).then(|| self.projector()).flatten() else {
                return Ok(None);
            };
            let checkpoint = Checkpoint::read_companion(&self.folder, Some(&file))?;
            let (prefix, checksums) = Default::default();
            return Ok(Some(FoundPart { prefix, checkpoint, checksums }));
        }
        let folder = LocalFolder(path);
        let own = match choice::projector(&folder.names(), None) {
            Some(file) => Self { folder: folder.clone(), gguf: Some(file.clone()) },
            None => Self::at(&folder.0)?,
        };
        let (checkpoint, checksums) = match own.is_installed() {
            true => own.read()?,
            false => {
                (Checkpoint::read_companion(&folder, own.gguf.as_deref())?, Checksums::default())
            }
        };
        Ok(Some(FoundPart { prefix: format!("{}/", part.folder()), checkpoint, checksums }))
    }
}

impl Store {
    /// Adds a part to an installed model, from its usual source unless one is given. Like a pull of a
    /// model, it carries on from an earlier one, and repairs what is there.
    pub fn pull_part(
        &self,
        name: &str,
        part: Part,
        source: Option<&str>,
        reporter: &Reporter,
    ) -> Result<()> {
        let _lock = self.await_lock(name, reporter)?;
        let model = self.folder_of(name)?;
        let (folder, partial) = (model.join(part.folder()), model.join(part.partial_folder()));
        let given = source.map(Source::parse).transpose()?;
        let outcome = if Manifest::is_in(&folder) {
            let (there, name) =
                (Manifest::read(&folder)?.provenance, format!("{name}/{}", part.folder()));
            given
                .iter()
                .try_for_each(|it| check_same(&name, &there, true, it, Quantize::Default))?;
            repair_part(&model, part, reporter)
        } else {
            let usual = || part.usual_source(&Manifest::read(&model)?.provenance);
            let source = given.map_or_else(usual, Ok)?;
            let begun = Journal::opening(&partial).map(|opening| opening.provenance);
            let begun = begun.filter(|begun| source.matches(begun));
            let contents = contents(&model, part)?;
            install(&source, &contents, Quantize::Default, begun.as_ref(), &partial, reporter)
                .and_then(|()| relocate(&partial, &folder).map_err(Error::writing(&folder)))
        };
        outcome.map_err(|error| reporter.explain(error))?;
        let _ = std::fs::remove_file(folder.join(JOURNAL));
        Ok(())
    }
}

/// The parts that were installed in a model's folder.
pub(crate) fn installed_parts(model: &Path) -> impl Iterator<Item = Part> {
    Part::ALL.into_iter().filter(|part| Manifest::is_in(&model.join(part.folder())))
}

pub(crate) fn repair_part(model: &Path, part: Part, reporter: &Reporter) -> Result<()> {
    let folder = model.join(part.folder());
    repair(&folder, &Manifest::read(&folder)?, &contents(model, part)?, reporter)
}

fn contents(model: &Path, part: Part) -> Result<Contents> {
    let checkpoint = Location::at(model)?.checkpoint()?;
    let (spec, storage) = describe(&checkpoint)?;
    match part {
        Part::Vision if !sees_images(&spec, &checkpoint) => Err(Error::Blind),
        _ => Ok(Contents::Part(part, (spec, storage).into())),
    }
}
