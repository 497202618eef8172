//! Turns the internal crates' errors into public ones.
//!
//! Those crates give causes, and know nothing of options or flags. The advice is added here, in two
//! wordings: one for the command and one for the library.

use siskin_engine::{DeviceError, Shortage, Tier};

use crate::{Error, ErrorKind, Sight};

/// An internal crate's error. A `From` for each would make their types public API.
pub(crate) trait Internal {
    fn to_public(&self) -> Error;

    fn public(self) -> Error
    where
        Self: Sized,
    {
        self.to_public()
    }
}

/// The flag and the option that set a tier's budget.
pub(crate) fn budget_names(tier: Tier) -> (&'static str, &'static str) {
    match tier {
        Tier::Host => ("--memory", "`LoadOptions::memory`"),
        Tier::Card => ("--gpu-memory", "`LoadOptions::gpu_memory`"),
    }
}

/// Why `auto` passes over a GPU that would work.
pub(crate) fn use_anyway(kind: ErrorKind, cause: impl ToString) -> Error {
    Error::new(kind, cause).advise(
        "Name it with --device to use it anyway.",
        "Name it in `LoadOptions::device` to use it anyway.",
    )
}

fn advise_repair(error: Error) -> Error {
    error.advise(
        "Repair it with `siskin pull` and the model's name.",
        "Repair it with `Store::pull` and the model's name.",
    )
}

impl Internal for siskin_model::Error {
    fn to_public(&self) -> Error {
        let cause = |kind| Error::new(kind, self);
        match self {
            Self::Io { .. } => cause(ErrorKind::Io),
            Self::Missing { .. } => cause(ErrorKind::NotFound),
            Self::Damaged { .. } => cause(ErrorKind::Damaged),
            Self::Unsupported { .. } | Self::Unrecognized { .. } => cause(ErrorKind::Unsupported),
            Self::WebPage { .. } => cause(ErrorKind::Unsupported).advise(
                "Give the page's link to `siskin pull`.",
                "Give the page's link to `Store::pull`.",
            ),
            Self::UnsupportedVariant { alternative: Some(name), .. } => {
                cause(ErrorKind::Unsupported).advise(
                    format!("For one that runs, use `siskin pull {name}`."),
                    format!("For one that runs, give `{name}` to `Store::pull`."),
                )
            }
            Self::UnsupportedVariant { alternative: None, .. } => cause(ErrorKind::Unsupported)
                .advise(
                    "`siskin list` shows models with experts that run.",
                    "`Store::catalog` lists models with experts that run.",
                ),
        }
    }
}

impl Internal for siskin_pager::Error {
    fn to_public(&self) -> Error {
        let cause = |kind| Error::new(kind, self);
        match self {
            Self::Damaged { .. } => advise_repair(cause(ErrorKind::Damaged)),
            Self::Changed(_) => cause(ErrorKind::Damaged),
            Self::NotDirect(_) => cause(ErrorKind::Unsupported)
                .advise("Use --io auto or --io buffered.", "Use `Io::Auto` or `Io::Buffered`."),
            Self::Memory { .. } => {
                cause(ErrorKind::Io).advise("Lower --memory.", "Lower `LoadOptions::memory`.")
            }
            Self::Read { .. } | Self::Thread(_) => cause(ErrorKind::Io),
        }
    }
}

