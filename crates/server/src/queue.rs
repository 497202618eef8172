//! Bounds the requests that the server has at once, by their number and by their size.

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::json::{MAX_BODY_BYTES, too_large};
use crate::refusal::{Refusal, Result};

const MAX_BYTES: usize = 2 * MAX_BODY_BYTES;
const BODY_TIME: Duration = Duration::from_secs(60);
const DRAIN_TIME: Duration = Duration::from_secs(5);

pub struct Queue {
    places: Arc<Semaphore>,
    bytes: Arc<Semaphore>,
}

/// A request's place. It keeps its body's size too, which stands for all that is made of the body.
pub struct Ticket {
    _place: OwnedSemaphorePermit,
    bytes: OwnedSemaphorePermit,
}

impl Queue {
    pub fn new(capacity: usize) -> Self {
        let [places, bytes] = [capacity, MAX_BYTES].map(|count| Arc::new(Semaphore::new(count)));
        Self { places, bytes }
    }

    pub async fn receive(&self, body: Body) -> Result<(Vec<u8>, Ticket)> {
        let mut parts = body.into_data_stream();
        let late =
            |_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body took over a minute to arrive.");
        let received = timeout(BODY_TIME, self.gather(&mut parts)).await.map_err(late)?;
        // Most clients read no refusal until they have sent everything.
        received.inspect_err(|_| {
            tokio::spawn(timeout(DRAIN_TIME, parts.take_while(|part| ready(part.is_ok())).count()));
        })
    }

    async fn gather(&self, parts: &mut BodyDataStream) -> Result<(Vec<u8>, Ticket)> {
        if HttpBody::size_hint(parts).lower() > MAX_BODY_BYTES as u64 {
            return Err(too_large());
        }
        let place = take(&self.places, 1, "the queue is full. Try again later, or raise --queue.")?;
        let room = |count| {
            take(&self.bytes, count, "the requests in hand come to 8 MiB. Try again later.")
        };
        let (mut body, mut ticket) = (Vec::new(), Ticket { _place: place, bytes: room(0)? });
        while let Some(part) = parts.next().await {
            let broken = |error| {
                Refusal::new(StatusCode::BAD_REQUEST, format!("the body broke off: {error}."))
            };
            let part = part.map_err(broken)?;
            if body.len() + part.len() > MAX_BODY_BYTES {
                return Err(too_large());
            }
            ticket.bytes.merge(room(part.len())?);
            body.extend_from_slice(&part);
        }
        Ok((body, ticket))
    }
}

fn take(from: &Arc<Semaphore>, count: usize, shortage: &str) -> Result<OwnedSemaphorePermit> {
    let taken = from.clone().try_acquire_many_owned(count as u32);
    taken.map_err(|_| Refusal::new(StatusCode::TOO_MANY_REQUESTS, shortage))
}
