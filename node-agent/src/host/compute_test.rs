//! Checks that the guard can pause a context, and change its time slice, under this driver.

use std::{io::Read, ops::Range, path::Path, process::Child, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use tranche_ledger::compute::{CardTime, ComputeFile, MAX_SLICE_US, Window};

use super::{
    driver::Card,
    pool_files,
    self_test::{command, first_line, start_limited, stop},
};

/// The subcommand of this binary that keeps waiting for the card, until one wait lasts for [`LONG_WAIT`] or
/// a few seconds have passed. It prints its longest wait in microseconds, and then keeps the card busy.
pub const SUBCOMMAND: &str = "wait-for-card";
/// The one that waits for the card a few times, and prints the median in microseconds.
pub const NEIGHBOUR_SUBCOMMAND: &str = "time-waits";
/// Under the test's limit, a context is paused for longer than this in each period.
pub const LONG_WAIT: Duration = Duration::from_millis(60);
const LIMIT_PERCENT: u32 = 10;
/// What a neighbour waits for a busy context that has kept the usual slice. With a shorter wait the two did
/// not compete at all, as on a card whose copy engines fill memory, and that says nothing about slices.
const USUAL_WAIT: Range<Duration> = Duration::from_millis(1)..Duration::from_millis(4);

/// `folder` is an empty one for the test's pool, as for the self-test of memory limits.
pub fn run(card: &Card, guard: &[u8], folder: &Path) -> Result<()> {
    write_compute(folder, Window::of_limit(0, LIMIT_PERCENT))?;
    let mut child = start_limited(SUBCOMMAND, card, guard, folder)?;
    let outcome = check_pausing(&mut child).and_then(|()| check_slice(card, folder));
    stop(&mut child);

    let mut errors = String::new();
    if let Some(mut stream) = child.stderr {
        let _ = stream.read_to_string(&mut errors);
    }
    // The guard says what the driver has refused.
    if let Some(line) = errors
        .lines()
        .find_map(|line| line.strip_prefix("tranche: "))
    {
        bail!("{}", line.split(", so ").next().unwrap_or(line));
    }
    outcome
}

fn check_pausing(limited: &mut Child) -> Result<()> {
    ensure!(
        wait_of(limited)? >= LONG_WAIT,
        "a process with a compute limit of {LIMIT_PERCENT}% never had to wait for the card"
    );
    Ok(())
}

/// A driver may accept a new slice, and go on using the old one.
fn check_slice(card: &Card, folder: &Path) -> Result<()> {
    write_compute(folder, Window::ALWAYS)?;
    let mut neighbour = command(NEIGHBOUR_SUBCOMMAND, card, folder)?.spawn()?;
    let wait = wait_of(&mut neighbour);
    stop(&mut neighbour);
    ensure!(
        !USUAL_WAIT.contains(&wait?),
        "the NVIDIA driver accepted a longer time slice, and did not apply it"
    );
    Ok(())
}

fn write_compute(folder: &Path, window: Window) -> Result<()> {
    let mut file = ComputeFile::default();
    file.cards[0] = Some(CardTime {
        slice_us: MAX_SLICE_US,
        window,
        ..CardTime::USUAL
    });
    Ok(pool_files::write_compute(folder, &file)?)
}

fn wait_of(child: &mut Child) -> Result<Duration> {
    let answer = first_line(child).context("the test process did not answer")?;
    let wait = answer.parse().ok().map(Duration::from_micros);
    wait.with_context(|| format!("CUDA did not work under the guard: {answer}"))
}