impl Internal for siskin_engine::Error {
    fn to_public(&self) -> Error {
        let cause = |kind| Error::new(kind, self);
        match self {
            Self::Model(error) => error.to_public(),
            Self::Pager(error) => error.to_public(),
            Self::Device(error) => error.to_public(),
            Self::BudgetTooSmall { tier, least, shorter_fits, .. } => {
                let (flag, option) = budget_names(*tier);
                let least = least.total().div_ceil(1 << 20);
                let (or_flag, or_option) = match shorter_fits {
                    true => (", or a shorter --context", ", or lower `LoadOptions::context`"),
                    false => ("", ""),
                };
                cause(ErrorKind::Budget).advise(
                    format!("Use {flag} {least}MiB or more{or_flag}."),
                    format!("Set {option} to {least} MiB or more{or_option}."),
                )
            }
            Self::BadContext { .. } => cause(ErrorKind::InvalidInput)
                .advise("Change --context.", "Change `LoadOptions::context`."),
            Self::ContextFull { .. } => cause(ErrorKind::ContextFull).advise(
                "Shorten the input or raise --context.",
                "Shorten the input or raise `LoadOptions::context`.",
            ),
            Self::UnknownToken { .. } | Self::Image(_) => cause(ErrorKind::InvalidInput),
            Self::NotFinite => cause(ErrorKind::Damaged),
        }
    }
}

impl Internal for DeviceError {
    fn to_public(&self) -> Error {
        let cause = Error::new(ErrorKind::Device, self);
        match self {
            Self::Open { .. } | Self::NotFinite => {
                cause.advise("Use another --device.", "Use another `LoadOptions::device`.")
            }
            Self::TooOldForCuda { .. } => {
                cause.advise("Use --device vulkan.", "Use `Device::Vulkan`.")
            }
            Self::Lost { .. } => cause.advise(
                "Try again, update its driver, or use --device cpu.",
                "Try again, update its driver, or use `Device::Cpu`.",
            ),
            Self::OutOfMemory { tier, .. } => {
                let (flag, option) = budget_names(*tier);
                cause.advise(
                    format!("Lower {flag}, or use --device cpu."),
                    format!("Lower {option}, or use `Device::Cpu`."),
                )
            }
            Self::BufferTooLarge { .. } => cause.advise(
                "Lower --context, or use --device cpu.",
                "Lower `LoadOptions::context`, or use `Device::Cpu`.",
            ),
            Self::KernelLimit { .. } => cause.advise("Use --device cpu.", "Use `Device::Cpu`."),
            Self::WorkingSetTooSmall { .. } => cause.advise(
                "Use --device cpu, or a shorter --context.",
                "Use `Device::Cpu`, or lower `LoadOptions::context`.",
            ),
        }
    }
}

impl Internal for Shortage {
    fn to_public(&self) -> Error {
        let cause = Error::new(ErrorKind::Budget, self);
        match self {
            Self::Busy => cause.advise(
                "Try again later, or raise --memory.",
                "Try again later, or raise `LoadOptions::memory`.",
            ),
            Self::TooLarge { .. } => {
                cause.advise("Raise --memory.", "Raise `LoadOptions::memory`.")
            }
        }
    }
}

impl Internal for siskin_text::Error {
    fn to_public(&self) -> Error {
        let cause = |kind| Error::new(kind, self);
        match self {
            Self::Model(error) => error.to_public(),
            Self::NoTemplate => cause(ErrorKind::Unsupported).advise(
                "Give one with --chat-template, or have it continue plain text with \
                 `siskin run --raw`.",
                "Give one in `LoadOptions::chat_template`, or have it continue plain text with \
                 `Prompt::Raw`.",
            ),
            Self::Template(_) => cause(ErrorKind::InvalidInput).advise(
                "Check the messages, or give another with --chat-template.",
                "Check the messages, or give another in `LoadOptions::chat_template`.",
            ),
            Self::ImageDropped(_) | Self::NoTools | Self::NoInfill => cause(ErrorKind::Unsupported),
            Self::Split(_) | Self::Schema(_) | Self::ToolSchema { .. } | Self::Grammar(_) => {
                cause(ErrorKind::InvalidInput)
            }
        }
    }
}

