//! Runs a file of requests in OpenAI's batch format.

mod input;
mod output;
mod record;

use std::collections::HashMap;
use std::io;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use axum::http::StatusCode;
use serde_json::Value;
use siskin_engine::Reservation;
use siskin_runtime::{Ending, Scheduler, Served};
use siskin_runtime::{Generation, SharedReservation};

use self::input::{Label, Line, Route, check_form, lines};
use self::output::Output;
pub use self::record::BatchSettings;
use self::record::Outcome;
use crate::embeddings::EmbeddingRoute;
use crate::json;
use crate::protocols::{self, Endpoint, Exchange, Prepared};
use crate::refusal::{Refusal, Result};

/// What is kept of each line: its hashes, and its result's place.
const LABEL_BYTES: u64 = 256;

#[derive(Debug, thiserror::Error)]
pub enum BatchError {
    #[error("cannot read {}: {source}.", path.display())]
    Read { path: PathBuf, source: io::Error },
    #[error("cannot write {}: {source}.", path.display())]
    Write { path: PathBuf, source: io::Error },
    #[error("{} {problem}", path.display())]
    Unfit { path: PathBuf, problem: &'static str },
    #[error(
        "{} has answers that were made {difference}. Run it as it was run then, or name another file.",
        path.display()
    )]
    Mismatch { path: PathBuf, difference: String },
    #[error(transparent)]
    Engine(Arc<siskin_engine::Error>),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    /// The lines of the input.
    pub total: usize,
    /// Those that an earlier run answered, or that this one has finished.
    pub done: usize,
    /// Those that have failed in this run.
    pub failed: usize,
    /// In this run.
    pub generated_tokens: usize,
    /// The results in the output, as counted before and after a run.
    pub results: usize,
    pub errors: usize,
    /// The answers among them that record only their model's name.
    pub without_settings: usize,
}

pub struct Batch {
    input: PathBuf,
    output: Output,
    tally: Tally,
    /// The most that reading a line takes.
    line_bytes: u64,
    has_images: bool,
}

struct Running {
    label: Label,
    endpoint: Endpoint,
    exchange: Exchange,
    _memory: SharedReservation,
}

enum Started {
    Running(Running),
    /// Embeddings are made at once.
    Done(Result<Value, Arc<siskin_engine::Error>>, Reservation),
}

impl Batch {
    /// Checks both files, and finds what an earlier run has done.
    pub fn open(input: &Path, output: &Path) -> Result<Self, BatchError> {
        check_form(input)?;
        let (mut ids, mut line_bytes, mut has_images) =
            (HashMap::new(), json::MAX_BODY_BYTES as u64, false);
        for line in lines(input)? {
            let Line { label, text, reading_bytes, .. } = line?;
            ids.insert(label.key(), label.id);
            line_bytes = line_bytes.max(reading_bytes);
            has_images |= text.is_ok_and(|(_, images)| images.has_any());
        }
        let output = Output::open(output, &ids)?;
        let done = ids.iter().filter(|&(&key, &id)| output.has_answer(key, id)).count();
        let tally = Tally { total: ids.len(), done, ..Tally::default() };
        let mut batch = Self { input: input.into(), output, tally, line_bytes, has_images };
        batch.count_results();
        Ok(batch)
    }

    pub fn tally(&self) -> Tally {
        self.tally
    }

    pub fn has_images(&self) -> bool {
        self.has_images
    }

    /// The memory that it holds for the whole run, with the line that it is reading.
    pub fn held_bytes(&self) -> u64 {
        self.tally.total.max(self.tally.results) as u64 * LABEL_BYTES + self.line_bytes
    }

    /// A failure of the engine ends the run, and leaves its requests for the next.
    pub fn run(
        mut self,
        served: &Served,
        settings: &BatchSettings,
        scheduler: &mut Scheduler<Generation>,
        progress: impl FnMut(Tally) -> ControlFlow<()>,
    ) -> Result<Tally, BatchError> {
        self.output.begin(&served.name, settings)?;
        let answered = self.answer(served, settings, scheduler, progress);
        answered.and(self.output.flush())?;
        self.count_results();
        Ok(self.tally)
    }

