//! Runs a file of requests in OpenAI's batch format.

mod input;
mod output;

use std::collections::HashSet;
use std::io;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;
use siskin_chat::Generation;
use siskin_engine::{Ending, Scheduler};
use xxhash_rust::xxh3::xxh3_128;

use self::input::{Line, lines};
use self::output::Output;
use crate::Served;
use crate::json::{self, Field};
use crate::protocols::{self, Endpoint, Exchange, Prepared};
use crate::refusal::Result;

#[derive(Debug, thiserror::Error)]
pub enum BatchError {
    #[error("cannot read {}: {source}.", path.display())]
    Read { path: PathBuf, source: io::Error },
    #[error("cannot write {}: {source}. Run the same command again to carry on.", path.display())]
    Write { path: PathBuf, source: io::Error },
    #[error("{} {problem}", path.display())]
    Unfit { path: PathBuf, problem: &'static str },
    #[error("{0} Run the same command again to carry on.")]
    Engine(Arc<siskin_engine::Error>),
}

/// In requests, with those of earlier runs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub total: usize,
    /// With those that failed.
    pub done: usize,
    pub failed: usize,
    /// In this run.
    pub generated_tokens: usize,
}

pub struct Batch {
    input: PathBuf,
    output: Output,
    tally: Tally,
    /// The hashes of the `custom_id`s so far.
    names: HashSet<u128>,
}

struct Running {
    id: u128,
    custom_id: Value,
    endpoint: Endpoint,
    exchange: Exchange,
}

impl Batch {
    /// Checks both files, and finds what an earlier run has done.
    pub fn open(input: &Path, output: &Path) -> Result<Self, BatchError> {
        let ids = lines(input)?.map(|line| Ok(line?.id)).collect::<Result<Vec<_>, _>>()?;
        let output = Output::open(output)?;
        let outcomes = || ids.iter().filter_map(|id| output.succeeded.get(id));
        let (done, failed) = (outcomes().count(), outcomes().filter(|&&it| !it).count());
        let tally = Tally { total: ids.len(), done, failed, generated_tokens: 0 };
        Ok(Self { input: input.into(), output, tally, names: HashSet::new() })
    }

    pub fn tally(&self) -> Tally {
        self.tally
    }

    /// A failure of the engine ends the run, and leaves its requests for the next.
    pub fn run(
        mut self,
        served: &Served,
        scheduler: &mut Scheduler<Generation>,
        mut progress: impl FnMut(Tally) -> ControlFlow<()>,
    ) -> Result<Tally, BatchError> {
        let (mut lines, mut running) = (lines(&self.input)?, Vec::new());
        // A few wait, so that a seat is taken as soon as it is free.
        let most = 2 * scheduler.runner().plan().sequences;
        while progress(self.tally).is_continue() {
            while running.len() < most
                && let Some(line) = lines.next()
            {
                running.extend(self.start(line?, served, scheduler)?);
            }
            if running.is_empty() {
                break;
            }
            for (generation, ending) in scheduler.tick() {
                if let Ending::Failed(error) = ending {
                    return Err(BatchError::Engine(error));
                }
                self.tally.generated_tokens += generation.end(ending, |it| it.generated_tokens);
            }
            for Running { exchange, .. } in &mut running {
                while let Ok(event) = exchange.events.try_recv() {
                    exchange.take(Some(event));
                }
            }
            for Running { id, custom_id, endpoint, exchange } in
                running.extract_if(.., |it| it.exchange.has_ended())
            {
                self.respond(id, &custom_id, endpoint, exchange.whole())?;
            }
        }
        Ok(self.tally)
    }

    /// Submits a line, unless it is done or fails at once.
    fn start(
        &mut self,
        line: Line,
        served: &Served,
        scheduler: &mut Scheduler<Generation>,
    ) -> Result<Option<Running>, BatchError> {
        let Line { id, number, text } = line;
        let parsed = text.ok_or_else(json::too_large).and_then(|text| json::parse(&text));
        let custom_id = parsed.as_ref().map_or(Value::Null, |line| line["custom_id"].clone());
        let request = parsed
            .and_then(|mut line| Ok((self.endpoint(&Field::root(&line))?, line["body"].take())));
        if self.output.succeeded.contains_key(&id) {
            return Ok(None);
        }
        let (endpoint, mut body) = match request {
            Ok(request) => request,
            Err(refusal) => {
                self.count(false);
                let message = format!("line {number}: {}", refusal.message);
                return self.output.fail(id, &custom_id, &message).map(|()| None);
            }
        };
        body["stream"] = false.into();
        match endpoint.prepare(body, served) {
            Ok(Prepared { tokens, generation, exchange }) => {
                scheduler.submit(tokens, generation);
                Ok(Some(Running { id, custom_id, endpoint, exchange }))
            }
            Err(refusal) => self.respond(id, &custom_id, endpoint, Err(refusal)).map(|()| None),
        }
    }

    fn endpoint(&mut self, line: &Field) -> Result<Endpoint> {
        let (name, url) = (line.get("custom_id"), line.get("url"));
        if !self.names.insert(xxh3_128(name.required_text()?.as_bytes())) {
            return name.refuse("is that of an earlier line. Give each its own.");
        } else if line.get("body").object()?.is_absent() {
            return line.get("body").refuse("is missing. Give the request.");
        }
        line.get("method").unsupported(&["POST".into()], "Use POST.")?;
        match Endpoint::ALL.into_iter().find(|endpoint| url.value == endpoint.path()) {
            Some(endpoint) => Ok(endpoint),
            None => url.refuse(format_args!(
                "must be one of {}.",
                Endpoint::ALL.map(Endpoint::path).join(", ")
            )),
        }
    }

    fn respond(
        &mut self,
        id: u128,
        custom_id: &Value,
        endpoint: Endpoint,
        body: Result<Value>,
    ) -> Result<(), BatchError> {
        self.count(body.is_ok());
        let (status, body) = match body {
            Ok(body) => (200, body),
            Err(refusal) => (refusal.status.as_u16(), protocols::error(endpoint.path(), &refusal)),
        };
        self.output.respond(id, custom_id, status, body)
    }

    fn count(&mut self, succeeded: bool) {
        self.tally.done += 1;
        self.tally.failed += usize::from(!succeeded);
    }
}
