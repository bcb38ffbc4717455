//! `tranche self-test`, and the hidden subcommands that are the processes which it limits.

use std::{
    iter,
    process::ExitCode,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use cudarc::driver::{DriverError, result, sys};
use tranche_core::Bytes;
use tranche_node_agent::host::{
    compute_test::{self, LONG_WAIT},
    driver::{Card, Driver},
    self_test::{self, ENOUGH, LIMIT},
};

use crate::{libraries::LIBRARIES, temp_dir::create_in_temp_dir, terminal::print};

pub fn run() -> Result<()> {
    let driver = Driver::probe(None)?;
    let outcome = test_limit(&driver, &driver.cards)?;
    let version = &driver.version;
    print(&format!("Limits work with driver {version}: {outcome}.\n"))?;
    Ok(print(&match test_compute(&driver.cards) {
        Ok(()) => "Compute weights and limits work too.\n".into(),
        Err(error) => format!("Compute weights and limits do not work: {error:#}.\n"),
    })?)
}

fn test_compute(cards: &[Card]) -> Result<()> {
    let folder = create_in_temp_dir(|parent| Ok(tempfile::tempdir_in(parent)?))?;
    let card = cards
        .iter()
        .max_by_key(|card| card.free)
        .context("there is no card")?;
    compute_test::run(card, LIBRARIES.guard(), folder.path())
}

/// Has a process take all that it can under a limit. If the limit held, says where it was stopped.
pub fn test_limit(driver: &Driver, cards: &[Card]) -> Result<String> {
    let folder = create_in_temp_dir(|parent| Ok(tempfile::tempdir_in(parent)?))?;
    let held = self_test::run(driver, cards, LIBRARIES.guard(), folder.path())?;
    Ok(format!(
        "a test process with a limit of {LIMIT} was stopped at {held}"
    ))
}

/// Takes GPU memory until it is refused, prints the card's size and what it took, and keeps that
/// memory until its input ends.
pub fn fill() -> ExitCode {
    print_outcome(|| allocate_until_refused().map(|(total, taken)| format!("{total} {}", taken.0)));
    let _ = std::io::stdin().read_line(&mut String::new());
    ExitCode::SUCCESS
}

/// Keeps waiting for the card until one wait is long, prints the longest in microseconds, and then keeps
/// the card busy for a while.
pub fn wait_for_card() -> ExitCode {
    print_outcome(|| {
        let (mut waits, mut longest) = (waits()?, Duration::ZERO);
        let started = Instant::now();
        while longest < LONG_WAIT && started.elapsed() < Duration::from_secs(4) {
            longest = longest.max(waits()?);
        }
        Ok(longest.as_micros().to_string())
    });
    let _ = keep_busy();
    ExitCode::SUCCESS
}

/// Waits for the card a few times, and prints the median in microseconds.
pub fn time_waits() -> ExitCode {
    print_outcome(|| {
        let mut times: Vec<_> = iter::repeat_with(waits()?)
            .take(15)
            .collect::<Result<_, _>>()?;
        times.sort();
        Ok(times[times.len() / 2].as_micros().to_string())
    });
    ExitCode::SUCCESS
}

/// Runs a test that calls CUDA, and prints one line: its result, or why it has none.
fn print_outcome(test: impl FnOnce() -> Result<String, DriverError>) {
    // SAFETY: loading the driver's library runs nothing but its own start-up code.
    match unsafe { sys::is_culib_present() }.then(test) {
        Some(Ok(result)) => println!("{result}"),
        Some(Err(DriverError(error))) => println!("{error:?}"),
        None => println!("libcuda.so.1 was not found"),
    }
}

/// Gives a function that times one wait for the card.
fn waits() -> Result<impl FnMut() -> Result<Duration, DriverError>, DriverError> {
    /// The guard takes charge of a new context, or follows a new compute file, within this time.
    const SETTLING: Duration = Duration::from_millis(700);
    make_context()?;
    // The card itself writes the time of such an event, so it needs a channel that is running.
    let event = result::event::create(sys::CUevent_flags::CU_EVENT_DEFAULT)?;
    thread::sleep(SETTLING);
    Ok(move || {
        // The context must have lost the card to any other that has work.
        thread::sleep(Duration::from_micros(300));
        let before = Instant::now();
        // SAFETY: the event is never destroyed, and the null stream always exists.
        unsafe {
            result::event::record(event, result::stream::null())?;
            result::event::synchronize(event)?;
        }
        Ok(before.elapsed())
    })
}

/// It stops by itself, in case the process that started it has died.
fn keep_busy() -> Result<(), DriverError> {
    const SIZE: usize = 64 << 20;
    let started = Instant::now();
    // SAFETY: the fills stay within the block, and the null stream always exists. The driver's library is
    // looked for first.
    unsafe {
        if !sys::is_culib_present() {
            return Ok(());
        }
        let block = result::malloc_sync(SIZE)?;
        while started.elapsed() < Duration::from_secs(30) {
            for _ in 0..4000 {
                sys::cuMemsetD32Async(block, 0x0102_0304, SIZE / 4, result::stream::null())
                    .result()?;
            }
            result::ctx::synchronize()?;
        }
    }
    Ok(())
}

fn make_context() -> Result<(), DriverError> {
    result::init()?;
    // SAFETY: the device comes from the driver, and its context is never released.
    unsafe { result::ctx::set_current(result::primary_ctx::retain(result::device::get(0)?)?) }
}

/// Returns the card's size as CUDA reports it, and the amount allocated.
fn allocate_until_refused() -> Result<(usize, Bytes), DriverError> {
    const BLOCK: usize = 16 << 20;
    make_context()?;
    let mut taken = Bytes::ZERO;
    // SAFETY: the memory is never read.
    while taken < ENOUGH && unsafe { result::malloc_sync(BLOCK) }.is_ok() {
        taken += Bytes(BLOCK as u64);
    }
    let (_free, total) = result::mem_get_info()?;
    Ok((total, taken))
}
