//! How busy NVML says that a card is, and with which processes.
//!
//! A card works for as many percent of the time as a line such as `busy 80` among its faults says. Its
//! processes share that evenly. With a line `samples PID 3`, that one has three times as much as each other.
//!
//! The driver keeps its latest samples for any reader. Here, time passes only when the card's utilisation is
//! read: the card is taken to have changed halfway between two readings.

use std::{collections::BTreeMap, sync::Mutex};

use crate::{cards, driver};

/// With a reading every 2 s, these go back about as far as the driver's do.
const KEPT_SAMPLES: usize = 14;

/// Each process's percentage of the time, by its ID.
type Sample = BTreeMap<i32, u32>;

/// Every sample, by the card's number. The first has the timestamp 1.
static SAMPLES: Mutex<BTreeMap<u32, Vec<Sample>>> = Mutex::new(BTreeMap::new());

/// The card's percentage.
pub fn read(card: u32) -> u32 {
    let faults = cards::faults(card);
    let figure = |start: &str| {
        let mut figures = faults.iter().filter_map(|line| line.strip_prefix(start));
        figures.find_map(|figure| figure.parse::<u32>().ok())
    };
    let percent = figure("busy ").unwrap_or(0);
    let mut now: Sample = driver::holders(card)
        .into_iter()
        .map(|(pid, _)| (pid, figure(&format!("samples {pid} ")).unwrap_or(1)))
        .collect();
    let parts: u32 = now.values().sum();
    for part in now.values_mut() {
        *part = percent * *part / parts.max(1);
    }
    let mut cards = SAMPLES.lock().unwrap();
    let samples = cards.entry(card).or_default();
    samples.extend([samples.last().cloned().unwrap_or_default(), now]);
    percent
}

/// The last timestamp, and the mean of the samples after `since` for each process that is in them.
pub fn by_process(card: u32, since: u64) -> (u64, Sample) {
    let mut cards = SAMPLES.lock().unwrap();
    let samples = cards.entry(card).or_default();
    let oldest = samples.len().saturating_sub(KEPT_SAMPLES);
    let newer = &samples[oldest.max(since.try_into().unwrap())..];
    let mut means = Sample::new();
    for (pid, percent) in newer.iter().flatten() {
        *means.entry(*pid).or_default() += percent;
    }
    for sum in means.values_mut() {
        *sum /= u32::try_from(newer.len()).unwrap();
    }
    means.retain(|_, mean| *mean > 0);
    (samples.len().try_into().unwrap(), means)
}
