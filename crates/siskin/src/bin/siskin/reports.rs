//! `plan` and `score`.

use std::io::{Write, stdout};
use std::num::NonZero;

use serde::Serialize;
use siskin::Plan;

use crate::{Result, arguments, input, models};

pub fn print_json(report: &impl Serialize) -> Result {
    Ok(writeln!(stdout(), "{}", serde_json::to_string(report)?)?)
}

pub fn mebibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

pub fn plan(arguments::Plan { load, json }: arguments::Plan) -> Result {
    let plan = models::store_for(&load.model)?.plan(&load.model, &load.options())?;
    if json {
        return print_json(&plan);
    }
    let Plan { family, device, context, parts, experts, expert_slots, .. } = &plan;
    let streamed = match plan.streamed_dense_bytes {
        0 => "all that every token uses".into(),
        bytes => format!("{:.0} MiB more are read for every token", mebibytes(bytes)),
    };
    let rows = [
        ("Shared weights", parts.dense_bytes, streamed),
        ("Expert cache", parts.expert_bytes, format!("{expert_slots} of {experts} experts")),
        ("KV cache", parts.kv_bytes, format!("{context} tokens")),
        (
            "Scratch",
            parts.scratch_bytes,
            format!("prompts go in chunks of {} tokens", plan.prefill_chunk),
        ),
        ("Tokenizer", parts.tokenizer_bytes, String::new()),
        ("Program", parts.program_bytes, String::new()),
        ("Unused", parts.unused_bytes, String::new()),
        (
            "Budget",
            plan.budget_bytes,
            format!("the least that runs is {} MiB", mebibytes(plan.least_budget_bytes)),
        ),
    ];
    let mut out = stdout().lock();
    writeln!(out, "{family} on {device}, decoding at the end of the context\n")?;
    for (name, bytes, detail) in
        rows.into_iter().filter(|row| *experts > 0 || row.0 != "Expert cache")
    {
        writeln!(out, "{}", format!("{name:15}{:9.1} MiB  {detail}", mebibytes(bytes)).trim_end())?;
    }
    Ok(())
}

pub fn score(arguments: arguments::Score) -> Result {
    let text = arguments.text.as_deref().map(input::text).transpose()?;
    let ids = arguments.tokens.as_deref().map(input::tokens).transpose()?;
    let mut model = models::load(&arguments.load, false)?;
    let tokens = ids.map_or_else(|| model.tokenize(text.as_deref().unwrap_or_default()), Ok)?;
    let score = model.score(&tokens, arguments.batch.map(NonZero::get))?;
    if arguments.json || text.is_none() {
        return print_json(&score);
    }
    let foreseen = score.top.iter().zip(&tokens[1..]).filter(|(top, token)| top == token).count();
    let (count, perplexity) = (score.top.len(), score.perplexity);
    Ok(writeln!(
        stdout(),
        "Perplexity {perplexity:.3} over {count} tokens; {foreseen} were the most likely one."
    )?)
}
