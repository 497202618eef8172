//! Shares the engine's time among four lanes: short prompts, long prompts, images, and decoding.
//! The requests in a lane are batched into its steps, so that one read of an expert serves them all.

use std::time::{Duration, Instant};

use siskin_engine::{InputSpan, Phase, Result};

use super::{Scheduler, Task};

/// A prompt with no more than this many tokens left is in the short lane.
const SHORT_PROMPT_TOKENS: usize = 256;
/// The least time for which a lane keeps the engine, since switching has a cost.
const MIN_TIME_SLICE: Duration = Duration::from_millis(200);

/// The prefill lanes come first, so that they can index `Scheduler::prefills`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Lane {
    #[default]
    ShortPrefill,
    LongPrefill,
    Encode,
    Decode,
}

impl Lane {
    pub const PREFILLS: [Self; 2] = [Self::ShortPrefill, Self::LongPrefill];

    fn for_remaining_prompt(tokens: usize) -> Self {
        match tokens {
            0 => Self::Decode,
            1..=SHORT_PROMPT_TOKENS => Self::ShortPrefill,
            _ => Self::LongPrefill,
        }
    }

    /// In round-robin order.
    fn next(self) -> Self {
        match self {
            Self::ShortPrefill => Self::LongPrefill,
            Self::LongPrefill => Self::Encode,
            Self::Encode => Self::Decode,
            Self::Decode => Self::ShortPrefill,
        }
    }
}

/// The tokens that a step appends to one slot.
pub struct SlotInput {
    pub slot: usize,
    pub tokens: Vec<u32>,
    /// How many of the last of them are drafted.
    pub drafted: usize,
}

/// A prefill step that has not been through every layer yet.
pub struct Prefill {
    /// In the order of their rows.
    inputs: Vec<SlotInput>,
    layers_done: usize,
}

#[derive(Default)]
pub struct TimeSlice {
    lane: Lane,
    remaining: Duration,
    /// What the latest layer or token took. The next lane's slice is at least as long.
    last_step: Duration,
}

impl<T: Task> Scheduler<T> {
    /// Runs one prefill layer or one decode step, for the lane whose turn it is.
    pub(super) fn step(&mut self) -> Result<()> {
        let has_expired = self.slice.remaining.is_zero();
        let first = if has_expired { self.slice.lane.next() } else { self.slice.lane };
        let mut lanes = std::iter::successors(Some(first), |lane| Some(lane.next())).take(4);
        let Some(lane) = lanes.find(|&lane| self.has_work(lane)) else {
            return Ok(());
        };
        if lane != self.slice.lane || has_expired {
            self.slice.lane = lane;
            self.slice.remaining = MIN_TIME_SLICE.max(self.slice.last_step);
        }
        let start = Instant::now();
        let outcome = match lane {
            Lane::Decode => self.decode(),
            Lane::Encode => {
                self.encode(&self.ready_for(lane));
                Ok(())
            }
            Lane::ShortPrefill | Lane::LongPrefill => self.prefill(lane),
        };
        self.slice.last_step = start.elapsed();
        self.slice.remaining = self.slice.remaining.saturating_sub(self.slice.last_step);
        outcome
    }

    /// Ends the turn of a lane that can only wait, and pauses if no other has work.
    pub(super) fn yield_slice(&mut self, pause: Duration) {
        self.slice.remaining = Duration::ZERO;
        if Lane::PREFILLS.into_iter().chain([Lane::Decode]).all(|lane| !self.has_work(lane)) {
            std::thread::sleep(pause);
        }
    }

    /// The lane of the unfinished step that a slot is in, and the slot's tokens in that step.
    pub(super) fn in_step(&self, index: usize) -> Option<(Lane, &[u32])> {
        Lane::PREFILLS.into_iter().find_map(|lane| {
            let prefill = self.prefills[lane as usize].as_ref()?;
            let input = prefill.inputs.iter().find(|input| input.slot == index)?;
            Some((lane, &input.tokens[..]))
        })
    }

    /// Whether a prefill lane has an unfinished step that a request waits for. One that nobody waits
    /// for stays paused, for a client that retries.
    pub(super) fn is_live(&self, lane: Lane) -> bool {
        self.prefills[lane as usize].as_ref().is_some_and(|prefill| {
            prefill.inputs.iter().any(|input| self.slots[input.slot].request.is_some())
        })
    }

