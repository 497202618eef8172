//! The web app: its page and its routes.
//!
//! The routes under [`PREFIX`] are for the page and the commands in the same binary, and are not public API.

mod chat_settings;
mod conversations;
mod handlers;
mod images;
mod launcher;
mod memory;
mod models;
mod page;
mod secret;

use std::sync::Arc;

use axum::Router;
use axum::extract::{Path as Segment, State};
use axum::http::{HeaderValue, header};
use axum::response::Response;
use axum::routing::{get, post};
use serde::Deserialize;

pub use self::conversations::Conversations;
use self::handlers::{blocking, receive};
pub(crate) use self::handlers::{on_own_thread, run_on_own_thread};
pub(crate) use self::images::routes as image_routes;
pub use self::launcher::Launcher;
pub(crate) use self::memory::within_reservation;
pub use self::models::{Description, ModelManager, PullState};
pub(crate) use self::page::{CHALLENGE, is_page};
pub use self::secret::Secret;
use crate::{Models, json};

pub const PREFIX: &str = "/app/";

type Kept = State<Arc<Conversations>>;

#[derive(Deserialize)]
struct Search {
    words: Vec<String>,
}

pub(crate) fn routes(manager: Arc<dyn ModelManager>, models: Arc<dyn Models>) -> Router {
    let (home, models) = (&manager.home(), models::routes(manager.clone(), models));
    let list = async |State(kept): Kept| blocking(move || Ok(kept.list(&[]))).await;
    let search = async |State(kept): Kept, body| {
        let Search { words } = json::read(&receive(body).await?)?;
        blocking(move || Ok(kept.list(&words))).await
    };
    let read = async |State(kept): Kept, Segment(id): Segment<String>| {
        blocking(move || kept.read(&id)).await
    };
    let write = async |State(kept): Kept, Segment(id): Segment<String>, body| {
        let body = receive(body).await?;
        blocking(move || kept.write(&id, body)).await
    };
    let remove = move |State(kept): Kept, Segment(id): Segment<String>| {
        blocking(move || kept.remove(&id, || manager.clear_prompts()))
    };
    page::routes()
        .merge(chat_settings::routes(home))
        .route("/app/conversations", get(list))
        .route("/app/conversations/search", post(search))
        .route("/app/conversations/{id}", get(read).put(write).delete(remove))
        .with_state(Arc::new(Conversations::open(home)))
        .merge(models)
}

/// Keeps a conversation out of the browser's cache, and out of the buffers of an idle connection.
pub(crate) fn leave_no_copy(path: &str, response: &mut Response) {
    if ["/app/answer", "/app/conversations", "/app/chat-settings"]
        .iter()
        .any(|it| path.starts_with(it))
    {
        response.headers_mut().extend([
            (header::CACHE_CONTROL, HeaderValue::from_static("no-store")),
            (header::CONNECTION, HeaderValue::from_static("close")),
        ]);
    }
}
