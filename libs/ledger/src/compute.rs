//! The compute file, which says how much of each card's time a pool gets. A pool that has none runs as
//! the driver schedules it.
//!
//! ```text
//! tranche-compute 1
//! card 0 divided 5994 83970 16794 23175
//! end
//! ```
//!
//! A line has the card's index in the [limit file](crate::limit), a [`Sharing`], the time slice, and
//! the period, start and length of a [`Window`]. Times are in microseconds. A reader skips the lines,
//! and the further words of a line, that it does not know.

use core::fmt;

use crate::limit::{MAX_CARDS, parse_decimal};

/// A buffer of this size holds any valid compute file.
pub const MAX_SIZE: usize = 2048;
/// The time slice that CUDA gives a context.
pub const USUAL_SLICE_US: u32 = 2048;
/// With shorter slices the card does little but switch between contexts.
pub const MIN_SLICE_US: u32 = 256;
/// The driver allows more, but a neighbour's work can have to wait for a whole slice.
pub const MAX_SLICE_US: u32 = 32_768;
/// So much of each slice goes to switching to the context, by throughput on an H100 and an H200.
const SWITCH_US: u32 = 75;
/// A longer period is taken for damage, since it would hold a program up for so long.
const MAX_PERIOD_US: u32 = 1_000_000;

const FIRST_LINE: &str = "tranche-compute 1\n";
const LAST_LINE: &str = "end\n";

/// The slice with which a context runs for `numerator / denominator` times as long as with `slice_us`.
pub fn scale_slice(slice_us: u32, numerator: u32, denominator: u32) -> u32 {
    let running_us = scale(slice_us.saturating_sub(SWITCH_US), numerator, denominator);
    running_us.saturating_add(SWITCH_US).max(MIN_SLICE_US)
}

fn scale(value: u32, numerator: u32, denominator: u32) -> u32 {
    let scaled = u64::from(value) * u64::from(numerator) / u64::from(denominator.max(1));
    scaled.try_into().unwrap_or(u32::MAX)
}

/// The part of each period of the monotonic clock in which a context may run. Outside it, the context's
/// channels are paused. Every process of a machine has the same clock, so they need not talk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    period_us: u32,
    start_us: u32,
    length_us: u32,
}

impl Window {
    /// The period of a compute limit. Pausing takes up to a millisecond, which must be a small part of it.
    /// NVML samples a card every 200 ms, and must not always meet the same part of the period.
    pub const LIMIT_PERIOD_US: u32 = 83_970;
    /// One that never closes.
    pub const ALWAYS: Self = Self::new(Self::LIMIT_PERIOD_US, 0, Self::LIMIT_PERIOD_US);

    /// It may pass the end of the period, and then goes on in the next. It always opens for a moment.
    pub const fn new(period_us: u32, start_us: u32, length_us: u32) -> Self {
        const fn between_1_and(value: u32, most: u32) -> u32 {
            match value {
                0 => 1,
                _ if value > most => most,
                _ => value,
            }
        }
        let period_us = between_1_and(period_us, MAX_PERIOD_US);
        Self {
            period_us,
            start_us: start_us % period_us,
            length_us: between_1_and(length_us, period_us),
        }
    }

    /// The window of a compute limit, which opens `start_percent` of the way through the period.
    pub fn of_limit(start_percent: u32, limit_percent: u32) -> Self {
        let part = |percent| scale(Self::LIMIT_PERIOD_US, percent, 100);
        Self::new(
            Self::LIMIT_PERIOD_US,
            part(start_percent % 100),
            Self::length_of_limit(Self::LIMIT_PERIOD_US, limit_percent),
        )
    }

    /// For how long a limit lets a context run in each period. That is up to 4 points less than the
    /// limit says, because a card that is limited by its power gains up to 8 points from the pauses.
    pub fn length_of_limit(period_us: u32, limit_percent: u32) -> u32 {
        match limit_percent {
            100.. => period_us,
            percent => scale(period_us, 100 * percent - (8 * percent).min(400), 10_000),
        }
    }

    /// Whether it is open at a time, and for how much longer that holds.
    pub fn at(self, now_us: u64) -> (bool, u64) {
        let [period, start, length] =
            [self.period_us.max(1), self.start_us, self.length_us].map(u64::from);
        let since_start = (now_us % period + period - start) % period;
        match since_start < length {
            true if length == period => (true, u64::MAX),
            true => (true, length - since_start),
            false => (false, period - since_start),
        }
    }

    /// The one of `count` equal parts that has this number, from 0.
    pub fn part(self, number: u32, count: u32) -> Self {
        let length = self.length_us / count.max(1);
        let start = self.start_us.saturating_add(length.saturating_mul(number));
        Self::new(self.period_us, start, length)
    }

    /// A window that takes as much of `outer` as this one takes of its period. Two windows might never
    /// be open at once, so they are combined in this way.
    pub fn within(self, outer: Self) -> Self {
        let part = |time| scale(outer.length_us, time, self.period_us);
        let length = part(self.length_us);
        let start = part(self.start_us).min(outer.length_us - length);
        Self::new(outer.period_us, outer.start_us + start, length)
    }
}

