//! The defaults that a user sets once: in `config.toml`, or in the app.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use siskin_model::IMAGE_TOKENS;
use siskin_store::settings::{AppSettings, LoadSettings};

use crate::{
    Device, Error, ErrorKind, GenerateOptions, LoadOptions, Result, Sampling, Store, decode_text,
};

const MAX_BYTES: u64 = 1 << 20;

/// What a flag, the app or `config.toml` says of a model. What is `None` is left to the next of
/// these, and then to Siskin.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Settings {
    /// As [`LoadOptions::memory`].
    #[serde(deserialize_with = "size")]
    pub memory: Option<u64>,
    /// As [`LoadOptions::gpu_memory`].
    #[serde(deserialize_with = "size")]
    pub gpu_memory: Option<u64>,
    /// As [`LoadOptions::context`].
    pub context: Option<NonZero<usize>>,
    /// As [`LoadOptions::device`].
    #[serde(deserialize_with = "device")]
    pub device: Option<Device>,
    /// As [`LoadOptions::threads`].
    pub threads: Option<NonZero<usize>>,
    /// As [`LoadOptions::image_tokens`].
    pub image_tokens: Option<NonZero<usize>>,
    /// As [`ServeOptions::keep_alive`](crate::ServeOptions::keep_alive).
    #[serde(deserialize_with = "keep_alive")]
    pub keep_alive: Option<Duration>,
    /// As [`LoadOptions::system`].
    pub system: Option<String>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repeat_penalty: Option<f32>,
    /// Only at the top of the file.
    models: BTreeMap<String, Settings>,
    #[serde(skip)]
    origins: Vec<Setting>,
}

/// A value that is not Siskin's own choice.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Setting {
    /// Its key in `config.toml`.
    pub name: &'static str,
    /// In words.
    pub value: String,
    /// Who set it.
    pub origin: Origin,
}

/// Where a [`Setting`] comes from. Each outranks the later ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Origin {
    /// The caller.
    Flag,
    /// What was applied to this model in the app.
    App,
    /// This model's table in `config.toml`.
    ConfigModel,
    /// The top of `config.toml`.
    Config,
}

impl fmt::Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Flag => "a flag",
            Self::App => "the app",
            Self::ConfigModel => "config.toml, for this model",
            Self::Config => "config.toml",
        })
    }
}

impl Settings {
    /// Reads a size such as `2GiB`. `G` and `GiB` are powers of two, and `GB` is a power of ten.
    pub fn parse_size(text: &str) -> Result<u64, &'static str> {
        const FORM: &str = "give a number and a unit, such as 2GiB, 1.5GB or 600MiB";
        let (number, unit) =
            text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).ok_or(FORM)?);
        let unit = unit.trim().to_ascii_lowercase();
        let power = "bkmgt".find(&unit[..1]).ok_or(FORM)? as i32;
        let base: f64 = match (&unit[1..], power) {
            ("", _) | ("i" | "ib", 1..) => 1024.0,
            ("b", 1..) => 1000.0,
            _ => return Err(FORM),
        };
        let bytes = number.trim().parse::<f64>().map_err(|_| FORM)? * base.powi(power);
        if (1.0..1e18).contains(&bytes) { Ok(bytes as u64) } else { Err(FORM) }
    }

    /// Reads a time such as `15m`, `0` or `forever`, which is [`Duration::MAX`].
    pub fn parse_keep_alive(text: &str) -> Result<Duration, &'static str> {
        siskin_server::parse_keep_alive(text)
    }

    /// Each value that [`Store::settings`] found, with where it came from.
    pub fn origins(&self) -> &[Setting] {
        &self.origins
    }

    /// Overwrites the options that these settings have a value for.
    pub fn apply(&self, options: &mut LoadOptions) {
        let Self { temperature, top_k, top_p, min_p, repeat_penalty, .. } = *self;
        options.memory = self.memory.or(options.memory);
        options.gpu_memory = self.gpu_memory.or(options.gpu_memory);
        options.context = self.context.map(NonZero::get).or(options.context);
        options.device = self.device.unwrap_or(options.device);
        options.threads = self.threads.map(NonZero::get).or(options.threads);
        options.image_tokens = self.image_tokens.map(NonZero::get).or(options.image_tokens);
        options.system = self.system.clone().or(options.system.take()).filter(|it| !it.is_empty());
        options.sampling =
            Sampling { temperature, top_k, top_p, min_p, repeat_penalty }.or(options.sampling);
    }

    /// What these options set.
    pub(crate) fn of(options: &LoadOptions) -> Self {
        let Sampling { temperature, top_k, top_p, min_p, repeat_penalty } = options.sampling;
        Self {
            memory: options.memory,
            gpu_memory: options.gpu_memory,
            context: options.context.and_then(NonZero::new),
            device: Some(options.device).filter(|&device| device != Device::Auto),
            threads: options.threads.and_then(NonZero::new),
            image_tokens: options.image_tokens.and_then(NonZero::new),
            system: options.system.clone(),
            temperature,
            top_k,
            top_p,
            min_p,
            repeat_penalty,
            ..Self::default()
        }
    }

    fn from_app(
        LoadSettings { memory_bytes, gpu_memory_bytes, context, device }: LoadSettings,
    ) -> Self {
        Self {
            memory: memory_bytes,
            gpu_memory: gpu_memory_bytes,
            context: context.and_then(NonZero::new),
            device: device.and_then(|name| name.parse().ok()),
            ..Self::default()
        }
    }

    /// Takes what it has no value for yet.
    fn fill(&mut self, other: Self, origin: Origin) {
        macro_rules! fill {
            ($show:expr; $($field:ident),*) => {$(
                if let (None, Some(value)) = (&self.$field, other.$field) {
                    self.origins.push(Setting { name: stringify!($field), value: $show(&value), origin });
                    self.$field = Some(value);
                }
            )*};
        }
        let time = |time: &Duration| match *time {
            Duration::MAX => "forever".into(),
            time => format!("{time:?}"),
        };
        fill!(|bytes: &u64| format!("{} MiB", bytes >> 20); memory, gpu_memory);
        fill!(ToString::to_string; context, device, threads, image_tokens, temperature, top_k, top_p, min_p, repeat_penalty);
        fill!(time; keep_alive);
        fill!(|text: &String| format!("{} characters", text.chars().count()); system);
    }

    /// The problem with a table of the file, if it has one that its types do not show.
    fn check(&self) -> Result<(), String> {
        let Self { temperature, top_p, min_p, repeat_penalty, .. } = *self;
        let sampling =
            GenerateOptions { temperature, top_p, min_p, repeat_penalty, ..Default::default() };
        sampling.validate().map_err(|error| error.to_string().replace("GenerateOptions::", ""))?;
        if let Some(tokens) = self.image_tokens.filter(|it| !IMAGE_TOKENS.contains(&it.get())) {
            let (least, most) = IMAGE_TOKENS.into_inner();
            return Err(format!("`image_tokens` is {tokens}, and must be from {least} to {most}."));
        }
        self.models.iter().try_for_each(|(name, model)| match model.models.is_empty() {
            true => model.check().map_err(|problem| format!("for `{name}`, {problem}")),
            false => Err(format!("`{name}` cannot have `models` of its own.")),
        })
    }

    fn read(path: &Path) -> Result<Self> {
        let invalid = |problem: &dyn fmt::Display| {
            Error::new(ErrorKind::InvalidInput, format!("{}: {problem}", path.display()))
        };
        let mut text = String::new();
        match File::open(path)
            .and_then(|it| decode_text(it).take(MAX_BYTES + 1).read_to_string(&mut text))
        {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::default()),
            Err(error) => {
                return Err(invalid(&format_args!(
                    "{error}. Save it as UTF-8, where Siskin can read it."
                )));
            }
            Ok(length) if length as u64 > MAX_BYTES => {
                return Err(invalid(&"it is larger than 1 MiB. Shorten it."));
            }
            Ok(_) => {}
        }
        let text = text.replace("\r\n", "\n");
        let settings: Self = toml::from_str(&text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            let (line, problem) = (before.matches('\n').count() + 1, error.message().trim_end());
            invalid(&format_args!(
                "line {line}: {}.",
                problem.replace("unknown field", "unknown key")
            ))
        })?;
        settings.check().map_err(|problem| invalid(&problem))?;
        Ok(settings)
    }
}