impl Internal for siskin_runtime::Error {
    fn to_public(&self) -> Error {
        match self {
            Self::Text(error) | Self::Calls(error) => error.to_public(),
            Self::Engine(error) | Self::Bias(error) => error.to_public(),
            Self::Empty | Self::TooManyImages(_) => Error::new(ErrorKind::InvalidInput, self),
            Self::NoEmbedder | Self::OnlyEmbeds => Error::new(ErrorKind::Unsupported, self),
            Self::Sight(Sight::Blind) => Error::new(ErrorKind::Unsupported, self),
            Self::Sight(Sight::NotInstalled) => Error::new(ErrorKind::NotFound, self).advise(
                "Fetch it with `siskin pull NAME --vision`, or put its mmproj file beside a GGUF file.",
                "Fetch it with `Store::pull_vision`, or put its mmproj file beside a GGUF file.",
            ),
            Self::Sight(_) => Error::new(ErrorKind::InvalidInput, self)
                .advise("Use --vision.", "Set `LoadOptions::vision`."),
            Self::Memory(shortage) => {
                shortage.to_public().prefixed("there is no memory for this request")
            }
        }
    }
}

#[cfg(feature = "server")]
impl Internal for siskin_server::BatchError {
    fn to_public(&self) -> Error {
        let resumable = |error: Error| {
            error.advise("Run the same command again to carry on.", "Run it again to carry on.")
        };
        match self {
            Self::Read { .. } => Error::new(ErrorKind::Io, self),
            Self::Write { .. } => resumable(Error::new(ErrorKind::Io, self)),
            Self::Unfit { .. } | Self::Mismatch { .. } => Error::new(ErrorKind::InvalidInput, self),
            Self::Engine(error) => resumable(error.to_public()),
        }
    }
}

