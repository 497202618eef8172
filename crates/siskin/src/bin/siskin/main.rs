//! The `siskin` command. It uses nothing but the library's public API.

mod arguments;
mod bench;
mod input;
mod models;
mod progress;
mod reports;
mod run;
mod serve;

use std::io;
use std::process::ExitCode;

use clap::Parser;

use crate::arguments::Command;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    // Mesa's layer that ranks GPUs by display prints errors when there is no desktop session.
    if cfg!(target_os = "linux") && std::env::var_os("XDG_RUNTIME_DIR").is_none() {
        #[allow(unsafe_code)]
        // SAFETY: no other thread exists yet.
        unsafe {
            std::env::set_var("NODEVICE_SELECT", "1");
        }
    }
    let outcome = match Command::parse() {
        Command::Run(arguments) => run::run(arguments),
        Command::Serve(arguments) => serve::serve(arguments),
        Command::Batch(arguments) => serve::batch(arguments),
        Command::Pull(arguments) => models::pull(arguments),
        Command::List => models::list(),
        Command::Verify { model } => models::verify(&model),
        Command::Remove { model } => models::remove(&model),
        Command::Devices { json } => reports::devices(json),
        Command::Plan(arguments) => reports::plan(arguments),
        Command::Score(arguments) => reports::score(arguments),
        Command::Bench(arguments) => bench::bench(arguments),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // A reader such as `head` has seen all that it wants.
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    note(format_args!("error: {error}"));
    ExitCode::FAILURE
}

/// Prints a line on standard error. Unlike `eprintln!`, it does not panic if that is closed.
fn note(line: impl std::fmt::Display) {
    let _ = io::Write::write_fmt(&mut io::stderr(), format_args!("{line}\n"));
}
