//! The images of a conversation, which travel as they are and not as JSON.

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use serde_json::json;
use siskin_image::{Image, MAX_BYTES};
use tokio::task::spawn_blocking;

use super::Conversations;
use super::handlers::blocking;
use crate::bodies::{self, REQUEST_BYTES};
use crate::refusal::{Refusal, Result};
use crate::state::ServerState;

/// A conversation's id, and the image's file.
type Names = Path<(String, String)>;
type Shared = State<Arc<ServerState>>;

struct File(Image);

impl AsRef<[u8]> for File {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

pub fn routes(home: &std::path::Path) -> Router<Arc<ServerState>> {
    let [readable, writable] = std::array::repeat(Arc::new(Conversations::open(home)));
    let methods = get(move |state, names| read(readable, state, names))
        .put(move |state, names, body| write(writable, state, names, body));
    Router::new().route("/app/conversations/{id}/images/{file}", methods)
}

async fn read(
    kept: Arc<Conversations>,
    State(state): Shared,
    Path((id, file)): Names,
) -> Result<Response> {
    let mut memory = state.registry.ledger.reservation();
    bodies::grow(&mut memory, REQUEST_BYTES + kept.image_bytes(&id, &file)?).await?;
    let (image, memory) =
        spawn_blocking(move || (kept.read_image(&id, &file, "the image"), memory)).await?;
    let image = image?;
    let headers =
        [(header::CONTENT_TYPE, image.media_type()), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, bodies::held(File(image), memory)).into_response())
}

async fn write(
    kept: Arc<Conversations>,
    State(state): Shared,
    Path((id, file)): Names,
    body: Body,
) -> Result<Response> {
    let received = state.bodies.receive_up_to(MAX_BYTES, body).await?;
    blocking(move || {
        let _held = (received.turn, received.memory);
        let image = Image::new(received.bytes, "the image")
            .map_err(|it| Refusal::bad_request(it.to_string()))?;
        kept.write_image(&id, &file, &image).map(|()| json!({}))
    })
    .await
}
