//! Takes a request for the model from its body to the end of its response, inside its reservation.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde_json::Value;
use siskin_engine::Reservation;
use siskin_runtime::{InputSize, Job, Lease, Served, SharedReservation};
use tokio::runtime::Handle;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};

use crate::app::on_own_thread;
use crate::bodies::{self, REQUEST_BYTES, Received};
use crate::images::{Images, MAX_BYTES_WITH_IMAGES, Scanned};
use crate::models::{Need, Wanted};
use crate::protocols::{self, Endpoint, Exchange, Prepared};
use crate::refusal::{Refusal, Result};
use crate::state::ServerState;
use crate::{json, log, with_current_log};

pub const JSON: [(header::HeaderName, &str); 1] = [(header::CONTENT_TYPE, "application/json")];
const STREAM: [(&str, &str); 2] = [("cache-control", "no-cache"), ("x-accel-buffering", "no")];

/// A route that needs the tokenizer and the template, but not the engine.
#[derive(Clone, Copy)]
pub struct TokenizerRoute {
    /// Returns the response's JSON.
    pub work: fn(Input, &Served) -> Result<String>,
    /// What that takes beyond preparing a request of the same size.
    pub more_bytes: fn(InputSize) -> u64,
}

/// A body that has arrived, without its images.
pub struct Arrived {
    received: Received,
    images: Images,
    pub wanted: Wanted,
}

/// The same once it is parsed.
pub struct Input {
    pub body: Value,
    pub images: Images,
    pub size: InputSize,
}

/// A request that the engine has. When its client hangs up, this is dropped, which abandons it.
struct Pending {
    exchange: Exchange,
    permit: Option<OwnedSemaphorePermit>,
    memory: SharedReservation,
    _model: Lease,
}

impl TokenizerRoute {
    pub fn new(work: fn(Input, &Served) -> Result<String>) -> Self {
        Self { work, more_bytes: |_| 0 }
    }

    pub async fn answer(self, state: &ServerState, body: Body) -> Result<Response> {
        let work = move |input, served: &Served, memory| {
            Ok(bodies::reserved((self.work)(input, served)?, memory))
        };
        let (json, ..) = read(state, receive(state, body).await?, self.more_bytes, work).await?;
        Ok((JSON, json).into_response())
    }
}

pub async fn answer(state: &ServerState, endpoint: Endpoint, body: Body) -> Result<Response> {
    let (arrival, responses) = (Instant::now(), state.responses.clone());
    let (request, keep_alive) = (receive(state, body).await?, state.settings.keep_alive);
    if let Some(reply) = endpoint.unloading(&request.received.bytes) {
        let models = state.settings.models.clone();
        return on_own_thread(move || models.retire(&request.wanted.name).map(|()| reply)).await;
    }
    let prepare = move |Input { body, images, size }, served: &Served, mut memory: Reservation| {
        // Waiting for other requests would hold up the very thread that they wait for.
        let mut reserve =
            |bytes| memory.reserve(bytes).map(|()| Handle::current().block_on(memory.granted()));
        let mut prepared =
            endpoint.prepare(body, images, served, Some(&responses), &mut reserve)?;
        Ok((prepared.attach_reservation(memory, size, REQUEST_BYTES)?, prepared))
    };
    let ((memory, prepared), permit, model) = read(state, request, |_| 0, prepare).await?;
    // What was reserved without waiting must be free before the engine gets the request.
    state.registry.ledger.reservation().granted().await;
    let Prepared { generations, mut exchange, .. } = prepared;
    exchange.set_arrival(arrival.into_std());
    for (tokens, mut generation) in generations {
        let metrics = state.metrics.clone();
        generation.on_end(move |summary| {
            metrics.count_answer(summary);
            log::answer(endpoint.path(), summary);
        });
        model
            .jobs
            .send(Job::Generate(tokens, generation.into()))
            .map_err(|_| Refusal::stopping())?;
    }

    let mut pending = Pending { exchange, permit: Some(permit), memory, _model: model };
    if pending.exchange.streams {
        let form = [(header::CONTENT_TYPE, endpoint.stream_type())];
        return Ok((form, STREAM, pending.into_body(keep_alive)).into_response());
    }
    let exchange = &mut pending.exchange;
    while !exchange.has_ended() {
        exchange.receive().await;
    }
    exchange.queue(exchange.whole()?.to_string());
    let first = exchange.next_piece().unwrap_or_default();
    if !exchange.has_pieces() {
        return Ok((JSON, bodies::held(first, pending.memory)).into_response());
    }
    exchange.put_back(first);
    Ok((JSON, pending.into_body(keep_alive)).into_response())
}

