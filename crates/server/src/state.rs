//! What all routes share.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use siskin_runtime::{Epoch, Registry};
use tokio::task::spawn_blocking;

use crate::app::ModelManager;
use crate::bodies::Bodies;
use crate::metrics::Metrics;
use crate::protocols::ResponseStore;
use crate::refusal::Result;
use crate::{Access, Models, PendingLease, Wanted, with_current_log};

#[derive(Clone)]
pub struct Settings {
    pub access: Access,
    /// The longest silence in a stream.
    pub keep_alive: Duration,
    /// How long a connection may go without a request.
    pub idle_timeout: Duration,
    /// Advances when the prompt cache is cleared, which takes the stored responses too.
    pub epoch: Epoch,
    pub models: Arc<dyn Models>,
    /// With one, the web app is served, and so are Ollama's routes that install models.
    pub manager: Option<Arc<dyn ModelManager>>,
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

    pub async fn lease(&self, wanted: Wanted) -> Result<PendingLease> {
        let models = self.settings.models.clone();
        spawn_blocking(with_current_log(move || models.lease(&wanted))).await?
    }
}
