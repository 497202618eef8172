//! The routes that show and manage models.

use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::routing::{MethodRouter, get, post};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use siskin_store::settings::LoadSettings;

use super::handlers::{on_own_thread, receive};
use crate::Models;
use crate::json::{read, reply};
use crate::refusal::{Refusal, Result};

/// What a server's owner can do with models. Choosing a device and loading are not this crate's job.
///
/// The values are those that the page's `live.js` describes. All but `status` and `pull_state`
/// may block.
pub trait ModelManager: Send + Sync {
    /// Where conversations are kept.
    fn home(&self) -> PathBuf;
    /// What is loaded, or on its way.
    fn status(&self) -> Value;
    /// The catalog, and whatever else is installed or on its way.
    fn list(&self) -> Value;
    /// Starts or resumes a download, and returns the name that it is installed under.
    fn download(self: Arc<Self>, source: String) -> Result<String>;
    /// Fetches an installed model's image encoder, and loads the model again with it if it is loaded.
    fn add_vision(self: Arc<Self>, name: String) -> Result<()>;
    fn repair(self: Arc<Self>, name: String) -> Result<()>;
    fn pause(&self, name: &str);
    fn remove(&self, name: &str) -> Result<()>;
    /// Without settings, these two use those of last time. That they do not fit is a plan too.
    fn plan(&self, name: &str, settings: Option<LoadSettings>) -> Result<Value>;
    fn load(&self, name: &str, settings: Option<LoadSettings>) -> Result<()>;
    fn unload(&self);
    /// Removes all that the engine keeps of prompts, or says why it could not.
    fn clear_prompts(&self) -> Result<(), String>;
    /// Ends a model's requests and unloads it, or with an empty name every model. Returns their names.
    fn stop(&self, name: &str) -> Result<Vec<String>>;
    fn shut_down(&self);

    /// As `download`, but it takes a name as a request has it, leaves an installed model be, and loads
    /// nothing.
    fn install(self: Arc<Self>, source: String) -> Result<String>;
    fn pull_state(&self, name: &str) -> PullState;
    /// As `remove`, for a name as a request has it.
    fn uninstall(&self, name: &str) -> Result<()>;
    fn describe(&self, name: &str) -> Result<Description>;
}

pub enum PullState {
    /// In bytes. The total is 0 until it is known.
    Running {
        done: u64,
        total: u64,
    },
    Done,
    Failed(Refusal),
}

/// A model, as it is or would be served.
#[derive(Clone)]
pub struct Description {
    pub family: String,
    pub context: usize,
    pub hidden_size: usize,
    pub layers: usize,
    pub template: String,
    pub system: Option<String>,
    /// In Ollama's words.
    pub capabilities: Vec<&'static str>,
}

type Manager = Arc<dyn ModelManager>;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Arguments {
    /// A name, or for a download a source.
    model: String,
    choice: Option<LoadSettings>,
}

pub fn routes(manager: Manager, models: Arc<dyn Models>) -> Router {
    let process = move || {
        on_own_thread(move || Ok(json!({ "id": std::process::id(), "models": models.list() })))
    };
    let shut_down = |manager: Manager, _| {
        manager.shut_down();
        Ok(())
    };
    let status = async |State(manager): State<Manager>| reply(&manager.status());
    let list = |State(manager): State<Manager>| on_own_thread(move || Ok(manager.list()));
    let download = |manager: Manager, Arguments { model, .. }| {
        manager.download(model).map(|name| json!({ "model": name }))
    };
    let pause = |manager: Manager, Arguments { model, .. }| {
        manager.pause(&model);
        Ok(())
    };
    let unload = |manager: Manager, _| {
        manager.unload();
        Ok(())
    };
    Router::new()
        .route("/app/live", get(status))
        .route("/app/models", get(list))
        .route("/app/download", action(download))
        .route("/app/add-vision", action(|manager, it| manager.add_vision(it.model)))
        .route("/app/repair", action(|manager, it| manager.repair(it.model)))
        .route("/app/pause", action(pause))
        .route("/app/remove", action(|manager, it| manager.remove(&it.model)))
        .route("/app/plan", action(|manager, it| manager.plan(&it.model, it.choice)))
        .route("/app/load", action(|manager, it| manager.load(&it.model, it.choice)))
        .route("/app/unload", action(unload))
        .route("/app/process", get(process))
        .route("/app/stop", action(|manager, it| manager.stop(&it.model)))
        .route("/app/shut-down", action(shut_down))
        .with_state(manager)
}

fn action<T: Serialize + 'static>(
    work: fn(Manager, Arguments) -> Result<T>,
) -> MethodRouter<Manager> {
    post(async move |State(manager): State<Manager>, body| {
        let arguments = read(&receive(body).await?)?;
        on_own_thread(move || work(manager, arguments)).await
    })
}
