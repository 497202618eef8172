//! Reads a rope, with the ways of stretching one to a longer context.

use std::f32::consts::TAU;

use super::Settings;
use crate::binder::Binder;
use crate::{Config, Error, Result, Rope};

/// Whether YaRN's bounds are rounded to whole pairs, where the config does not say.
#[derive(Clone, Copy, PartialEq)]
pub enum Bounds {
    Rounded,
    Exact,
}

/// The rope of a family that has only one.
pub fn read(
    settings: &Settings,
    binder: &mut Binder,
    head_size: usize,
    bounds: Bounds,
) -> Result<Rope> {
    let (config, lanes) = (&settings.config, lanes(settings, head_size)?);
    let base = setting(config, settings.key(["rope_theta", "rope.freq_base"]))?.unwrap_or(10_000.0);
    let mut rope = stretched(settings, &scaling(config), base, lanes, bounds)?;
    // llama.cpp's converter turns Llama 3's stretch into a tensor.
    if binder.has("rope_freqs") {
        rope.divisors = Some(binder.vector("rope_freqs", &[lanes / 2])?);
    }
    let sections: Vec<usize> = match settings.is_gguf {
        true => config.list("rope.dimension_sections")?,
        false => scaling(config).list("mrope_section")?,
    };
    // Qwen's pairs take turns among an image's axes, for as long as each has a share left.
    if sections.len() >= 3 {
        let axis = |pair: usize| if pair / 3 < sections[pair % 3] { pair % 3 } else { 0 };
        rope.axes = (0..rope.pairs()).map(axis).collect();
    }
    Ok(rope)
}

/// The lanes of a head that turn.
pub fn lanes(settings: &Settings, head_size: usize) -> Result<usize> {
    let config = &settings.config;
    let share = setting(config, "partial_rotary_factor")?.unwrap_or(1.0);
    let lanes = config.size_or("rope.dimension_count", (share * head_size as f32) as usize)?;
    if lanes > head_size || !lanes.is_multiple_of(2) {
        let key = settings.key(["partial_rotary_factor", "rope.dimension_count"]);
        return Err(config.invalid(key, &format!("does not suit heads of {head_size}")));
    }
    Ok(lanes)
}

/// transformers used to keep these beside the section, and now keeps them in it.
fn setting(config: &Config, key: &str) -> Result<Option<f32>> {
    let parameters = config.section("rope_parameters").unwrap_or_default();
    Ok(scaling(config).optional(key)?.or(parameters.optional(key)?).or(config.optional(key)?))
}

/// The part of a config that says how to stretch a rope.
pub fn scaling(config: &Config) -> Config {
    let sections = ["rope_scaling", "rope_parameters", "rope.scaling"];
    sections.into_iter().find_map(|key| config.section(key)).unwrap_or_default()
}

pub fn stretched(
    settings: &Settings,
    scaling: &Config,
    base: f32,
    lanes: usize,
    bounds: Bounds,
) -> Result<Rope> {
    let mut rope = Rope::new(base, lanes);
    let kind: Option<String> = scaling.optional("rope_type")?.or(scaling.optional("type")?);
    match kind.as_deref() {
        None | Some("default" | "none") => {}
        Some("llama3") => llama3(&mut rope, scaling)?,
        Some("yarn") => yarn(&mut rope, settings, scaling, base, bounds)?,
        Some(other) => {
            let (what, remedy) = (format!("the rope type `{other}`"), "Use llama3, yarn or none.");
            return Err(Error::unsupported(settings.config.file(), what, remedy));
        }
    }
    Ok(rope)
}

/// Divides each frequency by `factor`, to the degree that `share` gives for its pair and value.
fn slow(rope: &mut Rope, factor: f32, share: impl Fn(f32, f32) -> f32) {
    for (pair, frequency) in rope.frequencies.iter_mut().enumerate() {
        let share = share(pair as f32, *frequency).clamp(0.0, 1.0);
        *frequency *= 1.0 - share + share / factor;
    }
}

fn llama3(rope: &mut Rope, scaling: &Config) -> Result<()> {
    let context = scaling.size("original_max_position_embeddings")? as f32;
    let (low, high): (f32, f32) =
        (scaling.get("low_freq_factor")?, scaling.get("high_freq_factor")?);
    slow(rope, scaling.get("factor")?, |_, frequency| {
        (high - context * frequency / TAU) / (high - low)
    });
    Ok(())
}

fn yarn(
    rope: &mut Rope,
    settings: &Settings,
    scaling: &Config,
    base: f32,
    bounds: Bounds,
) -> Result<()> {
    for key in ["mscale", "mscale_all_dim", "yarn_log_multiplier"] {
        scaling.expect(key, 0.0)?;
    }
    let context = scaling
        .size(settings.key(["original_max_position_embeddings", "original_context_length"]))?
        as f32;
    // The pair that turns this often in the context that the model was first trained on.
    let pair = |name, usual: f32| -> Result<f32> {
        let turns = scaling.optional(settings.key(name))?.unwrap_or(usual);
        Ok(rope.lanes as f32 * (context / (turns * TAU)).ln() / (2.0 * base.ln()))
    };
    let (mut first, mut last) =
        (pair(["beta_fast", "yarn_beta_fast"], 32.0)?, pair(["beta_slow", "yarn_beta_slow"], 1.0)?);
    if scaling
        .optional(settings.key(["truncate", "yarn_truncate"]))?
        .unwrap_or(bounds == Bounds::Rounded)
    {
        (first, last) = (first.floor(), last.ceil());
    }
    let (first, last) = (first.max(0.0), last.min(rope.lanes as f32 - 1.0));
    let factor: f32 = scaling.get("factor")?;
    slow(rope, factor, |pair, _| (pair - first) / (last - first).max(1e-3));
    let magnitude = scaling.optional(settings.key(["attention_factor", "yarn_attn_factor"]))?;
    rope.magnitude = magnitude.unwrap_or(1.0 + 0.1 * factor.max(1.0).ln());
    Ok(())
}