    fn answer(
        &mut self,
        served: &Served,
        settings: &BatchSettings,
        scheduler: &mut Scheduler<Generation>,
        mut progress: impl FnMut(Tally) -> ControlFlow<()>,
    ) -> Result<(), BatchError> {
        let mut held = scheduler.ledger().reservation();
        held.reserve(self.held_bytes()).expect("the plan has room for it");
        let (mut lines, mut running) = (lines(&self.input)?, Vec::new());
        // A line that waits for memory, which it tries for again when another has ended.
        let (mut deferred, mut is_full) = (None, false);
        // A few wait, so that a slot is taken as soon as it is free.
        let most = 2 * scheduler.runner().plan().sequences;
        while progress(self.tally).is_continue() {
            let mut has_embedded = false;
            while !is_full
                && !has_embedded
                && running.len() < most
                && let Some(line) = deferred.take().map(Ok).or_else(|| lines.next())
            {
                let line = line?;
                if self.output.has_answer(line.label.key(), line.label.id) {
                    continue;
                }
                match start(&line, served, scheduler) {
                    Ok(Started::Running(started)) => running.push(started),
                    Ok(Started::Done(body, _memory)) => {
                        let body = body.map_err(BatchError::Engine)?;
                        self.finish(
                            &line.label,
                            Outcome::Response { status: 200, body },
                            settings,
                            None,
                        )?;
                        has_embedded = true;
                    }
                    Err(outcome) if outcome.is_for_later() && !running.is_empty() => {
                        (deferred, is_full) = (Some(line), true);
                    }
                    Err(outcome) => self.finish(&line.label, outcome, settings, None)?,
                }
            }
            if has_embedded {
                self.output.flush_if_due()?;
                continue;
            } else if running.is_empty() {
                break;
            }
            for (generation, ending) in scheduler.tick() {
                if let Ending::Failed(error) = &ending
                    && !matches!(**error, siskin_engine::Error::Image(_))
                {
                    return Err(BatchError::Engine(error.clone()));
                }
                self.tally.generated_tokens += generation.end(ending).generated_tokens;
            }
            running.iter_mut().for_each(|it| it.exchange.receive_ready());
            for mut ended in running.extract_if(.., |it| it.exchange.has_ended()) {
                let outcome = response(ended.endpoint.path(), ended.exchange.whole());
                self.finish(&ended.label, outcome, settings, Some(&mut ended.exchange))?;
                is_full = false;
            }
            self.output.flush_if_due()?;
        }
        Ok(())
    }

    fn finish(
        &mut self,
        label: &Label,
        outcome: Outcome,
        settings: &BatchSettings,
        exchange: Option<&mut Exchange>,
    ) -> Result<(), BatchError> {
        let succeeded = outcome.succeeded();
        self.tally.done += 1;
        self.tally.failed += usize::from(!succeeded);
        let line = outcome.into_line(label, settings);
        let Some(exchange) = exchange else { return self.output.add(label, succeeded, [line]) };
        exchange.queue(line);
        self.output.add(label, succeeded, std::iter::from_fn(|| exchange.next_piece()))
    }

    fn count_results(&mut self) {
        let entries = || self.output.entries();
        self.tally.results = entries().count();
        self.tally.errors = entries().filter(|entry| !entry.succeeded).count();
        self.tally.without_settings = entries().filter(|entry| entry.lacks_settings).count();
    }
}

/// Submits a line, unless it fails at once.
fn start(
    line: &Line,
    served: &Served,
    scheduler: &mut Scheduler<Generation>,
) -> Result<Started, Outcome> {
    let invalid =
        |refusal: &Refusal| Outcome::Invalid(format!("line {}: {}", line.number, refusal.message));
    let (text, images) = line.text.as_ref().map_err(invalid)?;
    let size = json::measure(text).map_err(|refusal| invalid(&refusal))?;
    let mut memory = scheduler.ledger().reservation();
    let mut reserve = |bytes| scheduler.reserve(&mut memory, bytes);
    // The line is not parsed yet, so this has the form of most protocols.
    let reserved = reserve(served.preparer.preparation_bytes(size) + images.bytes());
    reserved.map_err(|shortage| response(Endpoint::Chat.path(), Err(shortage.into())))?;
    let (route, mut body) = input::request(text).map_err(|refusal| invalid(&refusal))?;
    let endpoint = match route {
        Route::Answer(endpoint) => endpoint,
        Route::Embeddings(route) => {
            return embed(route, &body, served, scheduler, memory)
                .map_err(|it| response(route.path(), Err(it)));
        }
    };
    body["stream"] = false.into();
    let refused = |refusal| response(endpoint.path(), Err(refusal));
    let (size, more) = protocols::expand(&body, size, served);
    reserve(more).map_err(|shortage| refused(shortage.into()))?;
    let mut prepared =
        endpoint.prepare(body, images.clone(), served, None, &mut reserve).map_err(refused)?;
    let _memory = prepared.attach_reservation(memory, size, 0).map_err(refused)?;
    let Prepared { generations, exchange, .. } = prepared;
    for (tokens, generation) in generations {
        scheduler.submit(tokens, generation);
    }
    Ok(Started::Running(Running { label: line.label.clone(), endpoint, exchange, _memory }))
}

fn embed(
    route: EmbeddingRoute,
    body: &Value,
    served: &Served,
    scheduler: &mut Scheduler<Generation>,
    mut memory: Reservation,
) -> Result<Started> {
    let (texts, reply) = route.prepare(body, served, Instant::now())?;
    scheduler.reserve(&mut memory, reply.bytes() + reply.whole_bytes())?;
    let body = match scheduler.embed(texts) {
        Ok(vectors) => Ok(reply.whole(vectors)?),
        Err(error) => Err(error),
    };
    Ok(Started::Done(body, memory))
}

impl Outcome {
    fn is_for_later(&self) -> bool {
        matches!(self, Self::Response { status, .. } if *status == StatusCode::TOO_MANY_REQUESTS.as_u16())
    }
}

fn response(path: &str, body: Result<Value>) -> Outcome {
    match body {
        Ok(body) => Outcome::Response { status: 200, body },
        Err(refusal) => Outcome::Response {
            status: refusal.status.as_u16(),
            body: protocols::error(path, &refusal),
        },
    }
}
