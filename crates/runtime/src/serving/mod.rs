//! The part of a server that knows no protocol. Request threads take a [`Lease`] on a model of
//! the [`Registry`] and send it [`Job`]s, which its [`Worker`] runs on that engine's thread.

mod activity;
mod background;
mod floor;
mod health;
mod model;
mod registry;
mod worker;

pub use self::activity::ActivityReport;
pub use self::health::Unavailable;
pub use self::model::{Job, Lease, LoadedModel, Served};
pub use self::registry::{Registry, Totals, WORKING_BYTES};
pub use self::worker::Worker;