impl Internal for siskin_store::Error {
    fn to_public(&self) -> Error {
        let cause = |kind| Error::new(kind, self);
        match self {
            Self::Model(error) => error.to_public(),
            Self::Unknown { .. } | Self::NotInstalled { .. } => cause(ErrorKind::NotFound).advise(
                "`siskin list` shows the names.",
                "`Store::list` and `Store::catalog` give the names.",
            ),
            Self::NotPulled(name) => cause(ErrorKind::NotFound).advise(
                format!("Install it with `siskin pull {name}`."),
                "Install it with `Store::pull`.",
            ),
            Self::NoSuchPath(_)
            | Self::NotOnHub(_)
            | Self::OnlyCompanions(_)
            | Self::NoGguf(_)
            | Self::NoRevision { .. } => cause(ErrorKind::NotFound),
            Self::NoRoom { .. } => cause(ErrorKind::Io).advise(
                "Make room, or set SISKIN_HOME to a folder on another disk.",
                "Make room, or give `Store::at` a folder on another disk.",
            ),
            Self::NoHome => cause(ErrorKind::Io).advise(
                "Set SISKIN_HOME to a folder for models.",
                "Set SISKIN_HOME to a folder for models, or use `Store::at`.",
            ),
            Self::Write { .. } | Self::Remove { .. } | Self::Busy(_) | Self::Hub { .. } => {
                cause(ErrorKind::Io)
            }
            Self::Damaged(_) => advise_repair(cause(ErrorKind::Damaged)),
            Self::BeyondRepair { .. } => cause(ErrorKind::Damaged).advise(
                "Remove it with `siskin rm`, and pull it again.",
                "Remove it with `Store::remove`, and pull it again.",
            ),
            Self::WrongHash(_) | Self::WrongInCache(_) | Self::Changed(_) => {
                cause(ErrorKind::Damaged)
            }
            Self::Taken { name, .. } => cause(ErrorKind::InvalidInput).advise(
                format!("Give another --name, or run `siskin rm {name}`."),
                "Give another `PullOptions::name`, or remove it with `Store::remove`.",
            ),
            Self::AlreadyQuantized(_) => cause(ErrorKind::InvalidInput)
                .advise("Leave out --quantize.", "Use `Quantize::Auto`."),
            Self::BadName(_)
            | Self::NotRemote(_)
            | Self::BadLink(_)
            | Self::SeveralModels { .. }
            | Self::AlreadyInstalled(_)
            | Self::WhichFile { .. } => cause(ErrorKind::InvalidInput),
            Self::NoEncoder(_) => cause(ErrorKind::NotFound).advise(
                "Name the model's original repository, or an mmproj file, with --vision=SOURCE.",
                "Name the model's original repository, or an mmproj file, with `PartSource::Given`.",
            ),
            Self::Blind | Self::NewerFormat { .. } => cause(ErrorKind::Unsupported),
            Self::Cancelled => cause(ErrorKind::Cancelled),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::{Path, PathBuf};

    use super::*;

    /// Whether a text names a flag or a `siskin` command.
    fn names_the_command(text: &str) -> bool {
        let is_flag = |word: &str| {
            word.strip_prefix("--").is_some_and(|name| name.starts_with(char::is_alphabetic))
        };
        text.contains("`siskin ") || text.split([' ', '"', '`', '(']).any(is_flag)
    }

    fn files_under(path: PathBuf) -> Vec<PathBuf> {
        match fs::read_dir(&path) {
            Ok(entries) => entries.flat_map(|entry| files_under(entry.unwrap().path())).collect(),
            Err(_) => vec![path],
        }
    }

    #[test]
    fn crates_below_the_edge_name_no_flags_or_commands() {
        let crates = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
        let lower = fs::read_dir(crates).unwrap().map(|entry| entry.unwrap().path());
        let lower = lower.filter(|path| !path.ends_with("server") && !path.ends_with("siskin"));
        let sources = lower.flat_map(|path| files_under(path.join("src")));
        let mut checked = 0;
        for path in sources.filter(|path| path.extension().is_some_and(|it| it == "rs")) {
            for line in fs::read_to_string(&path).unwrap().lines().map(str::trim) {
                // Comments are not messages, and `.arg` passes a flag to another program.
                let is_exempt = line.starts_with("//") || line.contains(".arg(");
                assert!(is_exempt || !names_the_command(line), "{}: {line}", path.display());
            }
            checked += 1;
        }
        assert!(checked > 100, "only {checked} files were found");
    }

    #[test]
    fn the_command_gets_flags_and_the_library_gets_options() {
        let device = || "A GPU".to_string();
        let full = |tier| DeviceError::OutOfMemory {
            device: device(),
            purpose: "weights".into(),
            bytes: 1,
            tier,
        };
        let lost = DeviceError::Lost { device: device(), cause: "it fell off the bus".into() };
        let too_old = DeviceError::TooOldForCuda { device: device() };
        let too_long = siskin_engine::Error::ContextFull { tokens: 9, context: 8 };
        let damaged = siskin_store::Error::Damaged("weights.bin".into());
        for (error, cause, flag, option) in [
            (full(Tier::Card).public(), "out of memory", "Lower --gpu-memory", "::gpu_memory"),
            (full(Tier::Host).public(), "out of memory", "Lower --memory", "::memory"),
            (lost.public(), "fell off the bus", "--device cpu", "Device::Cpu"),
            (too_old.public(), "Turing", "--device vulkan", "Device::Vulkan"),
            (too_long.public(), "9 tokens", "--context", "LoadOptions::context"),
            (Shortage::Busy.public(), "other work", "--memory", "LoadOptions::memory"),
            (siskin_text::Error::NoTemplate.public(), "no chat template", "--raw", "Prompt::Raw"),
            (damaged.public(), "weights.bin", "siskin pull", "Store::pull"),
        ] {
            let (for_command, for_library) = (error.command_message(), error.to_string());
            assert!(for_command.contains(cause) && for_command.contains(flag), "{for_command}");
            assert!(for_library.contains(cause) && for_library.contains(option), "{for_library}");
            assert!(names_the_command(for_command) && !names_the_command(&for_library));
        }
    }
}
