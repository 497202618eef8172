//! The routes.

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, delete, get, post};
use serde_json::json;

use crate::answers::{self, TokenizerRoute};
use crate::embeddings::{self, EmbeddingRoute};
use crate::json::reply;
use crate::protocols::{self, Endpoint, tokens};
use crate::refusal::{Refusal, Result};
use crate::state::ServerState;
use crate::{app, metrics, models, ollama};

type Shared = State<Arc<ServerState>>;

pub fn routes(state: Arc<ServerState>) -> Router {
    let answering = |endpoint| post(move |state, body| answer(state, endpoint, body));
    let mut router = Router::new()
        .route("/health", get(health))
        .route("/metrics", get(metrics))
        .route("/v1/responses/{id}", delete(delete_response))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*name}", get(models::one))
        .merge(ollama::routes())
        .route("/v1/messages/count_tokens", tokenizer_route(TokenizerRoute::new(tokens::count)))
        .route("/apply-template", tokenizer_route(TokenizerRoute::new(tokens::apply_template)))
        .route(
            "/tokenize",
            tokenizer_route(TokenizerRoute {
                work: tokens::tokenize,
                more_bytes: tokens::tokenizing_bytes,
            }),
        )
        .route("/detokenize", tokenizer_route(TokenizerRoute::new(tokens::detokenize)));
    for endpoint in Endpoint::ALL {
        router = router.route(endpoint.path(), answering(endpoint));
    }
    for route in EmbeddingRoute::ALL {
        let embed =
            async move |State(state): Shared, body| embeddings::answer(&state, route, body).await;
        router = router.route(route.path(), post(embed));
    }
    if let Some(manager) = state.settings.manager.clone() {
        router = router.merge(app::image_routes(&manager.home()));
        let app = app::routes(manager, state.settings.models.clone())
            .layer(middleware::from_fn_with_state(state.clone(), reserve_for_app));
        router =
            router.route(Endpoint::App.path(), answering(Endpoint::App)).merge(app.with_state(()));
    }
    if let Some(challenge) = state.settings.access.secret.as_ref().map(app::Secret::challenge) {
        router = router.route(app::CHALLENGE, get(async move || reply(&challenge)));
    }
    let unknown = "there is no such route. The base URL ends in /v1 for OpenAI's clients, and before it for Anthropic's.";
    router
        .fallback(async move || Refusal::not_found(unknown))
        .method_not_allowed_fallback(async || {
            Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method.")
        })
        .layer(middleware::from_fn_with_state(state.clone(), guard))
        .with_state(state)
}

/// The guard gives it a body, since that knows the protocol.
impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.status, axum::Extension(self)).into_response()
    }
}

async fn guard(State(state): Shared, request: Request, next: Next) -> Response {
    let (access, headers, path) =
        (&state.settings.access, request.headers().clone(), request.uri().path().to_string());
    let foreign = access
        .check_host(&headers, state.address.ip().is_loopback())
        .and_then(|()| access.check_origin(&headers));
    let mut response = match (&foreign, access.check_key(&headers)) {
        (Ok(true), _) if request.method() == Method::OPTIONS => {
            StatusCode::NO_CONTENT.into_response()
        }
        (Err(refusal), _) => refusal.clone().into_response(),
        (&Ok(foreign), _)
            if path.starts_with(app::PREFIX) || ollama::OWNERS_ROUTES.contains(&&*path) =>
        {
            match access.check_owner(&headers, foreign) {
                Ok(()) => next.run(request).await,
                Err(refusal) => refusal.into_response(),
            }
        }
        (_, Err(refusal)) if path != "/health" && !app::is_page(&path) => refusal.into_response(),
        _ => next.run(request).await,
    };
    if let Some(refusal) = response.extensions_mut().remove::<Refusal>() {
        response = refuse(&state, &path, &refusal);
    }
    app::leave_no_copy(&path, &mut response);
    if let Ok(true) = foreign {
        let asked = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS);
        response.headers_mut().extend([
            (header::ACCESS_CONTROL_ALLOW_ORIGIN, headers[header::ORIGIN].clone()),
            (header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST")),
            (
                header::ACCESS_CONTROL_ALLOW_HEADERS,
                asked.cloned().unwrap_or(HeaderValue::from_static("*")),
            ),
            (header::VARY, HeaderValue::from_static("origin")),
        ]);
    }
    response
}

/// The whole response for a connection that cannot be accepted.
pub fn overloaded() -> String {
    let message =
        "the server has as many connections as its memory and `ulimit -n` allow. Try again later.";
    let body =
        protocols::error("", &Refusal::new(StatusCode::SERVICE_UNAVAILABLE, message)).to_string();
    format!(
        "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: 5\r\n\
         content-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    )
}

async fn health(State(state): Shared) -> Response {
    match state.settings.models.check_health() {
        Ok(()) => reply(&json!({ "status": "ok" })),
        Err(reason) => {
            let body = reply(&json!({ "status": "unavailable", "reason": reason.to_string() }));
            (StatusCode::SERVICE_UNAVAILABLE, body).into_response()
        }
    }
}

async fn metrics(State(state): Shared) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], state.metrics.encode())
}

async fn delete_response(State(state): Shared, Path(id): Path<String>) -> Result<Response> {
    state.responses.delete(&id).map(|deleted| reply(&deleted))
}

fn tokenizer_route(route: TokenizerRoute) -> MethodRouter<Arc<ServerState>> {
    post(async move |State(state): Shared, body: Body| route.answer(&state, body).await)
}

async fn answer(State(state): Shared, endpoint: Endpoint, body: Body) -> Result<Response> {
    answers::answer(&state, endpoint, body).await
}

async fn reserve_for_app(State(state): Shared, request: Request, next: Next) -> Result<Response> {
    app::within_reservation(&state.bodies, request, next).await
}

/// A message may quote the request, so the log has only the field's name.
fn refuse(state: &ServerState, path: &str, refusal: &Refusal) -> Response {
    state.metrics.count_refusal(refusal.status);
    let cause = match (refusal.code, &refusal.field) {
        (None, Some(field)) => format!(": the field {:.100}", field.escape_debug().to_string()),
        (Some("model_not_found"), _) => ": no such model".into(),
        (None, None) if refusal.status == StatusCode::BAD_REQUEST => String::new(),
        _ => format!(": {}", refusal.message),
    };
    tracing::info!("{path:.100}: {}{cause}", refusal.status);
    let mut response = (refusal.status, reply(&protocols::error(path, refusal))).into_response();
    if refusal.status == StatusCode::TOO_MANY_REQUESTS {
        response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from(5));
    }
    response
}
