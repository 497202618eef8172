//! The engine's side of the server.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use siskin_chat::{Finish, Generation, Summary};
use siskin_engine::{Ending, Reuse, Scheduler};

use crate::Served;
use crate::foresight::Foresight;
use crate::metrics::{Metrics, finish_name};

/// A program sends its next request at once, and that is done sooner in one step than in two.
const LULL: Duration = Duration::from_millis(300);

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
    pub(crate) served: Arc<Served>,
}

impl Desk {
    /// Answers until the order to stop, and then saves the prompt cache.
    pub fn work(self, scheduler: &mut Scheduler<Generation>) -> siskin_engine::Result<()> {
        let mut foresight = Foresight::default();
        loop {
            let wait = match scheduler.is_idle() {
                true if foresight.has_work() => LULL,
                true => Duration::MAX,
                false => Duration::ZERO,
            };
            match self.inbox.recv_timeout(wait) {
                Ok(Some((tokens, generation))) => {
                    foresight.give_way(&tokens);
                    scheduler.submit(tokens, generation);
                }
                Ok(None) | Err(RecvTimeoutError::Disconnected) => break,
                Err(_) if scheduler.is_idle() => foresight.start(&self.served.preparer, scheduler),
                Err(_) => self.tick(scheduler, &mut foresight),
            }
        }
        for (generation, ending) in scheduler.abandon().into_iter().filter(|it| is_a_clients(&it.0))
        {
            self.end(generation, ending);
        }
        drop(self);
        scheduler.persist()
    }

    pub fn end(&self, generation: Generation, ending: Ending) {
        let label = generation.label.clone();
        generation.end(ending, |summary| {
            self.metrics.lock().record(summary);
            (self.served.log)(&format!("{label}: {}", describe(summary)));
        });
    }

    fn tick(&self, scheduler: &mut Scheduler<Generation>, foresight: &mut Foresight) {
        let (ended, load) = (scheduler.tick(), scheduler.load());
        let mut metrics = self.metrics.lock();
        let failures = std::mem::replace(&mut metrics.load, load).stored.failures;
        metrics.statistics = Some(scheduler.runner().statistics());
        drop(metrics);
        if load.stored.failures > failures {
            (self.served.log)(
                "warning: a file of the prompt cache was damaged, gone or could not be written",
            );
        }
        for (generation, ending) in ended {
            if !is_a_clients(&generation) {
                foresight.end();
                continue;
            }
            // Its step may be paused for a retry, and must not be pushed out.
            if matches!(ending, Ending::Abandoned) {
                *foresight = Foresight::default();
            }
            let chat = generation.conversation().filter(|_| load.waiting == 0);
            self.end(generation, ending);
            chat.iter().for_each(|chat| foresight.note(chat, &self.served.preparer, scheduler));
        }
    }
}

fn is_a_clients(generation: &Generation) -> bool {
    !generation.label.is_empty()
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
