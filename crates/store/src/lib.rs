//! Installed models: their format, the hub that they come from, and `pull`.

mod catalog;
mod error;
mod hub;
mod install;
mod layout;
mod manifest;
mod source;
mod store;
mod transfer;

pub use catalog::{CATALOG, CatalogEntry};
pub use error::{Error, Result};
pub use install::{Progress, Quantize, preview};
pub use source::Location;
pub use store::{Installed, Store};
