use std::ops::ControlFlow;

use indicatif::{DecimalBytes, ProgressBar};
use siskin::{PullProgress, PullStage};

use crate::models::progress_bar;
use crate::note;

const BAR: &str =
    "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec} {eta}";

/// Shows how a pull or a check goes: as a bar on a terminal, and in a few plain lines in a log.
pub struct PullDisplay<'a> {
    model: &'a str,
    quiet: bool,
    bar: ProgressBar,
    stage: Option<PullStage>,
    tenths: u64,
}

impl<'a> PullDisplay<'a> {
    pub fn new(model: &'a str, quiet: bool) -> Self {
        Self { model, quiet, bar: progress_bar(BAR, quiet), stage: None, tenths: 0 }
    }

    pub fn show(&mut self, progress: PullProgress) -> ControlFlow<()> {
        let PullProgress { stage, done_bytes, total_bytes, .. } = progress;
        let is_new_stage = self.stage.replace(stage) != Some(stage);
        self.bar.set_length(total_bytes);
        self.bar.set_position(done_bytes);
        if is_new_stage {
            let doing = match stage {
                PullStage::Waiting => "Waiting for another pull of",
                PullStage::Checking => "Checking",
                PullStage::Retrying => "Waiting to retry",
                _ => "Pulling",
            };
            self.bar.set_message(format!("{doing} {}", self.model));
            // What an earlier pull fetched says nothing of this one's speed.
            self.bar.reset_eta();
        }

        let tenths = (10 * done_bytes).checked_div(total_bytes).unwrap_or(0);
        if !self.quiet && self.bar.is_hidden() && (is_new_stage || tenths != self.tenths) {
            let doing = self.bar.message();
            match total_bytes {
                0 => note(doing),
                _ => note(format!("{doing}: {}% of {}", 10 * tenths, DecimalBytes(total_bytes))),
            }
        }
        self.tenths = tenths;
        ControlFlow::Continue(())
    }
}

impl Drop for PullDisplay<'_> {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