impl Store {
    /// Where `config.toml` is, or would be.
    pub fn config_file(&self) -> PathBuf {
        self.home().join("config.toml")
    }

    /// Completes these flags from what the app has applied and from `config.toml`. `model` is as
    /// [`Self::name_at`] gives it, and without one only the top of the file counts.
    pub fn settings(&self, model: Option<&str>, flags: Settings) -> Result<Settings> {
        let (mut config, mut all) = (Settings::read(&self.config_file())?, Settings::default());
        all.fill(flags, Origin::Flag);
        if let Some(model) = model {
            // The app reports a file that it cannot read.
            let applied = AppSettings::read(self.home()).unwrap_or_default().models.remove(model);
            all.fill(Settings::from_app(applied.unwrap_or_default()), Origin::App);
            all.fill(config.models.remove(model).unwrap_or_default(), Origin::ConfigModel);
        }
        all.fill(config, Origin::Config);
        Ok(all)
    }
}

/// A string, or a number as if it were one.
fn parsed<'de, D: Deserializer<'de>, T, E: fmt::Display>(
    value: D,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<Option<T>, D::Error> {
    let text = match toml::Value::deserialize(value)? {
        toml::Value::String(text) => text,
        toml::Value::Integer(number) => number.to_string(),
        _ => String::new(),
    };
    parse(&text).map(Some).map_err(D::Error::custom)
}

fn size<'de, D: Deserializer<'de>>(value: D) -> Result<Option<u64>, D::Error> {
    parsed(value, Settings::parse_size)
}

fn device<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Device>, D::Error> {
    parsed(value, str::parse)
}

fn keep_alive<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Duration>, D::Error> {
    parsed(value, Settings::parse_keep_alive)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_need_a_unit_and_take_the_usual_spellings() {
        let size = Settings::parse_size;
        for text in ["2GiB", "2G", "2 gib", "2048MiB", "2Gi", "2147483648B"] {
            assert_eq!(size(text), Ok(2 << 30), "{text}");
        }
        assert_eq!([size("1.5GB"), size("2gb")], [Ok(1_500_000_000), Ok(2_000_000_000)]);
        for text in
            ["", "2048", "GiB", "-1G", "0M", "2 potatoes", "2Gé", "1e3M", "2bb", "nanG", "1,5G"]
        {
            assert!(size(text).is_err(), "{text}");
        }
    }
}
