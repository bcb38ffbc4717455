//! The flags of `tranche run`, and the environment in which it starts the command.

use std::{
    env,
    ffi::OsString,
    io::ErrorKind,
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, ExitCode},
};

use anyhow::{Context, Result};
use tranche_api::request::Allocator;
use tranche_core::{Bytes, Share, jax_fraction};
use tranche_ledger::{GUARD_FILE, JAX_DEFAULT, PYTHON_FOLDERS};
use tranche_node_agent::{
    ManagedMemory,
    host::{
        driver::{Card, Driver},
        python_variables,
    },
};

use super::{folder::PoolFolder, inherited, new_driver, plan::Plan, watcher};

// The exit statuses are those of `env` and `timeout`.
const SETUP_FAILED: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(clap::Args)]
#[command(
    after_help = "The exit status is the command's. It is 125 if the limit cannot be set up, \
    126 if the command cannot be run, and 127 if the command is not found."
)]
pub struct Options {
    /// The limit on each card: an amount such as 4Gi, or a fraction of the card such as 30%
    /// [default with --allocator: the whole card]
    #[arg(
        long,
        short,
        value_name = "SHARE",
        allow_hyphen_values = true,
        required_unless_present = "allocator"
    )]
    memory: Option<Share>,
    /// Whether a Python program's frameworks all use Tranche's allocator (shared), or each uses its
    /// own (native)
    #[arg(long, value_name = "shared|native")]
    allocator: Option<Allocator>,
    /// Use only this card: its number in nvidia-smi, or its UUID [default: every card]
    #[arg(long, short, value_name = "N")]
    gpu: Option<String>,
    /// Whether CUDA managed (unified) memory counts against the limit; `exempt` also leaves
    /// heterogeneous memory management (HMM) enabled
    #[arg(long, value_enum, default_value_t)]
    managed_memory: ManagedMemory,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Becomes the command, so that signals, streams and the exit status are the command's own. It
/// returns only if that fails.
pub fn run(options: &Options) -> ExitCode {
    // The folder is removed when it is dropped, which happens only if `exec` fails.
    let (mut command, _folder) = match prepare(options) {
        Ok(prepared) => prepared,
        Err(error) => {
            eprintln!("tranche: {error:#}");
            return SETUP_FAILED.into();
        }
    };
    let error = inherited::restore_for(&mut command).exec();
    eprintln!("tranche: cannot run {:?}: {error}", command.get_program());
    match error.kind() {
        ErrorKind::NotFound => NOT_FOUND.into(),
        _ => CANNOT_RUN.into(),
    }
}

fn prepare(options: &Options) -> Result<(Command, PoolFolder)> {
    let plan = plan(options)?;
    if options.memory.is_some() {
        for warning in &plan.warnings {
            eprintln!("tranche: warning: {warning}");
        }
    }
    let folder = PoolFolder::create(&plan.limit)?;
    let command = limited_command(options, &plan, folder.path());
    watcher::start(&folder)
        .context("cannot start the background process that cleans up after the command")?;
    Ok((command, folder))
}

fn plan(options: &Options) -> Result<Plan> {
    let visible_devices = env::var("CUDA_VISIBLE_DEVICES").ok();
    let driver = Driver::probe(None)?;
    let share = options.memory.unwrap_or(Share::WHOLE);
    let mut plan = Plan::new(
        &driver,
        share,
        options.gpu.as_deref(),
        visible_devices.as_deref(),
    )?;
    let is_chosen = |card: &&Card| plan.only_card.is_none_or(|uuid| uuid == card.uuid);
    let cards: Vec<_> = driver.cards.iter().filter(is_chosen).cloned().collect();
    new_driver::check(&driver, &cards)?;
    plan.limit.managed_exempt = options.managed_memory == ManagedMemory::Exempt;
    Ok(plan)
}

fn limited_command(options: &Options, plan: &Plan, folder: &Path) -> Command {
    let mut command = Command::new(&options.command[0]);
    command.args(&options.command[1..]);

    // The guard goes last, because it calls the kernel and would skip any later `ioctl` hook.
    let mut preload = env::var_os("LD_PRELOAD").unwrap_or_default();
    if !preload.is_empty() {
        preload.push(":");
    }
    preload.push(folder.join(GUARD_FILE));
    command.env("LD_PRELOAD", preload);

    let limits = plan.limit.cards().iter().map(|(_, bytes)| Bytes(*bytes));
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
    if let Some(uuid) = plan.only_card {
        command.env("CUDA_VISIBLE_DEVICES", uuid.to_string());
    }
    command
}
