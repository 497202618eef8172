//! What answers for `run`: the user's running server, or else a model in this process.

use std::ops::ControlFlow;
use std::path::Path;

use siskin::{Completion, Event, GenerateOptions, Model, Prompt, RunningServer, Sight, Store};

use crate::arguments::LoadFlags;
use crate::{Result, models, note, processes};

pub enum Engine {
    Own(Box<Model>),
    Served {
        server: RunningServer,
        name: String,
        context: usize,
    },
    /// Between two models, so that they are never in memory together.
    Absent,
}

/// The messages that a server had no room for, and whether it shortened the latest exchange.
pub type Forgotten = (usize, bool);

impl Engine {
    /// One that `sees` has its vision encoder. Also returns the model's default system prompt.
    pub fn open(
        path: &Path,
        flags: &LoadFlags,
        chats: bool,
        sees: bool,
        quiet: bool,
    ) -> Result<(Self, Option<String>)> {
        let mut options = flags.options_for(&path.to_string_lossy())?;
        let mut holdings = Vec::new();
        for server in Store::open().iter().flat_map(Store::servers) {
            // One that is just ending is no reason to fail.
            let Ok(models) = server.models() else { continue };
            if let Some(model) = models.iter().find(|it| it.is_at(path) && !flags.are_given()) {
                let context = model.loaded.as_ref().map_or(0, |it| it.context);
                return Ok((
                    Self::Served { server, name: model.name.clone(), context },
                    options.system,
                ));
            }
            holdings.extend(processes::holding(&server, &models));
        }
        for holding in holdings.iter().filter(|_| !quiet) {
            note(format_args!(
                "{holding}, and this loads a model of its own. `siskin stop` frees that memory."
            ));
        }
        options.checkpoints = chats;
        options.vision |= sees;
        Ok((Self::Own(models::load_at(path, &options, quiet)?.into()), options.system))
    }

    /// A server loads an encoder by itself.
    pub fn lacks_encoder(&self) -> bool {
        matches!(self, Self::Own(model) if model.plan().vision != Sight::Loaded)
    }

    pub fn device(&self) -> String {
        match self {
            Self::Own(model) => model.plan().device.clone(),
            Self::Served { server, .. } => format!("the server at {}", server.address),
            Self::Absent => "no device".into(),
        }
    }

    /// A server's is 0 until it has loaded the model.
    pub fn context(&self) -> usize {
        match self {
            Self::Own(model) => model.plan().context,
            Self::Served { context, .. } => *context,
            Self::Absent => 0,
        }
    }

    pub fn generate(
        &mut self,
        prompt: Prompt,
        options: &GenerateOptions,
        is_private: bool,
        on_event: impl FnMut(Event) -> ControlFlow<()>,
    ) -> Result<(Completion, Option<Forgotten>)> {
        match self {
            Self::Own(model) => Ok((model.generate(prompt, options, on_event)?, None)),
            Self::Served { server, name, context } => {
                let answer = server.generate(name, prompt, options, is_private, on_event)?;
                *context = if answer.context > 0 { answer.context } else { *context };
                Ok((answer.completion, Some((answer.forgotten, answer.is_shortened))))
            }
            Self::Absent => Err("no model is loaded.".into()),
        }
    }
}
