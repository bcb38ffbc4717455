//! Checks that the guard can set a context's time slice, and pause it, under this driver.

use std::{io::Read, path::Path, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use tranche_ledger::compute::{CardTime, ComputeFile, USUAL_SLICE_US, Window};

use super::{
    driver::Card,
    pool_files,
    self_test::{first_line, start_limited},
};

/// The subcommand of this binary that keeps waiting for the card, until one wait lasts for
/// [`LONG_WAIT`] or a few seconds have passed. It prints its longest wait in milliseconds.
pub const SUBCOMMAND: &str = "wait-for-card";
/// Under the test's limit, a context is paused for longer than this in each period.
pub const LONG_WAIT: Duration = Duration::from_millis(60);
const LIMIT_PERCENT: u32 = 10;

/// `folder` is an empty one for the test's pool, as for the self-test of memory limits.
pub fn run(card: &Card, guard: &[u8], folder: &Path) -> Result<()> {
    let mut file = ComputeFile::default();
    file.cards[0] = Some(CardTime {
        slice_us: 2 * USUAL_SLICE_US,
        window: Window::of_limit(0, LIMIT_PERCENT),
        ..CardTime::USUAL
    });
    pool_files::write_compute(folder, &file)?;
    let mut child = start_limited(SUBCOMMAND, card, guard, folder)?;
    let answer = first_line(&mut child);
    let _ = child.kill();
    let _ = child.wait();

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
    let answer = answer.context("the test process did not answer")?;
    let longest = answer.parse().map(Duration::from_millis);
    let longest = longest
        .ok()
        .with_context(|| format!("CUDA did not work under the guard: {answer}"))?;
    ensure!(
        longest >= LONG_WAIT,
        "a process with a compute limit of {LIMIT_PERCENT}% never had to wait for the card"
    );
    Ok(())
}
