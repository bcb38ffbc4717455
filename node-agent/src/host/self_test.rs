//! Proves, by NVML's figures, that the guard holds a process to its limit under this driver.

use std::{
    io::{BufRead, BufReader},
    path::Path,
    process::{Child, Command, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use tranche_core::Bytes;
use tranche_ledger::{GUARD_FILE, limit::Limit};

use super::{
    driver::{Card, Driver},
    pool_files,
};

/// The subcommand of this binary that takes memory until it is refused or has [`ENOUGH`], prints
/// the card's size as it sees it and what it took, and waits for its input to end.
pub const SUBCOMMAND: &str = "fill";
/// The limit under which that runs.
pub const LIMIT: Bytes = Bytes::gib(1);
/// Enough to be over the limit, with or without a context.
pub const ENOUGH: Bytes = Bytes::mib(1280);
/// What must be free on the card.
pub(crate) const FREE_MEMORY_NEEDED: Bytes = Bytes::gib(2);
/// How far under the limit it may stop.
const MAX_SHORTFALL: Bytes = Bytes::mib(128);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);

/// Runs the test on the one of `cards` with most room, and gives what the process came to hold. `folder` is
/// an empty one for its pool. The driver's libraries are found there first, then as usual.
pub fn run(driver: &Driver, cards: &[Card], guard: &[u8], folder: &Path) -> Result<Bytes> {
    let card = cards
        .iter()
        .max_by_key(|card| card.free)
        .context("there is no card to run the self-test on")?;
    ensure!(
        card.free >= FREE_MEMORY_NEEDED,
        "the self-test needs {FREE_MEMORY_NEEDED} free on a card"
    );
    run_on(driver, card, guard, folder)
}

/// The same, on one card.
pub(crate) fn run_on(driver: &Driver, card: &Card, guard: &[u8], folder: &Path) -> Result<Bytes> {
    let mut child = start_limited(SUBCOMMAND, card, guard, folder)?;
    let answer = first_line(&mut child).unwrap_or_else(|| "the process did not answer".into());
    let processes = driver.processes(card);
    stop(&mut child);

    let [seen, _] = read_answer(&answer)?;
    let held = *processes?
        .get(&child.id())
        .context("NVML does not show the self-test's process on the card")?;
    ensure!(
        held <= LIMIT,
        "under a limit of {LIMIT}, a process took {held}"
    );
    ensure!(
        held >= LIMIT - MAX_SHORTFALL,
        "under a limit of {LIMIT}, a process got only {held}"
    );
    ensure!(
        seen == LIMIT,
        "under a limit of {LIMIT}, a process saw a card of {seen}"
    );
    Ok(held)
}

/// Starts a subcommand of this binary in a new pool of [`LIMIT`], with pipes for its three streams.
pub(super) fn start_limited(
    subcommand: &str,
    card: &Card,
    guard: &[u8],
    folder: &Path,
) -> Result<Child> {
    let limit = Limit::default()
        .with(card.uuid, LIMIT.0)
        .context("cannot make the self-test's limit")?;
    pool_files::create(folder, &limit)?;
    pool_files::write_once(&folder.join(GUARD_FILE), guard, 0o555)?;

    let mut command = command(subcommand, card, folder)?;
    Ok(command.env("LD_PRELOAD", folder.join(GUARD_FILE)).spawn()?)
}

/// The same with no guard, and not yet started.
pub(super) fn command(subcommand: &str, card: &Card, folder: &Path) -> Result<Command> {
    let inherited = std::env::var_os("LD_LIBRARY_PATH");
    let search = [folder.to_owned()]
        .into_iter()
        .chain(inherited.iter().flat_map(std::env::split_paths));
    let mut command = Command::new(std::env::current_exe()?);
    command
        .arg(subcommand)
        .env("LD_LIBRARY_PATH", std::env::join_paths(search)?)
        .env("CUDA_VISIBLE_DEVICES", card.uuid.to_string())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    Ok(command)
}

pub(super) fn stop(child: &mut Child) {
    let _ = child.kill();
    let _ = child.wait();
}

/// The first line that the child prints, if that comes in time.
pub(super) fn first_line(child: &mut Child) -> Option<String> {
    let output = BufReader::new(child.stdout.take()?);
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(output.lines().next()));
    receiver.recv_timeout(ANSWER_TIMEOUT).ok()??.ok()
}

/// The two figures that the subcommand prints.
pub fn read_answer(line: &str) -> Result<[Bytes; 2]> {
    let figures = line
        .split_once(' ')
        .and_then(|(seen, taken)| Some([seen.parse().ok()?, taken.parse().ok()?]));
    figures
        .map(|both| both.map(Bytes))
        .with_context(|| format!("CUDA did not work under the guard: {line}"))
}