impl Pending {
    fn into_body(self, keep_alive: Duration) -> Body {
        Body::from_stream(stream::unfold(self, move |mut pending| async move {
            let piece = pending.next_piece(Instant::now() + keep_alive).await?;
            Some((Ok::<_, Infallible>(bodies::held(piece, pending.memory.clone())), pending))
        }))
    }

    async fn next_piece(&mut self, deadline: Instant) -> Option<String> {
        let exchange = &mut self.exchange;
        while !exchange.has_pieces() && !exchange.has_ended() {
            if timeout_at(deadline, exchange.receive()).await.is_err() {
                exchange.idle();
            }
        }
        // A client may send its next request as soon as it sees the last event.
        self.permit.take_if(|_| exchange.has_ended());
        exchange.next_piece()
    }
}

/// Receives a body, takes its images out, and reads which model it is for.
pub async fn receive(state: &ServerState, body: Body) -> Result<Arrived> {
    let Received { bytes, turn, mut memory } =
        state.bodies.receive_up_to(MAX_BYTES_WITH_IMAGES, body).await?;
    // Work goes on even if its client hangs up, so each step must own the reservation.
    bodies::grow(&mut memory, Scanned::scanning_bytes(&bytes)).await?;
    let (scanned, mut memory) = spawn_blocking(|| (Scanned::new(bytes), memory)).await?;
    let scanned = scanned?;
    bodies::grow(&mut memory, scanned.splitting_bytes()).await?;
    let ((bytes, images), mut memory) = spawn_blocking(|| (scanned.split(), memory)).await?;
    let held = REQUEST_BYTES + bytes.len() as u64 + images.bytes();
    memory.shrink_to(held);
    bodies::grow(&mut memory, 2 * json::measure(&bytes)?.text).await?;
    let responses = state.responses.clone();
    spawn_blocking(move || {
        let mut wanted = Wanted::read(&bytes)?;
        if images.has_any() || wanted.previous.as_ref().is_some_and(|id| responses.has_images(id)) {
            wanted.need = Need::Vision;
        }
        memory.shrink_to(held);
        Ok(Arrived { received: Received { bytes, turn, memory }, images, wanted })
    })
    .await?
}

/// Waits for the model, takes a permit of its queue, and has the body worked on away from this thread.
pub async fn read<T: Send + 'static>(
    state: &ServerState,
    Arrived { received: Received { bytes, mut turn, mut memory }, images, wanted }: Arrived,
    more_bytes: fn(InputSize) -> u64,
    work: impl FnOnce(Input, &Served, Reservation) -> Result<T> + Send + 'static,
) -> Result<(T, OwnedSemaphorePermit, Lease)> {
    let pending = state.lease(wanted).await?;
    // A load takes long, and the bodies for other models must not wait for it.
    turn.take_if(|_| pending.is_empty());
    let model = pending.await.map_err(|_| Refusal::stopping())??;
    let permit = model.queue.clone().try_acquire_owned().map_err(|_| Refusal::queue_full())?;
    let size = json::measure(&bytes)?;
    let preparation = model.served.preparer.preparation_bytes(size);
    bodies::grow(&mut memory, preparation + more_bytes(size)).await?;
    // The work goes on even if its client hangs up, so it must own the reservation and the lease.
    let parse = move || -> Result<_> {
        let body = json::parse(&bytes)?;
        Ok((protocols::expand(&body, size, &model.served), body, model, memory))
    };
    let ((size, more), body, model, mut memory) = spawn_blocking(parse).await??;
    bodies::grow(&mut memory, more).await?;
    spawn_blocking(with_current_log(move || {
        let _turn = turn;
        Ok((work(Input { body, images, size }, &model.served, memory)?, permit, model))
    }))
    .await?
}
