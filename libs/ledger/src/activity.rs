//! How much work a pool's contexts have on a card, which each process adds to the ledger once in each
//! *interval* of the monotonic clock. A sum expires with its interval, so a process's death leaves
//! nothing behind.
//!
//! The measure is how often the driver has switched to a context. It comes round to each context that
//! has work equally often, whatever their slices. A context is *busy* if it has lately used whole slices.

use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// The length of an interval.
pub const INTERVAL_US: u64 = 300_000;

/// A card's sums: those of the even intervals, and of the odd ones.
pub(crate) type ActivityWords = [AtomicU64; 2];

/// The sums of one interval.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Activity {
    /// How many contexts are busy.
    pub busy_contexts: u32,
    /// How often the driver has switched to any of the contexts.
    pub switches: u32,
    /// The most switches to one context.
    pub most_switches: u32,
}

/// The width in bits of the three figures in a word. The interval's number has the rest.
const WIDTHS: [u32; 3] = [8, 16, 12];
const FIGURE_BITS: u32 = 36;

impl Activity {
    /// The number of contexts that have work, in hundredths. One that has work half as often as the
    /// busiest counts as half.
    pub fn contexts_in_hundredths(self) -> u32 {
        let most = self.most_switches.max(1);
        // Contexts that always have work still differ a little, since each reads its count at another
        // moment. That must not change their slices in every interval.
        let slack = (most / 10).max(2).min(most / 4);
        let whole = self.switches.div_ceil(most);
        if self.switches + whole * slack >= whole * most {
            100 * whole
        } else {
            100 * self.switches / most
        }
    }

    /// Adds a context to an interval's sums, and gives them as they were before.
    pub(crate) fn add(words: &ActivityWords, interval: u64, switches: u32, is_busy: bool) -> Self {
        let [even, odd] = words;
        let word = if interval.is_multiple_of(2) {
            even
        } else {
            odd
        };
        let switches = switches.min((1 << WIDTHS[2]) - 1);
        let add = |before| {
            let sums = Self::decode(before, interval);
            let sums = Self {
                busy_contexts: sums.busy_contexts + u32::from(is_busy),
                switches: sums.switches + switches,
                most_switches: sums.most_switches.max(switches),
            };
            sums.encode(interval)
        };
        Self::decode(word.update(SeqCst, SeqCst, add), interval)
    }

    /// The sums of an interval, which are complete once the next has begun.
    pub(crate) fn of(words: [u64; 2], interval: u64) -> Self {
        let [even, odd] = words;
        Self::decode(
            if interval.is_multiple_of(2) {
                even
            } else {
                odd
            },
            interval,
        )
    }

    fn encode(self, interval: u64) -> u64 {
        let figures = [self.busy_contexts, self.switches, self.most_switches];
        let append = |word: u64, (figure, width): (u32, u32)| {
            word << width | u64::from(figure.min((1 << width) - 1))
        };
        figures.into_iter().zip(WIDTHS).fold(interval, append)
    }

    fn decode(word: u64, interval: u64) -> Self {
        if word >> FIGURE_BITS != interval << FIGURE_BITS >> FIGURE_BITS {
            return Self::default();
        }
        let mut shift = FIGURE_BITS;
        let [busy_contexts, switches, most_switches] = WIDTHS.map(|width| {
            shift -= width;
            u32::try_from(word >> shift & ((1 << width) - 1)).unwrap_or(0)
        });
        Self {
            busy_contexts,
            switches,
            most_switches,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn contexts_add_up_and_are_forgotten_two_intervals_later() {
        let words = ActivityWords::default();
        let read =
            |interval| Activity::of(words.each_ref().map(|word| word.load(SeqCst)), interval);
        let now = 1 << 40;
        let ranks = [(100, true), (50, false), (100, true)]
            .map(|(switches, is_busy)| Activity::add(&words, now, switches, is_busy).busy_contexts);
        assert_eq!(ranks, [0, 1, 1]);
        Activity::add(&words, now + 1, u32::MAX, true);
        assert_eq!(
            (read(now).contexts_in_hundredths(), read(now).busy_contexts),
            (250, 2)
        );
        assert_eq!(read(now + 1).contexts_in_hundredths(), 100);
        assert_eq!(read(now + 2), Activity::default());
    }

    #[test]
    fn contexts_with_nearly_equal_counts_are_whole_and_a_light_one_is_not() {
        for (counts, expected) in [
            (&[20, 18, 17, 18][..], 400),
            (&[70, 64, 65, 62], 400),
            (&[9, 8], 200),
            (&[20, 2], 110),
            (&[5, 1], 120),
            (&[1], 100),
            (&[0, 0], 0),
        ] {
            let activity = Activity {
                busy_contexts: 0,
                switches: counts.iter().sum(),
                most_switches: *counts.iter().max().unwrap(),
            };
            assert_eq!(activity.contexts_in_hundredths(), expected, "{counts:?}");
        }
    }
}
