//! Installed models: their format, the hub that they come from, and `pull`.

mod catalog;
mod checksums;
mod choice;
mod error;
mod hub;
mod install;
mod journal;
mod layout;
mod location;
mod manifest;
mod origin;
mod output;
mod progress;
mod similar;
mod source;
mod store;
mod transfer;
mod verify;

pub use catalog::{CATALOG, CatalogEntry};
pub use error::{Error, Result};
pub use install::{Preview, Quantize};
pub use location::Location;
pub use progress::{Progress, Reporter, Stage};
pub use store::{Installed, Store};
