//! What the app's handlers share.

use axum::body::{Body, to_bytes};
use axum::response::Response;
use serde::Serialize;
use serde_json::Value;
use tokio::sync::oneshot;

use crate::json::{self, MAX_BODY_BYTES, reply};
use crate::refusal::{Refusal, Result};
use crate::with_current_log;

/// A body of JSON, within the server's limits.
pub async fn receive(body: Body) -> Result<Value> {
    json::parse(&to_bytes(body, MAX_BODY_BYTES).await.map_err(|_| json::too_large())?)
}

/// Runs short work on the thread that prepares requests.
pub async fn blocking<T: Serialize>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<Response> {
    tokio::task::spawn_blocking(move || work().map(|value| reply(&value))).await?
}

/// For work that may wait for an engine, and must not hold up requests.
pub async fn run_on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (done, outcome) = oneshot::channel();
    std::thread::spawn(with_current_log(move || drop(done.send(work()))));
    outcome.await.map_err(Refusal::internal)?
}

/// The same, for work that gives the response's JSON.
pub async fn on_own_thread<T: Serialize>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<Response> {
    run_on_own_thread(move || work().map(|value| reply(&value))).await
}
