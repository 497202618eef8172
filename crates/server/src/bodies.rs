//! Receives the bodies of requests, each into memory that was reserved for it first.

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, Bytes, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use siskin_engine::{Ledger, Reservation, Shortage};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::json::{MAX_BODY_BYTES, too_large};
use crate::refusal::{Refusal, Result};

/// The system's buffers for a socket that is in use, and the request's own small parts.
pub const REQUEST_BYTES: u64 = 128 << 10;
/// Larger bodies take turns, so that those that wait to be parsed leave memory for parsing them,
/// and so that slow uploads hold up no ordinary request.
const SMALL_BYTES: usize = 64 << 10;
const LARGE_BYTES_AT_ONCE: usize = 2 * MAX_BODY_BYTES;
/// For a whole body, and for each part of it.
const BODY_TIMES: [Duration; 2] = [Duration::from_secs(60), Duration::from_secs(15)];
const DRAIN_TIME: Duration = Duration::from_secs(5);
/// How long a request waits for memory that other work has.
const MEMORY_TIME: Duration = Duration::from_secs(5);

pub struct Bodies {
    ledger: Arc<Ledger>,
    large: Arc<Semaphore>,
}

pub struct Received {
    pub bytes: Vec<u8>,
    /// To be held until the body has been worked on.
    pub turn: Option<OwnedSemaphorePermit>,
    /// For the bytes, and for the request as such.
    pub memory: Reservation,
}

impl Bodies {
    pub fn new(ledger: Arc<Ledger>) -> Self {
        Self { ledger, large: Arc::new(Semaphore::new(LARGE_BYTES_AT_ONCE)) }
    }

    pub async fn receive(&self, body: Body) -> Result<Received> {
        self.receive_up_to(MAX_BODY_BYTES, body).await
    }

    pub async fn receive_up_to(&self, limit: usize, body: Body) -> Result<Received> {
        let mut parts = body.into_data_stream();
        let received =
            timeout(BODY_TIMES[0], self.gather(limit, &mut parts)).await.map_err(|_| late())?;
        if received.as_ref().is_err_and(|it| it.status != StatusCode::REQUEST_TIMEOUT) {
            discard(Body::from_stream(parts));
        }
        received
    }

    async fn gather(&self, limit: usize, parts: &mut BodyDataStream) -> Result<Received> {
        let mut received =
            Received { bytes: Vec::new(), turn: None, memory: self.ledger.reservation() };
        let announced = usize::try_from(HttpBody::size_hint(parts).lower()).unwrap_or(usize::MAX);
        self.make_room(&mut received, announced, limit).await?;
        grow(&mut received.memory, REQUEST_BYTES).await?;
        while let Some(part) = timeout(BODY_TIMES[1], parts.next()).await.map_err(|_| late())? {
            let part = part
                .map_err(|error| Refusal::bad_request(format!("the body broke off: {error}.")))?;
            let length = received.bytes.len() + part.len();
            // A body of unknown length counts as the largest text once it is not small, and then doubles.
            if length > received.bytes.capacity() {
                let large = length.next_power_of_two().max(MAX_BODY_BYTES).min(limit);
                let room = if length > SMALL_BYTES { large } else { SMALL_BYTES };
                self.make_room(&mut received, room.max(length), limit).await?;
            }
            received.bytes.extend_from_slice(&part);
        }
        received.bytes.shrink_to_fit();
        received.memory.shrink_to(REQUEST_BYTES + received.bytes.len() as u64);
        Ok(received)
    }

    async fn make_room(&self, received: &mut Received, length: usize, limit: usize) -> Result<()> {
        if length > limit {
            return Err(too_large());
        } else if length > SMALL_BYTES {
            received.turn = None;
            let share = length.min(MAX_BODY_BYTES) as u32;
            let turn = timeout(MEMORY_TIME, self.large.clone().acquire_many_owned(share));
            let crowded = "other large bodies are still arriving. Try again later.";
            received.turn =
                turn.await.map_err(|_| Refusal::new(StatusCode::TOO_MANY_REQUESTS, crowded))?.ok();
        }
        grow(&mut received.memory, length as u64).await?;
        received.bytes.reserve_exact(length - received.bytes.len());
        Ok(())
    }
}

/// Adds bytes to a reservation, and returns once they may be used.
pub async fn grow(memory: &mut Reservation, bytes: u64) -> Result<()> {
    timeout(MEMORY_TIME, memory.reserve_when_free(bytes)).await.unwrap_or(Err(Shortage::Busy))?;
    memory.granted().await;
    Ok(())
}

/// Reads a body that is refused, since most clients read no refusal until they have sent everything.
pub fn discard(body: Body) {
    let parts = body.into_data_stream().take_while(|part| ready(part.is_ok()));
    tokio::spawn(timeout(DRAIN_TIME, parts.count()));
}

/// A whole response, for which as much stays reserved as it takes.
pub fn reserved(bytes: impl AsRef<[u8]> + Send + 'static, mut memory: Reservation) -> Bytes {
    memory.shrink_to(REQUEST_BYTES + bytes.as_ref().len() as u64);
    held(bytes, memory)
}

/// Bytes of a response that keep their reservation until they have been written.
pub fn held(bytes: impl AsRef<[u8]> + Send + 'static, memory: impl Send + 'static) -> Bytes {
    struct Held<B, M> {
        bytes: B,
        _memory: M,
    }

    impl<B: AsRef<[u8]>, M> AsRef<[u8]> for Held<B, M> {
        fn as_ref(&self) -> &[u8] {
            self.bytes.as_ref()
        }
    }

    Bytes::from_owner(Held { bytes, _memory: memory })
}

fn late() -> Refusal {
    Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body stopped arriving, or took over a minute.")
}
