//! The driver's scheduling of this process's compute channels. All of its contexts are treated as one.
//!
//! A card's faults can be `no-slices` and `no-pausing`, which refuse those controls. With the first
//! card's fault `usual-slices`, each wait is as long as beside a busy context that has CUDA's own slice.

use std::{
    sync::LazyLock,
    sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst},
    thread,
    time::Duration,
};

use crate::{cards, raw::Raw};

static SLICE_US: AtomicU64 = AtomicU64::new(2048);
static IS_DISABLED: AtomicBool = AtomicBool::new(false);
/// A context whose channels are only kept from being scheduled runs on until it is preempted.
static IS_PAUSED: AtomicBool = AtomicBool::new(false);
static HAS_USUAL_SLICES: LazyLock<bool> =
    LazyLock::new(|| cards::faults(0).iter().any(|line| line == "usual-slices"));
static SWITCHES: AtomicU32 = AtomicU32::new(0);

/// Answers a control, unless it is another one or is refused.
pub fn control(card: u32, command: u32, size: u32, parameters: Raw) -> Option<()> {
    let has = |fault: &str| cards::faults(card).iter().any(|line| line == fault);
    match (command, size) {
        (0xA06C_0103, 8) if !has("no-slices") => SLICE_US.store(parameters.get(0), SeqCst),
        (0xA06C_0104, 8) => parameters.set(0, SLICE_US.load(SeqCst)),
        (0xA06C_0105, 8) => IS_PAUSED.store(IS_DISABLED.load(SeqCst), SeqCst),
        (0x2080_110B, 536) if !has("no-pausing") => {
            let [disable, only_scheduling] = [0, 8].map(|offset| parameters.get::<u8>(offset) != 0);
            IS_DISABLED.store(disable, SeqCst);
            IS_PAUSED.store(disable && !only_scheduling, SeqCst);
        }
        (0x2080_1215, 32) => {
            for offset in [8, 12, 24] {
                parameters.set(offset, SWITCHES.load(SeqCst));
            }
        }
        _ => return None,
    }
    Some(())
}

/// Each wait for the card counts as a switch to the context that ends in a preemption.
pub fn wait_until_running() {
    while IS_PAUSED.load(SeqCst) {
        thread::sleep(Duration::from_micros(100));
    }
    if *HAS_USUAL_SLICES {
        thread::sleep(Duration::from_micros(2048));
    }
    SWITCHES.fetch_add(1, SeqCst);
}

/// For tests. No real library has this function.
#[unsafe(no_mangle)]
pub extern "C" fn simulated_time_slice() -> u64 {
    SLICE_US.load(SeqCst)
}
