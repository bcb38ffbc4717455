//! Starting the command, in the environment that limits it.

use std::{
    env,
    ffi::OsStr,
    io::ErrorKind,
    mem,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

use anyhow::{Context, Result};
use tranche_core::{Bytes, compute::Compute, jax_fraction};
use tranche_ledger::{GUARD_FILE, JAX_DEFAULT, PYTHON_FOLDERS};
use tranche_node_agent::host::{driver::Card, python_variables};

use super::{
    admission::{Admission, admit},
    compute,
    folder::{self, PoolFolder},
    fork::close_descriptors_except,
    inherited,
    options::Options,
    parent::{Parent, end_like},
    summary,
    watcher::{self, Holdings},
};
use crate::{terminal::say, workstation::booking::NoRoom};

// The exit statuses are those of `env` and `timeout`.
const TIMED_OUT: u8 = 124;
const SETUP_FAILED: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Becomes the command, so that signals, streams and the exit status are the command's own. It
/// returns only if that fails.
pub fn run(options: &Options) -> ExitCode {
    let program = &options.command[0];
    if options.wait.is_some() && is_missing(program) {
        say(&format!("cannot run {program:?}: there is no such program"));
        return NOT_FOUND.into();
    }
    // The holdings are given up when they are dropped, which happens only if `exec` fails.
    let (mut command, _holdings) = match prepare(options) {
        Ok(prepared) => prepared,
        Err(error) => {
            say(&format!("{error:#}"));
            return match error.downcast_ref() {
                Some(NoRoom::Within(..)) => TIMED_OUT.into(),
                _ => SETUP_FAILED.into(),
            };
        }
    };
    let error = inherited::restore_for(&mut command).exec();
    eprintln!("tranche: cannot run {:?}: {error}", command.get_program());
    match error.kind() {
        ErrorKind::NotFound => NOT_FOUND.into(),
        _ => CANNOT_RUN.into(),
    }
}

/// A misspelt command should fail before a long wait, and not after it.
fn is_missing(program: &OsStr) -> bool {
    if program.as_encoded_bytes().contains(&b'/') {
        return Path::new(program).try_exists().is_ok_and(|exists| !exists);
    }
    let has_it = |folder: PathBuf| folder.join(program).exists();
    env::var_os("PATH").is_some_and(|path| !env::split_paths(&path).any(has_it))
}

fn prepare(options: &Options) -> Result<(Command, Holdings)> {
    folder::check_nesting()?;
    let admission = admit(options)?;
    let asked = Compute {
        weight: options.compute_weight,
        limit_percent: options.compute_limit,
        is_latency: false,
    };
    let (compute_file, sockets) = compute::plan(asked, &admission.cards);
    let folder = PoolFolder::create(&admission.limit, compute_file)?;
    let command = limited_command(options, &admission, folder.path());
    let booking = admission.booking;
    let mut holdings = Holdings {
        booking,
        folder,
        sockets,
    };
    if options.summary
        && let Some(parent) = Parent::fork().context("cannot start the command")?
    {
        return Err(summarise(parent, holdings, &admission.cards));
    }
    watcher::start(&mut holdings)
        .context("cannot start the background process that cleans up after the command")?;
    Ok((command, holdings))
}

/// Waits for the command, prints its summary and ends as it did. It returns only with an error.
fn summarise(parent: Parent, holdings: Holdings, cards: &[Card]) -> anyhow::Error {
    // They are the child's now.
    let holdings = mem::ManuallyDrop::new(holdings);
    let ledger = holdings.folder.ledger();
    let kept = [
        libc::STDERR_FILENO,
        ledger.descriptor(),
        parent.descriptor(),
    ];
    // SAFETY: the holdings are never dropped, and nothing else of this process's has a descriptor.
    unsafe { close_descriptors_except(&kept) };
    match parent.wait() {
        Ok(status) => {
            say(&match ledger.read() {
                Some(usage) => summary::describe(cards, &usage),
                None => "there is no summary, because the job's ledger is damaged".into(),
            });
            end_like(status)
        }
        Err(error) => anyhow::Error::new(error).context("cannot wait for the command"),
    }
}

fn limited_command(options: &Options, admission: &Admission, folder: &Path) -> Command {
    let mut command = Command::new(&options.command[0]);
    command.args(&options.command[1..]);

    // The guard goes last, because it calls the kernel and would skip any later `ioctl` hook.
    let mut preload = env::var_os("LD_PRELOAD").unwrap_or_default();
    if !preload.is_empty() {
        preload.push(":");
    }
    preload.push(folder.join(GUARD_FILE));
    command.env("LD_PRELOAD", preload);

    let limits = admission
        .limit
        .cards()
        .iter()
        .map(|(_, bytes)| Bytes(*bytes));
    match limits.min().and_then(jax_fraction) {
        Some(fraction) => command.env(JAX_DEFAULT, fraction),
        None => command.env_remove(JAX_DEFAULT),
    };
    // Inside another share, a command that chooses no allocator inherits that share's.
    if options.allocator.is_some() || env::var_os(PYTHON_FOLDERS).is_none() {
        command.envs(python_variables(
            folder,
            options.allocator.unwrap_or_default(),
        ));
    }
    if admission.hides_other_cards {
        let uuids: Vec<_> = admission
            .cards
            .iter()
            .map(|card| card.uuid.to_string())
            .collect();
        command.env("CUDA_VISIBLE_DEVICES", uuids.join(","));
    }
    command
}
