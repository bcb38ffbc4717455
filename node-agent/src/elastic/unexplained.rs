//! How much of a card has been in use for some time that no ledger accounts for.

use std::time::{Duration, Instant};

/// Longer than a process takes to leave the card after it has left its ledger.
const WINDOW: Duration = Duration::from_secs(3);

/// The least of the figures over a whole window. It falls at once.
#[derive(Default)]
pub struct SteadyFigure {
    steady: u64,
    window: Option<Window>,
}

struct Window {
    began: Instant,
    last_at: Instant,
    least: u64,
}

impl SteadyFigure {
    pub fn get(&self) -> u64 {
        self.steady
    }

    pub fn observe(&mut self, bytes: u64, now: Instant) {
        self.steady = self.steady.min(bytes);
        // A card is measured only while something waits for it.
        let unbroken = self
            .window
            .take()
            .filter(|it| now - it.last_at < WINDOW / 3);
        let (began, least) = unbroken.map_or((now, bytes), |it| (it.began, it.least.min(bytes)));
        if now - began >= WINDOW {
            self.steady = least;
        } else {
            self.window = Some(Window {
                began,
                last_at: now,
                least,
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_lasts_counts_and_it_goes_at_once() {
        let (mut figure, start) = (SteadyFigure::default(), Instant::now());
        let mut after = |bytes, tenths: std::ops::Range<u64>| {
            for tenth in tenths {
                figure.observe(bytes, start + Duration::from_millis(100 * tenth));
            }
            figure.get()
        };
        assert_eq!(after(9, 0..20), 0);
        assert_eq!(after(9, 100..120), 0);
        assert_eq!(after(7, 120..140), 7);
        assert_eq!(after(2, 140..141), 2);
    }
}
