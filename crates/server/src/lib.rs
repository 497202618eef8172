//! OpenAI's and Anthropic's protocols as thin adapters over one kind of request, served over HTTP
//! or read from a batch file; and the web app.

mod answers;
pub mod app;
mod batch;
mod bodies;
mod connections;
mod embeddings;
mod guard;
mod http;
mod images;
mod json;
mod log;
mod metrics;
mod models;
mod ollama;
mod protocols;
mod refusal;
mod server;
mod state;

pub use batch::{Batch, BatchError, BatchSettings, Tally};
pub use guard::Access;
pub use log::{log_lines_to, with_current_log};
pub use models::{ModelEntry, Models, Need, PendingLease, Residency, Wanted, parse_keep_alive};
pub use refusal::Refusal;
pub use server::{Server, signal};
pub use state::Settings;
