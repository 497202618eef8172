//! The routes.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use futures_util::stream;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use crate::desk::{SharedMetrics, Submission};
use crate::json;
use crate::protocols::{self, Endpoint, Exchange, Prepared};
use crate::queue::{Queue, Ticket};
use crate::refusal::{Refusal, Result};
use crate::{Served, Settings};

pub struct Front {
    served: Arc<Served>,
    settings: Settings,
    address: SocketAddr,
    started: jiff::Timestamp,
    outbox: Sender<Submission>,
    metrics: SharedMetrics,
    queue: Queue,
}

type Shared = State<Arc<Front>>;

pub fn routes(front: Arc<Front>) -> Router {
    let mut router = Router::new()
        .route("/health", get(async || reply(&json!({ "status": "ok" }))))
        .route("/metrics", get(metrics))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(async |State(front): Shared| reply(&front.model())))
        .route("/v1/messages/count_tokens", post(count_tokens));
    for endpoint in Endpoint::ALL {
        router =
            router.route(endpoint.path(), post(move |front, body| answer(front, endpoint, body)));
    }
    let unknown = "there is no such route. The base URL ends in /v1 for OpenAI's clients, and before it for Anthropic's.";
    router
        .fallback(async move || Refusal::new(StatusCode::NOT_FOUND, unknown))
        .method_not_allowed_fallback(async || {
            Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method.")
        })
        .layer(middleware::from_fn_with_state(front.clone(), guard))
        .with_state(front)
}

/// The guard gives it a body, since that knows the protocol.
impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.status, axum::Extension(self)).into_response()
    }
}

async fn guard(State(front): Shared, request: Request, next: Next) -> Response {
    let (access, headers, path) =
        (&front.settings.access, request.headers().clone(), request.uri().path().to_string());
    let foreign = access
        .check_host(&headers, front.address.ip().is_loopback())
        .and_then(|()| access.check_origin(&headers));
    let mut response = match (&foreign, access.check_key(&headers)) {
        (Ok(true), _) if request.method() == Method::OPTIONS => {
            StatusCode::NO_CONTENT.into_response()
        }
        (Err(refusal), _) => refusal.clone().into_response(),
        (_, Err(refusal)) if path != "/health" => refusal.into_response(),
        _ => next.run(request).await,
    };
    if let Some(refusal) = response.extensions_mut().remove::<Refusal>() {
        response = front.refuse(&path, &refusal);
    }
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

async fn metrics(State(front): Shared) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], front.metrics.lock().exposition())
}

async fn models(State(front): Shared) -> Response {
    let name = &front.served.name;
    reply(
        &json!({ "object": "list", "data": [front.model()], "has_more": false, "first_id": name, "last_id": name }),
    )
}

async fn count_tokens(State(front): Shared, body: Body) -> Result<Response> {
    let (count, _) =
        front.read(body, |body, served| Endpoint::Messages.count_tokens(body, served)).await?;
    Ok(reply(&json!({ "input_tokens": count })))
}

/// When a client hangs up, this future or the response's stream is dropped, and the exchange too.
async fn answer(State(front): Shared, endpoint: Endpoint, body: Body) -> Result<Response> {
    let (prepared, ticket) =
        front.read(body, move |body, served| endpoint.prepare(body, served)).await?;
    let Prepared { tokens, generation, mut exchange } = prepared;
    front.outbox.send(Some((tokens, generation))).map_err(|_| Refusal::stopping())?;
    if exchange.streams {
        return Ok(event_stream(exchange, ticket, front.settings.keep_alive));
    }
    while !exchange.has_ended() {
        let event = exchange.events.recv().await;
        exchange.take(event);
    }
    exchange.whole().map(|whole| reply(&whole))
}

fn event_stream(exchange: Exchange, ticket: Ticket, keep_alive: Duration) -> Response {
    let frames =
        stream::unfold((exchange, Some(ticket)), move |(mut exchange, mut ticket)| async move {
            let deadline = Instant::now() + keep_alive;
            while !exchange.has_ended() {
                match timeout_at(deadline, exchange.events.recv()).await {
                    Ok(event) => exchange.take(event),
                    Err(_) => exchange.idle(),
                }
                // A client may send its next request as soon as it sees the last event.
                ticket.take_if(|_| exchange.has_ended());
                if let Some(frames) = exchange.frames() {
                    return Some((Ok::<_, Infallible>(frames), (exchange, ticket)));
                }
            }
            None
        });
    let headers = [
        ("content-type", "text/event-stream"),
        ("cache-control", "no-cache"),
        ("x-accel-buffering", "no"),
    ];
    (headers, Body::from_stream(frames)).into_response()
}

fn reply(body: &Value) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}

impl Front {
    pub fn new(
        served: Arc<Served>,
        settings: Settings,
        address: SocketAddr,
        outbox: Sender<Submission>,
        metrics: SharedMetrics,
    ) -> Self {
        let (queue, started) = (Queue::new(settings.capacity), jiff::Timestamp::now());
        Self { served, settings, address, started, outbox, metrics, queue }
    }

    /// With the fields of both protocols.
    fn model(&self) -> Value {
        let (name, context) = (&self.served.name, self.served.preparer.context);
        json!({
            "id": name, "object": "model", "created": self.started.as_second(), "owned_by": "siskin",
            "type": "model", "display_name": name, "created_at": self.started.to_string(), "lifecycle": "active",
            "max_input_tokens": context,
        })
    }

    /// A message may quote the request, so the log has only the field's name.
    fn refuse(&self, path: &str, refusal: &Refusal) -> Response {
        *self.metrics.lock().refusals.entry(refusal.status.as_u16()).or_default() += 1;
        let cause = match (refusal.code, &refusal.field) {
            (None, Some(field)) => format!(": the field {:.100}", field.escape_debug().to_string()),
            (None, None) if refusal.status == StatusCode::BAD_REQUEST => String::new(),
            _ => format!(": {}", refusal.message),
        };
        (self.served.log)(&format!("{path:.100}: {}{cause}", refusal.status));
        let mut response =
            (refusal.status, reply(&protocols::error(path, refusal))).into_response();
        if refusal.status == StatusCode::TOO_MANY_REQUESTS {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from(5));
        }
        response
    }

    /// Receives a body, and has it worked on away from this thread.
    async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        body: Body,
        work: impl FnOnce(Value, &Served) -> Result<T> + Send + 'static,
    ) -> Result<(T, Ticket)> {
        let ((bytes, ticket), front) = (self.queue.receive(body).await?, self.clone());
        let done = tokio::task::spawn_blocking(move || {
            let body = json::parse(&bytes)?;
            drop(bytes);
            Ok((work(body, &front.served)?, ticket))
        });
        done.await
            .map_err(|error| Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?
    }
}
