//! The `siskin` command. It uses nothing but the library's public API.

#[allow(unsafe_code)]
mod allocator;
mod answer;
mod arguments;
mod bench;
mod chat;
mod doctor;
mod engine;
mod input;
mod models;
mod processes;
mod progress;
mod reports;
mod run;
mod serve;
mod vision;
#[cfg(windows)]
#[allow(unsafe_code)]
mod windows;

use std::io;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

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
    // Templates are rendered by recursion, and Windows gives its first thread only 1 MiB of stack.
    if cfg!(windows) {
        let thread = std::thread::Builder::new().stack_size(8 << 20).spawn(run);
        return thread.ok().and_then(|it| it.join().ok()).unwrap_or(ExitCode::FAILURE);
    }
    run()
}

fn command() -> Command {
    #[cfg(windows)]
    if windows::was_clicked() {
        return Command::parse_from(["siskin", "app"]);
    }
    Command::parse()
}

fn run() -> ExitCode {
    let command = command();
    if matches!(command, Command::App(_) | Command::Serve(_)) {
        allocator::wipe_freed_memory();
    }
    // No server may ever run again to do this. A home that cannot be written is no reason to stop.
    let _ = siskin::Store::open().and_then(|store| store.expire_prompts());
    let outcome = match command {
        Command::App(arguments) => serve::app(arguments),
        Command::Run(arguments) => run::run(arguments),
        Command::Serve(arguments) => serve::serve(arguments),
        Command::Ps { json } => processes::ps(json),
        Command::Stop { model, server } => processes::stop(model.as_deref(), server),
        Command::Batch(arguments) => serve::batch(arguments),
        Command::Pull(arguments) => models::pull(arguments),
        Command::List => models::list(),
        Command::Verify { model } => models::verify(&model),
        Command::Remove { model } => models::remove(&model),
        Command::ClearCache => models::clear_cache(),
        Command::Devices { json } => reports::devices(json),
        Command::Doctor { json } => doctor::doctor(json),
        Command::Plan(arguments) => reports::plan(arguments),
        Command::Score(arguments) => reports::score(arguments),
        Command::Bench(arguments) => bench::bench(arguments),
        Command::Completions { shell } => completions(shell),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // A reader such as `head` has seen all that it wants.
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    note(format_args!("error: {}", message_of(&*error)));
    ExitCode::FAILURE
}

/// An error's message, with flags where the library would name its options.
fn message_of(error: &(dyn std::error::Error + 'static)) -> String {
    match error.downcast_ref::<siskin::Error>() {
        Some(error) => error.command_message().into(),
        None => error.to_string(),
    }
}

fn completions(shell: clap_complete::Shell) -> Result {
    // Writing to the output itself would panic at a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "siskin", &mut script);
    Ok(io::Write::write_all(&mut io::stdout(), &script)?)
}

/// Prints a line on standard error. Unlike `eprintln!`, it does not panic if that is closed.
fn note(line: impl std::fmt::Display) {
    let _ = io::Write::write_fmt(&mut io::stderr(), format_args!("{line}\n"));
}
