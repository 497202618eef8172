//! Installed models: their format, the hub that they come from, and `pull`.

mod catalog;
mod checksums;
mod choice;
mod contents;
mod error;
mod found;
mod hub;
mod install;
mod journal;
mod layout;
mod location;
mod manifest;
mod names;
mod origin;
mod output;
mod parts;
mod prepared;
mod progress;
pub mod settings;
mod similar;
mod source;
mod store;
pub mod stored;
mod transfer;
mod verify;

pub use catalog::{CATALOG, CatalogEntry, TokenTraffic};
pub use error::{Error, Result};
pub use found::Found;
pub use location::Location;
pub use parts::{FoundPart, Part};
pub use prepared::{Preview, Quantize};
pub use progress::{Progress, Reporter, Stage};
pub use store::{Installed, Store};
