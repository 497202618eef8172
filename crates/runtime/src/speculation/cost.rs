//! The time that drafted rows add to a step, as a share of a step without any.

use siskin_engine::LOGIT_ROWS;

/// What a row is taken to cost until that has been measured.
const FIRST_ROW_COST: f64 = 0.4;
const HIGHEST_ROW_COST: f64 = 1.5;
/// A step that takes this many times as long as expected counts only if the one before it did too. The
/// system may have held it up, and would thus stop all drafting for a while.
const SLOW: f64 = 1.3;
/// The average of a row's cost rests on no more samples than this.
const MOST_SAMPLES: f64 = 8.0;
/// With each step that has no drafts, so many samples are forgotten, and a high cost drifts back by this
/// share. One that stopped all drafting is thus measured again.
const FORGOTTEN_SAMPLES: f64 = 0.1;
const DRIFT_RATE: f64 = 0.004;
/// The weight of a sample in an excess. It is low, since a step that seems slow makes its own size rare.
const EXCESS_RATE: f64 = 0.04;

pub struct Cost {
    row: f64,
    samples: f64,
    was_slow: bool,
    /// By a step's drafted rows, once such a one has run: what each costs beyond the average. Kernels take
    /// several rows at once, so one more may cost little, or much.
    excess: [Option<f64>; LOGIT_ROWS],
}

impl Default for Cost {
    fn default() -> Self {
        Self { row: FIRST_ROW_COST, samples: 0.0, was_slow: false, excess: [None; _] }
    }
}

impl Cost {
    /// Whether it has been measured lately.
    pub fn is_known(&self) -> bool {
        self.samples > 0.0
    }

    pub fn of(&self, rows: usize) -> f64 {
        rows as f64 * (self.row + self.excess[rows].unwrap_or(0.0)).max(0.0)
    }

    pub fn record(&mut self, rows: usize, cost: f64) {
        let is_slow = 1.0 + cost > SLOW * (1.0 + self.of(rows));
        let was_slow = std::mem::replace(&mut self.was_slow, is_slow);
        let Some(excess) = &mut self.excess[rows] else {
            // A GPU takes longer over the first step of each size.
            self.excess[rows] = Some(0.0);
            return;
        };
        if is_slow && !was_slow {
            return;
        }
        let error = (cost / rows as f64).clamp(0.01, HIGHEST_ROW_COST) - (self.row + *excess);
        self.samples = (self.samples + 1.0).min(MOST_SAMPLES - 1.0);
        // The estimate so far always counts as one.
        self.row += error / (self.samples + 1.0);
        *excess += EXCESS_RATE * error;
    }

    /// After a step without drafts.
    pub fn age(&mut self) {
        self.samples = (self.samples - FORGOTTEN_SAMPLES).max(0.0);
        self.row += DRIFT_RATE * (FIRST_ROW_COST - self.row).min(0.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_slow_step_changes_nothing_but_two_do() {
        let mut cost = Cost::default();
        for sample in [0.4, 0.4, 3.0, 0.4, 3.0] {
            cost.record(1, sample);
            assert_eq!(cost.of(1), 0.4);
        }
        cost.record(1, 3.0);
        assert!(cost.of(1) > 0.6);
    }
}
