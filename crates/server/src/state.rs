//! What all routes share.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use siskin_runtime::{Epoch, LoadedModel, Registry};

use crate::Access;
use crate::bodies::Bodies;
use crate::metrics::Metrics;
use crate::protocols::ResponseStore;
use crate::refusal::{Refusal, Result};

#[derive(Clone, Debug)]
pub struct Settings {
    pub access: Access,
    /// The longest silence in a stream.
    pub keep_alive: Duration,
    /// How long a connection may go without a request.
    pub idle_timeout: Duration,
    /// Advances when the prompt cache is cleared, which takes the stored responses too.
    pub epoch: Epoch,
    /// The [web app's routes](crate::app::routes), if it is served.
    pub app: Option<Router>,
}

pub struct ServerState {
    pub registry: Arc<Registry>,
    pub settings: Settings,
    pub address: SocketAddr,
    pub bodies: Bodies,
    pub metrics: Arc<Metrics>,
    pub responses: Arc<ResponseStore>,
}

impl ServerState {
    pub fn new(registry: Arc<Registry>, settings: Settings, address: SocketAddr) -> Self {
        let bodies = Bodies::new(registry.ledger.clone());
        let metrics = Arc::new(Metrics::new(registry.clone()));
        let responses = ResponseStore::new(registry.ledger.clone(), settings.epoch.clone());
        Self { registry, settings, address, bodies, metrics, responses }
    }

    /// The model, if one is loaded and its files are as they were.
    pub fn model(&self) -> Result<Arc<LoadedModel>> {
        let changed = |error| Refusal::new(StatusCode::SERVICE_UNAVAILABLE, format!("{error}"));
        self.registry.check_files().map_err(changed)?;
        self.registry.loaded().ok_or_else(Refusal::no_model)
    }
}