    pub(super) fn cancel(&mut self, lane: Lane) {
        if let Some(prefill) = self.prefills[lane as usize].take() {
            self.runner.cancel(prefill.inputs[0].slot);
        }
    }

    pub(super) fn cancel_prefills(&mut self) {
        for lane in Lane::PREFILLS {
            self.cancel(lane);
        }
    }

    /// A slot's tokens in its unfinished step, scaled by the fraction of the layers that are done.
    pub(super) fn partial_tokens(&self, index: usize) -> usize {
        let Some((lane, tokens)) = self.in_step(index) else { return 0 };
        let prefill = self.prefills[lane as usize].as_ref().expect("the lane has a step");
        tokens.len() * prefill.layers_done / self.runner.plan().layers
    }

    fn has_work(&self, lane: Lane) -> bool {
        (Lane::PREFILLS.contains(&lane) && self.is_live(lane)) || !self.ready_for(lane).is_empty()
    }

    /// The slots that wait for a lane's next step, the oldest request first.
    pub(super) fn ready_for(&self, lane: Lane) -> Vec<usize> {
        let mut ready = Vec::from_iter(self.running().filter(|&(index, request)| {
            let remaining = request.prefill_end.saturating_sub(self.runner.sequence(index).written);
            let awaits = self.awaited_image(index).map(|_| Lane::Encode);
            self.in_step(index).is_none()
                && lane == awaits.unwrap_or(Lane::for_remaining_prompt(remaining))
        }));
        ready.sort_by_key(|(_, request)| request.arrival);
        ready.into_iter().map(|(index, _)| index).collect()
    }

    fn begin_prefill(&mut self, lane: Lane) -> Result<()> {
        self.cancel(lane);
        let mut free_rows = self.runner.plan().chunk;
        let mut inputs = Vec::new();
        for slot in self.ready_for(lane) {
            let start = self.runner.sequence(slot).written;
            let end = self.step_end(slot, self.request(slot).prefill_end.min(start + free_rows));
            let end = self.end_among_images(slot, end);
            if end > start {
                inputs.push(SlotInput {
                    slot,
                    tokens: self.request(slot).tokens[start..end].to_vec(),
                    drafted: 0,
                });
                free_rows -= end - start;
            }
        }
        self.begin(Phase::Prefill, &inputs)?;
        self.prefills[lane as usize] = Some(Prefill { inputs, layers_done: 0 });
        Ok(())
    }

    fn prefill(&mut self, lane: Lane) -> Result<()> {
        if !self.is_live(lane) {
            self.begin_prefill(lane)?;
        }
        let prefill = self.prefills[lane as usize].as_mut().expect("the lane has a step");
        let slots = Vec::from_iter(prefill.inputs.iter().map(|input| input.slot));
        self.runner.resume(slots[0])?;
        let has_more_layers = self.runner.advance()?;
        prefill.layers_done += 1;
        let finished = if has_more_layers { None } else { self.prefills[lane as usize].take() };
        for index in slots {
            let done = self.runner.sequence(index).tokens.len() + self.partial_tokens(index);
            if let Some(request) = &mut self.slots[index].request {
                request.report_progress(done);
            }
        }
        let Some(Prefill { inputs, .. }) = finished else { return Ok(()) };
        self.score(&inputs)?;
        self.sample(&inputs).map(drop)
    }

    pub(super) fn begin(&mut self, phase: Phase, inputs: &[SlotInput]) -> Result<()> {
        for SlotInput { slot, tokens, .. } in inputs {
            self.save_checkpoints(*slot, self.runner.sequence(*slot).written + tokens.len())?;
        }
        let (mut spans, mut images, mut first_row) = (Vec::new(), Vec::new(), 0);
        for SlotInput { slot, tokens, .. } in inputs {
            let (request, start) =
                (self.slots[*slot].request.as_ref(), self.runner.sequence(*slot).written);
            images.extend(
                request
                    .expect("the slot is taken")
                    .images
                    .rows(start..start + tokens.len(), first_row),
            );
            spans.push(InputSpan { sequence: *slot, tokens });
            first_row += tokens.len();
        }
        self.runner.begin(phase, &spans, &images)?;
        for &SlotInput { slot, .. } in inputs {
            let written = self.runner.sequence(slot).written;
            self.request_mut(slot).images.pass(written);
        }
        Ok(())
    }
}
