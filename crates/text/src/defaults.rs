use siskin_model::{Config, Result};

/// The sampling settings that a model's files ask for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SamplingDefaults {
    /// Absent for a model that is meant to be greedy, or says nothing.
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repeat_penalty: Option<f32>,
}

impl SamplingDefaults {
    pub(crate) fn from_generation_config(config: &Config) -> Result<Self> {
        let defaults = Self::read(config, "temperature", "repetition_penalty")?;
        let samples = config.optional("do_sample")?.unwrap_or(false);
        Ok(Self { temperature: samples.then(|| defaults.temperature.unwrap_or(1.0)), ..defaults })
    }

    pub(crate) fn from_gguf(config: &Config) -> Result<Self> {
        Self::read(
            &config.section("general.sampling").unwrap_or_default(),
            "temp",
            "penalty_repeat",
        )
    }

    fn read(config: &Config, temperature: &str, repeat_penalty: &str) -> Result<Self> {
        Ok(Self {
            temperature: config.optional(temperature)?,
            // Some files turn it off with -1.
            top_k: config.optional::<i64>("top_k")?.map(|count| count.max(0) as usize),
            top_p: config.optional("top_p")?,
            min_p: config.optional("min_p")?,
            repeat_penalty: config.optional(repeat_penalty)?,
        })
    }
}
