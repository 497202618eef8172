//! The engine's side of the server.

use std::sync::mpsc::{Receiver, TryRecvError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use siskin_chat::{Finish, Generation, Summary};
use siskin_engine::{Ending, Reuse, Scheduler};

use crate::Log;
use crate::metrics::{Metrics, finish_name};

/// A prompt's tokens and its task, or else the order to stop.
pub type Submission = Option<(Vec<u32>, Generation)>;

#[derive(Clone, Default)]
pub(crate) struct SharedMetrics(Arc<Mutex<Metrics>>);

impl SharedMetrics {
    pub fn lock(&self) -> MutexGuard<'_, Metrics> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Desk {
    pub inbox: Receiver<Submission>,
    pub(crate) metrics: SharedMetrics,
    pub(crate) log: Log,
}

impl Desk {
    /// Answers until the order to stop, and then saves the prompt cache.
    pub fn work(self, scheduler: &mut Scheduler<Generation>) -> siskin_engine::Result<()> {
        loop {
            let next = match scheduler.is_idle() {
                true => self.inbox.recv().map_err(TryRecvError::from),
                false => self.inbox.try_recv(),
            };
            match next {
                Ok(Some((tokens, generation))) => scheduler.submit(tokens, generation),
                Ok(None) | Err(TryRecvError::Disconnected) => break,
                Err(TryRecvError::Empty) => self.tick(scheduler),
            }
        }
        scheduler
            .abandon()
            .into_iter()
            .for_each(|(generation, ending)| self.end(generation, ending));
        drop(self);
        scheduler.persist()
    }

    pub fn end(&self, generation: Generation, ending: Ending) {
        let label = generation.label.clone();
        generation.end(ending, |summary| {
            self.metrics.lock().record(summary);
            (self.log)(&format!("{label}: {}", describe(summary)));
        });
    }

    fn tick(&self, scheduler: &mut Scheduler<Generation>) {
        let (ended, load) = (scheduler.tick(), scheduler.load());
        let mut metrics = self.metrics.lock();
        let failures = std::mem::replace(&mut metrics.load, load).stored.failures;
        metrics.statistics = Some(scheduler.runner().statistics());
        drop(metrics);
        if load.stored.failures > failures {
            (self.log)(
                "warning: a file of the prompt cache was damaged, gone or could not be written",
            );
        }
        ended.into_iter().for_each(|(generation, ending)| self.end(generation, ending));
    }
}

fn describe(summary: &Summary) -> String {
    let Reuse { tokens, matched, from_disk, resumed } = summary.reuse;
    let source = if from_disk { " from disk" } else { "" };
    let mut line = format!(
        "prompt {} tokens, {tokens} reused{source}, match ended at {matched}",
        summary.prompt_tokens
    );
    if resumed > 0 {
        line += &format!(", {resumed} more resumed");
    }
    if summary.generated_tokens > 0 {
        line += &format!(
            "; first token after {:.2} s",
            (summary.wait_time + summary.prefill_time).as_secs_f64()
        );
    }
    line += &format!("; {} generated", summary.generated_tokens);
    if summary.generated_tokens > 1 {
        line += &format!(
            " at {:.1}/s",
            (summary.generated_tokens - 1) as f64 / summary.decode_time.as_secs_f64()
        );
    }
    match &summary.finish {
        Finish::Failed(error) => format!("{line}; error: {error}"),
        finish => format!("{line}; {}", finish_name(finish)),
    }
}
