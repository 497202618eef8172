//! Decides whether prefetching experts from the disk pays on this machine and this text.

use std::time::Duration;

use siskin_pager::Traffic;

/// The layers that are judged together.
const TRIAL: usize = 128;
/// The layers that go without after a trial that lost.
const REST: usize = 16 * TRIAL;

#[derive(Clone, Copy, Default)]
pub struct Prefetch {
    resting: usize,
    tried: usize,
    gained: Duration,
    lost: Duration,
}

impl Prefetch {
    /// Whether to prefetch in the layer that begins now.
    pub fn is_due(&mut self) -> bool {
        let due = self.resting == 0;
        self.resting = self.resting.saturating_sub(1);
        due
    }

    /// Takes what a layer's prediction cost, if it had one, and the pool's traffic during that layer.
    pub fn record(&mut self, cost: Option<Duration>, traffic: Traffic) {
        let Some(cost) = cost else { return };
        self.gained += traffic.gained;
        self.lost += traffic.lost + cost;
        self.tried += 1;
        if self.tried == TRIAL {
            *self =
                Self { resting: if self.gained > self.lost { 0 } else { REST }, ..Self::default() };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prefetches(prefetch: &mut Prefetch, layers: usize, gained: u64, lost: u64) -> usize {
        let [gained, lost, cost] = [gained, lost, 1].map(Duration::from_millis);
        let mut count = 0;
        for _ in 0..layers {
            if prefetch.is_due() {
                prefetch.record(Some(cost), Traffic { gained, lost, ..Traffic::default() });
                count += 1;
            }
        }
        count
    }

    #[test]
    fn it_stops_while_it_loses_and_returns_when_it_pays() {
        let mut prefetch = Prefetch::default();
        assert_eq!(prefetches(&mut prefetch, 10 * TRIAL, 5, 2), 10 * TRIAL);
        assert_eq!(prefetches(&mut prefetch, TRIAL + REST, 2, 2), TRIAL);
        assert_eq!(prefetches(&mut prefetch, TRIAL + REST, 0, 0), TRIAL);
        assert_eq!(prefetches(&mut prefetch, 10 * TRIAL, 5, 2), 10 * TRIAL);
    }
}