/// How the contexts of a pool share its slice and its window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// Each has the whole of both.
    Whole,
    /// The slice is divided among those that have work.
    Divided,
    /// Each has the whole slice, and the window is divided among the [busy](crate::activity) ones.
    Turns,
}

impl Sharing {
    fn word(self) -> &'static str {
        match self {
            Self::Whole => "whole",
            Self::Divided => "divided",
            Self::Turns => "turns",
        }
    }

    fn parse(word: &[u8]) -> Self {
        [Self::Whole, Self::Turns]
            .into_iter()
            .find(|sharing| sharing.word().as_bytes() == word)
            .unwrap_or(Self::Divided)
    }
}

/// A pool's part of one card's time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CardTime {
    /// What the other two mean for each context.
    pub sharing: Sharing,
    /// For how long it runs each time that the driver comes round to it.
    pub slice_us: u32,
    /// When it may run.
    pub window: Window,
}

impl CardTime {
    /// What the driver gives a pool by itself.
    pub const USUAL: Self = Self {
        sharing: Sharing::Whole,
        slice_us: USUAL_SLICE_US,
        window: Window::ALWAYS,
    };
}

/// The contents of a compute file. Its [`Display`](fmt::Display) form is the file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ComputeFile {
    /// By the card's index.
    pub cards: [Option<CardTime>; MAX_CARDS],
}

impl ComputeFile {
    /// Reads a file, unless it is damaged, cut short or of another version.
    pub fn parse(file: &[u8]) -> Option<Self> {
        let body = file
            .strip_prefix(FIRST_LINE.as_bytes())?
            .strip_suffix(LAST_LINE.as_bytes())?;
        let mut parsed = Self::default();
        for line in body.split(|byte| *byte == b'\n') {
            let mut words = line.split(|byte| *byte == b' ');
            if words.next()? != b"card" {
                continue;
            }
            let card_index = usize::try_from(parse_decimal(words.next()?)?).ok()?;
            let sharing = Sharing::parse(words.next()?);
            let mut time = || u32::try_from(parse_decimal(words.next()?)?).ok();
            *parsed.cards.get_mut(card_index)? = Some(CardTime {
                sharing,
                slice_us: time()?.clamp(MIN_SLICE_US, MAX_PERIOD_US),
                window: Window::new(time()?, time()?, time()?),
            });
        }
        Some(parsed)
    }
}

impl fmt::Display for ComputeFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(FIRST_LINE)?;
        for (index, card) in self.cards.iter().enumerate() {
            let Some(card) = card else { continue };
            let Window {
                period_us,
                start_us,
                length_us,
            } = card.window;
            let (sharing, slice_us) = (card.sharing.word(), card.slice_us);
            writeln!(
                f,
                "card {index} {sharing} {slice_us} {period_us} {start_us} {length_us}"
            )?;
        }
        f.write_str(LAST_LINE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = "tranche-compute 1\ncard 1 turns 256 300000 200000 100000\nend\n";

    fn open_times(window: Window) -> Vec<u64> {
        (0..100).filter(|now| window.at(*now).0).collect()
    }

    #[test]
    fn version_1_is_read_and_written_and_what_a_later_release_adds_is_skipped() {
        let file = ComputeFile::parse(VERSION_1.as_bytes()).unwrap();
        let time = CardTime {
            sharing: Sharing::Turns,
            slice_us: 256,
            window: Window::new(300_000, 200_000, 100_000),
        };
        assert_eq!(file.cards[..2], [None, Some(time)]);
        assert_eq!(file.to_string(), VERSION_1);
        let later = VERSION_1.replace("\nend", " more\nnew line\nend");
        assert_eq!(ComputeFile::parse(later.as_bytes()), Some(file));
        for length in 0..VERSION_1.len() {
            assert_eq!(ComputeFile::parse(&VERSION_1.as_bytes()[..length]), None);
        }
    }

    #[test]
    fn no_file_can_keep_a_context_paused() {
        for times in ["0 0 0 0", "1 4000000000 4000000000 0", "64 100 7 0"] {
            let text = format!("{FIRST_LINE}card 0 turns {times}\n{LAST_LINE}");
            let time = ComputeFile::parse(text.as_bytes()).unwrap().cards[0].unwrap();
            let window = Window::of_limit(99, 1).within(time.window.part(900, 1000));
            let (is_open, lasts) = window.at(12_345);
            assert!(is_open || (lasts <= 1_000_000 && window.at(12_345 + lasts).0));
            assert_eq!(time.slice_us, MIN_SLICE_US);
        }
    }

    #[test]
    fn the_parts_of_a_window_cover_it_once_even_across_the_periods_end() {
        let window = Window::new(100, 90, 30);
        let mut parts: Vec<_> = (0..3).flat_map(|n| open_times(window.part(n, 3))).collect();
        parts.sort_unstable();
        assert_eq!(parts, open_times(window));
        assert_eq!((window.at(195), window.at(220)), ((true, 25), (false, 70)));
    }

    #[test]
    fn a_limit_inside_another_takes_its_part_of_that() {
        let outer = Window::new(100, 80, 40);
        for start in [0, 40, 99] {
            let inner = open_times(Window::of_limit(start, 50).within(outer));
            assert!(inner.len() == 18 && inner.iter().all(|now| outer.at(*now).0));
        }
    }
}
