//! The optional parts of a model. Each lies in a subfolder of the model's, and is an install of its own.

use std::path::Path;

use siskin_model::{Checkpoint, Folder, LocalFolder, Spec, Storage, Usage, add_drafter, describe};
use siskin_pager::Checksums;

use crate::install::{install, repair};
use crate::journal::{JOURNAL, Journal};
use crate::manifest::{Manifest, Provenance};
use crate::source::Source;
use crate::store::{check_same, relocate};
use crate::{Error, Location, Quantize, Reporter, Result, Store};

/// The drafters of the catalog's models that lack one in their own files.
const DRAFTERS: [(&str, &str); 3] = [
    ("gemma4", "google/gemma-4-26B-A4B-it-assistant"),
    ("gemma4-e2b", "google/gemma-4-E2B-it-assistant"),
    ("qwen3.6", "Qwen/Qwen3.6-35B-A3B"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Drafter,
}

impl Part {
    pub const ALL: [Self; 1] = [Self::Drafter];

    pub fn folder(self) -> &'static str {
        match self {
            Self::Drafter => "drafter",
        }
    }

    /// Where it comes from, for a model that came from there.
    fn usual_source(self, model: &Provenance) -> Result<Source> {
        let is_model = |name| Source::parse(name).is_ok_and(|listed| listed.matches(model));
        let listed = DRAFTERS.into_iter().find(|&(name, _)| is_model(name));
        listed.map_or_else(|| Ok(Source::recorded(model)), |(_, source)| Source::parse(source))
    }
}

/// What an install takes of its source.
pub(crate) enum Contents {
    Model,
    /// A part for this model.
    Part(Part, Box<(Spec, Storage)>),
}

impl Contents {
    pub fn read(
        &self,
        folder: &dyn Folder,
        gguf: Option<&str>,
    ) -> Result<(Checkpoint, Vec<Usage>)> {
        let Self::Part(Part::Drafter, model) = self else {
            let checkpoint = Checkpoint::read(folder, gguf)?;
            let (_, storage) = describe(&checkpoint)?;
            return Ok((checkpoint, storage.usage));
        };
        let checkpoint = Checkpoint::read_companion(folder, gguf)?;
        let (_, storage) = add_drafter(&model.0, &model.1, &checkpoint, "")?;
        Ok((checkpoint, storage.usage))
    }

    /// The bits that an unquantized source is rounded to, if its size does not decide.
    pub fn usual_bits(&self) -> Option<usize> {
        // A drafter changes no answer.
        matches!(self, Self::Part(Part::Drafter, _)).then_some(4)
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
    /// Reads the headers of a part, if the model's folder has it.
    pub fn part(&self, part: Part) -> Result<Option<FoundPart>> {
        let path = self.folder.0.join(part.folder());
        if !path.is_dir() {
            return Ok(None);
        }
        let (own, folder) = (Self::at(&path)?, LocalFolder(path));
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
        let (folder, partial) = (model.join(part.folder()), model.join("partial"));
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
    Ok(Contents::Part(part, describe(&Location::at(model)?.checkpoint()?)?.into()))
}
