//! Decides how a server loads a model, from this run's choices, the flags and the stored settings.

use std::collections::BTreeMap;
use std::time::Duration;

use siskin_store::settings::{AppSettings, LoadSettings};
use siskin_store::stored;

use crate::{Device, LoadOptions, Result, ServeOptions, Settings, Store};

const KEEP_ALIVE: Duration = Duration::from_secs(15 * 60);

/// The part of the options that the page can change.
pub fn settings_of(options: &LoadOptions) -> LoadSettings {
    let &LoadOptions { memory, gpu_memory, context, device, .. } = options;
    let device = (device != Device::Auto).then(|| device.to_string());
    LoadSettings { memory_bytes: memory, gpu_memory_bytes: gpu_memory, context, device }
}

pub struct Preferences {
    store: Store,
    uses_settings: bool,
    /// What the server was started with. It outranks the choices of earlier runs.
    flags: LoadOptions,
    given: Settings,
    /// The choices of this run, which outrank the flags.
    chosen: BTreeMap<String, LoadSettings>,
}

impl Preferences {
    pub fn new(store: Store, flags: LoadOptions, options: &ServeOptions) -> Self {
        let mut given = Settings::of(&flags);
        given.device = given.device.or(options.insists_on_device.then_some(flags.device));
        given.keep_alive = options.keep_alive;
        Self { store, uses_settings: options.uses_settings, flags, given, chosen: BTreeMap::new() }
    }

    /// They are read each time, so that a change needs no restart.
    pub fn settings(&self, model: Option<&str>) -> Result<Settings> {
        match self.uses_settings {
            true => self.store.settings(model, self.given.clone()),
            false => Ok(self.given.clone()),
        }
    }

    /// Why nothing is remembered, if that is so.
    pub fn problem(&self) -> Option<String> {
        AppSettings::read(self.store.home()).err().map(|error| error.to_string())
    }

    pub fn has_context_flag(&self) -> bool {
        self.flags.context.is_some()
    }

    pub fn last_model(&self) -> Option<String> {
        self.read().last_model
    }

    /// How to load a model, as `choice` says or else as last time, and how long to keep it.
    pub fn options(
        &self,
        model: &str,
        choice: Option<LoadSettings>,
    ) -> Result<(LoadOptions, Duration)> {
        let (settings, mut options) = (self.settings(Some(model))?, self.flags.clone());
        settings.apply(&mut options);
        if let Some(choice) = choice.or_else(|| self.chosen.get(model).cloned()) {
            options = LoadOptions {
                memory: choice.memory_bytes,
                gpu_memory: choice.gpu_memory_bytes,
                context: choice.context,
                device: choice.device.map_or(Ok(Device::Auto), |name| name.parse())?,
                ..options
            };
        }
        Ok((options, settings.keep_alive.unwrap_or(KEEP_ALIVE)))
    }

    pub fn choose(&mut self, model: &str, choice: LoadSettings) {
        self.chosen.insert(model.into(), choice);
    }

    /// Stores what has been loaded and how, or with none that the next run should load nothing.
    pub fn remember(&self, model: Option<&str>) {
        let chosen = model.and_then(|model| Some((model.into(), self.chosen.get(model)?.clone())));
        or_warn(AppSettings::update(self.store.home(), |settings| {
            settings.last_model = model.map(String::from);
            settings.models.extend(chosen);
        }));
    }

    /// Drops this run's choice for a model that has been removed.
    pub fn forget(&mut self, model: &str) {
        self.chosen.remove(model);
    }

    /// They are read each time, since another server may share them.
    fn read(&self) -> AppSettings {
        or_warn(AppSettings::read(self.store.home()))
    }
}

fn or_warn<T: Default>(outcome: Result<T, stored::Error>) -> T {
    outcome.inspect_err(|error| tracing::warn!("{error}")).unwrap_or_default()
}
