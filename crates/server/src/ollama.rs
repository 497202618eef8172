//! Ollama's routes that list, show and install models. Those that answer are protocols.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::app::{Description, ModelManager, PullState, on_own_thread, run_on_own_thread};
use crate::bodies;
use crate::json::{self, reply};
use crate::models::{self, ModelEntry};
use crate::refusal::{Refusal, Result};
use crate::state::ServerState;

/// They change what is installed, and so are guarded as the app's routes are.
pub const OWNERS_ROUTES: [&str; 2] = ["/api/pull", "/api/delete"];
/// The release of Ollama whose API this follows. Clients refuse one that is too old.
const API_VERSION: &str = "0.12.0";
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);
/// Ollama gives a model that stays a time some centuries away.
const NEVER: Timestamp = Timestamp::constant(9_000_000_000, 0);

type Shared = State<Arc<ServerState>>;

#[derive(Deserialize)]
struct Arguments {
    model: Option<String>,
    /// What older clients call it.
    name: Option<String>,
    stream: Option<bool>,
}

pub fn routes() -> Router<Arc<ServerState>> {
    let version = json!({ "version": API_VERSION, "siskin": env!("CARGO_PKG_VERSION") });
    Router::new()
        .route("/api/version", get(async move || reply(&version)))
        .route("/api/tags", get(|state| listing(state, tag)))
        .route("/api/ps", get(|state| listing(state, process)))
        .route("/api/show", post(show))
        .route(OWNERS_ROUTES[0], post(pull))
        .route(OWNERS_ROUTES[1], delete(remove))
}

async fn listing(
    State(state): Shared,
    describe: fn(&ModelEntry, &[ModelEntry]) -> Option<Value>,
) -> Result<Response> {
    on_own_thread(move || {
        let all = state.settings.models.list();
        Ok(json!({ "models": Vec::from_iter(all.iter().filter_map(|it| describe(it, &all))) }))
    })
    .await
}

fn tag(entry: &ModelEntry, all: &[ModelEntry]) -> Option<Value> {
    let ModelEntry { name, bytes, modified, loaded, .. } = entry;
    // Clients add this tag before they look for a name, but one of Ollama's own models may have it.
    let tagged = Some(format!("{name}:latest"))
        .filter(|tagged| !name.contains(':') && all.iter().all(|it| it.name != *tagged));
    let name = tagged.as_ref().unwrap_or(name);
    Some(json!({
        "name": name, "model": name, "modified_at": modified.to_string(), "size": bytes,
        "digest": digest(&format!("{} {bytes} {modified}", entry.name)),
        "details": details(loaded.as_ref().map_or("", |it| &it.family)),
    }))
}

fn process(entry: &ModelEntry, all: &[ModelEntry]) -> Option<Value> {
    let (loaded, mut json) = (entry.loaded.as_ref()?, tag(entry, all)?);
    let left = loaded.seconds_left.map(Duration::from_secs);
    let expiry = left.and_then(|left| Timestamp::now().checked_add(left).ok()).unwrap_or(NEVER);
    json["size"] = (loaded.memory_bytes + loaded.gpu_bytes).into();
    json["size_vram"] = loaded.gpu_bytes.into();
    json["context_length"] = loaded.context.into();
    json["expires_at"] = expiry.to_string().into();
    Some(json)
}

fn details(family: &str) -> Value {
    let families = Vec::from_iter(Some(family).filter(|it| !it.is_empty()));
    json!({
        "parent_model": "", "format": "", "family": family, "families": families,
        "parameter_size": "", "quantization_level": "",
    })
}

/// Clients take it for an id, and cut it at fixed places.
fn digest(text: &str) -> String {
    hex::encode(Sha256::digest(text))
}

/// The model's name without Ollama's default tag, and whether to stream.
async fn arguments(state: &ServerState, body: Body) -> Result<(String, bool)> {
    let mut received = state.bodies.receive(body).await?;
    let size = json::measure(&received.bytes)?;
    bodies::grow(&mut received.memory, 3 * size.text + size.structure).await?;
    let Arguments { model, name, stream } = json::read(&json::parse(&received.bytes)?)?;
    let name = model.into_iter().chain(name).find(|it| !it.is_empty());
    match name.ok_or_else(|| Refusal::missing("model"))? {
        name if name.len() > models::MAX_FIELD_BYTES => {
            Err(Refusal::invalid("model", "is too long."))
        }
        name => Ok((name, stream != Some(false))),
    }
}

fn manager(state: &ServerState) -> Result<Arc<dyn ModelManager>> {
    state
        .settings
        .manager
        .clone()
        .ok_or_else(|| Refusal::not_found("this server has no store of models."))
}

async fn show(State(state): Shared, body: Body) -> Result<Response> {
    let ((name, _), manager) = (arguments(&state, body).await?, manager(&state)?);
    on_own_thread(move || {
        let modified = models::entry(&*state.settings.models, &name)?.modified.to_string();
        let Description { family, context, hidden_size, layers, template, system, capabilities } =
            manager.describe(&name)?;
        let information = json!({
            "general.architecture": family, "general.basename": name.trim_end_matches(":latest"),
            format!("{family}.context_length"): context,
            format!("{family}.embedding_length"): hidden_size,
            format!("{family}.block_count"): layers,
        });
        Ok(json!({
            "modelfile": "", "parameters": format!("num_ctx {context}"), "template": template,
            "system": system, "details": details(&family), "model_info": information,
            "capabilities": capabilities, "modified_at": modified,
        }))
    })
    .await
}

async fn remove(State(state): Shared, body: Body) -> Result<Response> {
    let ((name, _), manager) = (arguments(&state, body).await?, manager(&state)?);
    on_own_thread(move || manager.uninstall(&name).map(|()| json!({}))).await
}

/// The download is the app's, and goes on if the client hangs up.
async fn pull(State(state): Shared, body: Body) -> Result<Response> {
    let ((source, streams), manager) = (arguments(&state, body).await?, manager(&state)?);
    let starter = manager.clone();
    let name = run_on_own_thread(move || starter.install(source)).await?;
    let progress = stream::unfold(Some((manager, name)), async |watched| {
        let (manager, name) = watched?;
        let line = match manager.pull_state(&name) {
            PullState::Done => return Some((Ok(json!({ "status": "success" })), None)),
            PullState::Failed(refusal) => return Some((Err(refusal), None)),
            PullState::Running { total: 0, .. } => json!({ "status": "pulling manifest" }),
            PullState::Running { done, total } => {
                let digest = format!("sha256:{}", digest(&name));
                json!({ "status": format!("pulling {name}"), "digest": digest, "total": total, "completed": done })
            }
        };
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        Some((Ok(line), Some((manager, name))))
    });
    if !streams {
        return progress.fold(Ok(Value::Null), async |_, line| line).await.map(|last| reply(&last));
    }
    let lines = progress.map(|line| {
        let line = line.unwrap_or_else(|refusal| json!({ "error": refusal.message }));
        Ok::<_, Infallible>(format!("{line}\n"))
    });
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response())
}
