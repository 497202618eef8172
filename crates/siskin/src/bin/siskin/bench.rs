//! `bench`, at one budget or over a ladder of them.

use std::io::{Write, stdout};

use serde::Serialize;
use siskin::{BenchOptions, BenchReport, Io, LoadOptions, Model, Plan};

use crate::arguments::Bench;
use crate::reports::{mebibytes, print_json};
use crate::{Result, models};

#[derive(Serialize)]
struct SweepRow {
    budget_bytes: u64,
    device: String,
    #[serde(flatten)]
    report: BenchReport,
}

pub fn bench(arguments: Bench) -> Result {
    let mut options = BenchOptions::default();
    options.prompt_tokens = arguments.prompt_tokens.get();
    options.gen_tokens = arguments.gen_tokens.get();
    options.draft_acceptance = arguments.draft_acceptance;
    options.warm = arguments.warm;
    options.concurrency = arguments.concurrency.get();
    let mut load = arguments.load.options()?;
    if options.concurrency > 1 {
        load.parallel = Some(options.concurrency);
    }
    if arguments.sweep {
        return sweep(&arguments.load.model, load, &options, arguments.json);
    }
    let mut model = models::load(&arguments.load.model, &load, false)?;
    let report = model.bench(&options)?;
    if arguments.json { print_json(&report) } else { print_report(model.plan(), &report) }
}

fn print_report(plan: &Plan, report: &BenchReport) -> Result {
    let [read, wasted, prompt] =
        [report.read_bytes_per_token, report.wasted_bytes_per_token, report.prefill_read_bytes]
            .map(|bytes| bytes as f64 / 1e6);
    let mut out = stdout().lock();
    writeln!(
        out,
        "{} on {}, in {:.0} MiB\n",
        plan.family,
        plan.device,
        mebibytes(plan.budget_bytes)
    )?;
    writeln!(out, "Load     {:8.2} s", report.load_seconds)?;
    writeln!(
        out,
        "Prefill  {:8.2} tokens/s  {prompt:.0} MB read",
        report.prefill_tokens_per_second
    )?;
    writeln!(
        out,
        "Decode   {:8.2} tokens/s  {read:.0} MB read for each, {wasted:.0} prefetched in vain; {:.0}% hits",
        report.decode_tokens_per_second,
        100.0 * report.hit_rate
    )?;
    if report.drafted_tokens > 0 {
        writeln!(
            out,
            "Drafts   {:8} tokens verified, {} right",
            report.drafted_tokens, report.accepted_tokens
        )?;
    }
    if let Some(bytes) = report.bus_bytes_per_token {
        writeln!(out, "Bus      {:8.0} MB of weights for each", bytes as f64 / 1e6)?;
    }

    writeln!(out, "\nOne token      ms  share  GB/s of weights")?;
    for phase in &report.phases {
        let share = 100.0 * phase.seconds * report.decode_tokens_per_second;
        write!(out, "{:9}{:8.1}{share:6.0}%", phase.name, 1e3 * phase.seconds)?;
        match phase.weight_bytes {
            0 => writeln!(out)?,
            bytes => writeln!(out, "{:6.1}", bytes as f64 / 1e9 / phase.seconds)?,
        }
    }

    let weights = report.phases.iter().map(|phase| phase.weight_bytes).sum();
    let needed = report.read_bytes_per_token - report.wasted_bytes_per_token;
    let disk = if report.io == Io::Direct { "Disk, direct" } else { "Disk, buffered" };
    let limits = [
        ("Memory", weights, report.memory_bytes_per_second),
        (disk, needed, Some(report.disk_bytes_per_second)),
    ];
    writeln!(out, "\nLimit            GB/s  ms for one token's bytes")?;
    for (name, bytes, speed) in limits {
        if let Some(speed) = speed {
            writeln!(out, "{name:14}{:7.1}{:8.1}", speed / 1e9, 1e3 * bytes as f64 / speed)?;
        }
    }
    Ok(())
}

fn sweep(model: &str, mut options: LoadOptions, bench: &BenchOptions, json: bool) -> Result {
    let path = models::find(model, false)?;
    let plan = |options: &_| Result::Ok(models::store_for(model)?.plan(model, options)?);
    // Every budget gets the same context. By default it would grow with the budget.
    let usual = plan(&options)?.context.min(4096);
    options.context.get_or_insert(usual.max(bench.prompt_tokens.saturating_add(bench.gen_tokens)));
    let top = plan(&options)?;

    if !json {
        writeln!(stdout(), "     MiB  prefill/s  decode/s  hits  MB/token  stalled  device")?;
    }
    let mut rows = Vec::new();
    for budget_bytes in ladder(&top) {
        options.memory = Some(budget_bytes);
        let mut model = Model::load(&path, &options)?;
        let (report, device) = (model.bench(bench)?, model.plan().device.clone());
        if !json {
            writeln!(
                stdout(),
                "{:8.0}{:11.1}{:10.2}{:5.0}%{:10.0}{:8.0}%  {device}",
                mebibytes(budget_bytes),
                report.prefill_tokens_per_second,
                report.decode_tokens_per_second,
                100.0 * report.hit_rate,
                report.read_bytes_per_token as f64 / 1e6,
                100.0 * report.stall_share,
            )?;
        }
        rows.push(SweepRow { budget_bytes, device, report });
    }
    if json { print_json(&rows) } else { Ok(()) }
}

/// The least budget, the powers of two that the model can fill, and the plan's own.
fn ladder(plan: &Plan) -> Vec<u64> {
    let (least, used) = (plan.least_budget_bytes, plan.budget_bytes - plan.parts.unused_bytes);
    let powers = (20..63).map(|power| 1 << power).filter(|size| (least + 1..used).contains(size));
    let mut budgets = Vec::from_iter([least].into_iter().chain(powers).chain([plan.budget_bytes]));
    budgets.dedup();
    budgets
}
