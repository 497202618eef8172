//! Takes a request for embeddings from its body to the end of its response, inside its reservation.

mod protocols;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use siskin_engine::Reservation;
use siskin_runtime::{EmbeddingJob, Finish, Job, Served};
use tokio::sync::oneshot;

pub use self::protocols::EmbeddingRoute;
use crate::answers::{self, Input, JSON};
use crate::bodies::{self, REQUEST_BYTES};
use crate::models::Need;
use crate::refusal::{Refusal, Result};
use crate::state::ServerState;

pub async fn answer(state: &ServerState, route: EmbeddingRoute, body: Body) -> Result<Response> {
    let (arrival, mut request) = (Instant::now(), answers::receive(state, body).await?);
    request.wanted.need = Need::Embeddings;
    let prepare = move |Input { body, .. }, served: &Served, memory: Reservation| {
        Ok((route.prepare(&body, served, arrival)?, memory))
    };
    let (((texts, reply), mut memory), _permit, model) =
        answers::read(state, request, |_| 0, prepare).await?;
    let needed = REQUEST_BYTES + reply.bytes();
    memory.shrink_to(needed);
    let lacking = needed - memory.bytes();
    bodies::grow(&mut memory, lacking).await?;

    let (count, tokens) = (texts.len(), reply.tokens);
    let mut vectors = Vec::new();
    if count > 0 {
        let (sender, receiver) = oneshot::channel();
        let job = Job::Embed(EmbeddingJob { texts, reply: sender });
        model.jobs.send(job).map_err(|_| Refusal::stopping())?;
        let failed = |error| Refusal::unfinished(&Finish::Failed(error)).expect("it has failed");
        vectors = receiver.await.map_err(|_| Refusal::stopping())?.map_err(failed)?;
    }
    state.metrics.count_embeddings(count, tokens);
    let seconds = arrival.elapsed().as_secs_f64();
    tracing::info!("{}: {count} embedded, of {tokens} tokens, in {seconds:.2} s", route.path());

    let memory = Arc::new(memory);
    let held = move |piece| Ok::<_, Infallible>(bodies::held(piece, memory.clone()));
    Ok((JSON, Body::from_stream(stream::iter(reply.pieces(vectors)?.map(held)))).into_response())
}
