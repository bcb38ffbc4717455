//! `tranche run`: a pool for one process tree, with no Kubernetes and no root.

pub mod folder;
mod inherited;
mod plan;
mod watcher;

use std::{
    env,
    ffi::OsString,
    io::ErrorKind,
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, ExitCode},
};

use anyhow::Context;
use tranche_api::request::Allocator;
use tranche_core::{Bytes, Share, jax_fraction};
use tranche_ledger::{GUARD_FILE, JAX_DEFAULT, POD_ROOT, PYTHON_FOLDERS};
use tranche_node_agent::{
    ManagedMemory,
    driver::{Driver, Unsupported},
    python_variables,
};

use self::{folder::PoolFolder, plan::Plan};

/// As `env` and `timeout` have them.
const OUR_FAILURE: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(clap::Args)]
#[command(
    after_help = "The exit status is the command's. It is 125 if the limit cannot be set up, \
    126 if the command cannot be run, and 127 if it is not found."
)]
pub struct Options {
    /// The limit on each card: an amount such as 4Gi, or a fraction of the whole card such as 30%
    /// [default with --allocator: all of it]
    #[arg(
        long,
        short,
        value_name = "SHARE",
        allow_hyphen_values = true,
        required_unless_present = "allocator"
    )]
    memory: Option<Share>,
    /// With `shared`, a Python program's frameworks all draw on one pool; with `native`, each on its own
    #[arg(long, value_name = "shared|native")]
    allocator: Option<Allocator>,
    /// Use only this card: its number in nvidia-smi, or its UUID [default: every card]
    #[arg(long, short, value_name = "N")]
    gpu: Option<String>,
    /// Whether managed (unified) memory counts against the limit. `exempt` also leaves HMM on
    #[arg(long, value_enum, default_value_t)]
    managed_memory: ManagedMemory,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Becomes the command, so that signals, streams and the exit status are its own. It returns only
/// if that fails.
pub fn run(options: &Options) -> ExitCode {
    let prepared = prepare(options).and_then(|(command, folder)| {
        watcher::start(&folder).context("cannot start the process that keeps the pool")?;
        Ok((command, folder))
    });
    let (mut command, _folder) = match prepared {
        Ok(prepared) => prepared,
        Err(error) => {
            eprintln!("tranche: {error:#}");
            return OUR_FAILURE.into();
        }
    };
    let error = inherited::restore_for(&mut command).exec();
    eprintln!("tranche: cannot run {:?}: {error}", command.get_program());
    if error.kind() == ErrorKind::NotFound {
        NOT_FOUND
    } else {
        CANNOT_RUN
    }
    .into()
}

fn prepare(options: &Options) -> anyhow::Result<(Command, PoolFolder)> {
    let visible = env::var("CUDA_VISIBLE_DEVICES").ok();
    let driver = Driver::probe(None)?;
    // In a pod, the node has tested the driver.
    if driver.is_newer_than_known() && !Path::new(POD_ROOT).exists() {
        return Err(Unsupported::UnknownRelease(driver.version).into());
    }
    let memory = options.memory.unwrap_or(Share::WHOLE);
    let mut plan = Plan::new(&driver, memory, options.gpu.as_deref(), visible.as_deref())?;
    plan.limit.managed_exempt = options.managed_memory == ManagedMemory::Exempt;
    for warning in plan.warnings.iter().filter(|_| options.memory.is_some()) {
        eprintln!("tranche: warning: {warning}");
    }
    let folder = PoolFolder::create(&plan.limit)?;

    // Last in the list, because the guard calls the kernel and would skip any `ioctl` after its own.
    let mut preload = env::var_os("LD_PRELOAD").unwrap_or_default();
    if !preload.is_empty() {
        preload.push(":");
    }
    preload.push(folder.path().join(GUARD_FILE));
    let mut command = Command::new(&options.command[0]);
    command
        .args(&options.command[1..])
        .env("LD_PRELOAD", preload);
    let smallest = plan
        .limit
        .cards()
        .iter()
        .map(|(_, bytes)| Bytes(*bytes))
        .min();
    match smallest.and_then(jax_fraction) {
        Some(fraction) => command.env(JAX_DEFAULT, fraction),
        None => command.env_remove(JAX_DEFAULT),
    };
    // Within another share, a command that does not choose has that one's allocator.
    if options.allocator.is_some() || env::var_os(PYTHON_FOLDERS).is_none() {
        let allocator = options.allocator.unwrap_or_default();
        command.envs(python_variables(folder.path(), allocator));
    }
    if let Some(card) = plan.only {
        command.env("CUDA_VISIBLE_DEVICES", card.to_string());
    }
    Ok((command, folder))
}
