//! `devices`, `plan` and `score`.

use std::io::{Write, stdout};
use std::num::NonZero;

use serde::Serialize;
use siskin::{DeviceInfo, Devices, Plan, PlanParts, Setting, Sight};

use crate::{Result, arguments, input, models};

pub fn print_json(report: &impl Serialize) -> Result {
    Ok(writeln!(stdout(), "{}", serde_json::to_string(report)?)?)
}

pub fn mebibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

pub fn devices(json: bool) -> Result {
    let devices = Devices::find();
    if json {
        return print_json(&devices);
    }
    let mut out = stdout().lock();
    for DeviceInfo { device, name, kind, memory_bytes, .. } in &devices.found {
        let memory = memory_bytes.map_or(String::new(), |it| format!(", {:.0} MiB", mebibytes(it)));
        writeln!(out, "{device:10}{kind:12}{name}{memory}")?;
    }
    Ok(devices.missing.iter().try_for_each(|reason| writeln!(out, "No {reason}."))?)
}

pub fn plan(arguments::Plan { load, parallel, json }: arguments::Plan) -> Result {
    let mut options = load.options()?;
    options.parallel = parallel;
    let plan = models::store_for(&load.model)?.plan(&load.model, &options)?;
    let settings = load.flags.settings_for(&load.model)?;
    if json {
        let mut report = serde_json::to_value(&plan)?;
        report["settings"] = serde_json::to_value(settings.origins())?;
        return print_json(&report);
    }
    models::note_passed_over(&plan);
    writeln!(stdout(), "{} on {}, decoding at the end of the context", plan.family, plan.device)?;
    match plan.drafter {
        Some(true) => writeln!(stdout(), "The shared weights include its drafter's.")?,
        Some(false) => {
            writeln!(stdout(), "Its drafter would not repay its memory, and is left out.")?
        }
        None => {}
    }
    match plan.vision {
        Sight::Loaded => writeln!(stdout(), "It takes images with this plan.")?,
        Sight::NotLoaded => {
            writeln!(stdout(), "Its vision encoder is left out. --vision plans with it.")?
        }
        _ => {}
    }
    let mut dense = match plan.streamed_dense_bytes {
        0 => "all that every token uses".into(),
        bytes => format!("{:.0} MiB more are read for every token", mebibytes(bytes)),
    };
    let mut title = "";
    if let Some(gpu) = &plan.gpu {
        let budgets = [gpu.budget_bytes, gpu.least_budget_bytes];
        print_parts(&plan, "On the GPU\n", &gpu.parts, dense, gpu.expert_slots, budgets)?;
        (title, dense) = ("On the host\n", "those that the GPU has no room for".into());
    }
    let budgets = [plan.budget_bytes, plan.least_budget_bytes];
    print_parts(&plan, title, &plan.parts, dense, plan.expert_slots, budgets)?;
    print_origins(&plan, settings.origins())
}

fn print_origins(plan: &Plan, settings: &[Setting]) -> Result {
    let mut out = stdout().lock();
    writeln!(out)?;
    for Setting { name, value, origin, .. } in settings {
        let is_lowered = *name == "context" && *value != plan.context.to_string();
        let remark = if is_lowered { ", lowered to the model's limit" } else { "" };
        writeln!(out, "{name:15}{value:>13}  from {origin}{remark}")?;
    }
    let chosen = [
        ("memory", format!("{} MiB", plan.budget_bytes >> 20), "from what is available"),
        ("context", plan.context.to_string(), "as fits the budget"),
        ("device", "auto".into(), "by default"),
    ];
    for (name, value, reason) in
        chosen.iter().filter(|it| settings.iter().all(|set| set.name != it.0))
    {
        writeln!(out, "{name:15}{value:>13}  {reason}")?;
    }
    Ok(())
}

fn print_parts(
    plan: &Plan,
    title: &str,
    parts: &PlanParts,
    dense: String,
    expert_slots: usize,
    [budget, least]: [u64; 2],
) -> Result {
    let chunks = format!("prompts go in chunks of {} tokens", plan.prefill_chunk);
    let rows = [
        ("Shared weights", parts.dense_bytes, dense),
        ("Expert cache", parts.expert_bytes, format!("{expert_slots} of {} experts", plan.experts)),
        ("KV cache", parts.kv_bytes, format!("{} tokens", plan.context)),
        ("Scratch", parts.scratch_bytes, chunks),
        ("Tokenizer", parts.tokenizer_bytes, String::new()),
        ("Program", parts.program_bytes, String::new()),
        ("Unused", parts.unused_bytes, String::new()),
        ("Budget", budget, format!("the least that runs is {} MiB", mebibytes(least))),
    ];
    let mut out = stdout().lock();
    write!(out, "\n{title}")?;
    for (name, bytes, detail) in rows.into_iter().filter(|row| row.1 > 0) {
        writeln!(out, "{}", format!("{name:15}{:9.1} MiB  {detail}", mebibytes(bytes)).trim_end())?;
    }
    Ok(())
}

pub fn score(arguments: arguments::Score) -> Result {
    let text = arguments.text.as_deref().map(input::text).transpose()?;
    let ids = arguments.tokens.as_deref().map(input::tokens).transpose()?;
    let mut model = models::load(&arguments.load.model, &arguments.load.options()?, false)?;
    let tokens = ids.map_or_else(|| model.tokenize(text.as_deref().unwrap_or_default()), Ok)?;
    let score = model.score(&tokens, arguments.batch.map(NonZero::get))?;
    if arguments.json || text.is_none() {
        return print_json(&score);
    }
    let predicted = score.top.iter().zip(&tokens[1..]).filter(|(top, token)| top == token).count();
    let (count, perplexity) = (score.top.len(), score.perplexity);
    Ok(writeln!(
        stdout(),
        "Perplexity {perplexity:.3} over {count} tokens; {predicted} were the most likely one."
    )?)
}
