//! The one binary, and its subcommands.

mod advice;
mod arguments;
mod cluster;
mod daemon;
mod doctor;
#[cfg(test)]
mod fixtures;
mod nodes;
mod run;
mod self_test;
mod snapshot;
mod terminal;
mod top;
mod why;

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};
use tranche_node_agent::{Libraries, driver::Driver, pool_files};

use crate::{
    cluster::block_on,
    terminal::{finish, show},
};

/// `build.rs` lists them.
const LIBRARIES: Libraries = Libraries(include!(concat!(env!("OUT_DIR"), "/libraries.rs")));

/// Shares the memory of NVIDIA GPUs among pods and processes
#[derive(Parser)]
#[command(name = "tranche", version)]
enum Command {
    /// Show what cards, pods and quotas have, use, and have been refused
    Top(top::Options),
    /// Say why a pod or a workload waits, was refused memory or was evicted, and what would fix it
    Why(why::Options),
    /// Check each part of the installation, try a small pod against its limit, and say what to change
    Doctor(doctor::Options),
    /// Run a command, and all that it starts, under one GPU memory limit
    Run(run::Options),
    /// Check, by the card's own figures, that limits hold with this machine's driver
    SelfTest,
    /// Write the libraries, the C header and the Python package into a new folder
    Unpack {
        /// Where to put them
        folder: PathBuf,
    },
    /// Print a script that completes these commands in a shell
    #[command(
        alias = "completion",
        after_help = "For bash: source <(tranche completions bash)"
    )]
    Completions {
        /// The shell
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    #[command(hide = true, name = tranche_node_agent::LIST_CARDS)]
    ListCards { nvml: PathBuf },
    #[command(hide = true, name = tranche_node_agent::self_test::SUBCOMMAND)]
    Fill,
    /// Run the webhook, the scheduler extender and the quota controller (started by the chart)
    Operator(tranche_operator::Options),
    /// Run the node agent and the device plugin (started by the chart)
    Node(tranche_node_agent::Options),
}

fn main() -> ExitCode {
    match Command::parse_from(arguments::verb_first(
        env::args_os().collect(),
        &Command::command(),
    )) {
        Command::Top(options) => finish(block_on(top::run(options))),
        Command::Why(options) => finish(block_on(why::run(options))),
        Command::Doctor(options) => finish(block_on(doctor::run(options))),
        Command::Completions { shell } => finish(complete(shell)),
        Command::ListCards { nvml } => finish(list_cards(&nvml)),
        Command::Run(options) => run::run(&options),
        Command::SelfTest => finish(self_test::run()),
        Command::Unpack { folder } => finish(unpack(&folder)),
        Command::Fill => self_test::fill(),
        Command::Operator(options) => daemon::run(|stop| tranche_operator::run(options, stop)),
        Command::Node(options) => {
            daemon::stay_small();
            daemon::run(|stop| tranche_node_agent::run(options, LIBRARIES, stop))
        }
    }
}

fn complete(shell: clap_complete::Shell) -> Result<ExitCode> {
    let all = Command::command();
    // The generators would offer hidden commands.
    let shown = all
        .get_subcommands()
        .filter(|command| !command.is_hide_set())
        .cloned();
    let (mut shown, mut script) = (clap::Command::new("tranche").subcommands(shown), Vec::new());
    clap_complete::generate(shell, &mut shown, "tranche", &mut script);
    show(&String::from_utf8(script)?)?;
    Ok(ExitCode::SUCCESS)
}

fn list_cards(nvml: &Path) -> Result<ExitCode> {
    show(
        &Driver::probe(Some(nvml))?
            .cards
            .iter()
            .map(|card| format!("{}\n", card.uuid))
            .collect::<String>(),
    )?;
    Ok(ExitCode::SUCCESS)
}

/// The folder must be new, because a library that is in use must not be written over.
fn unpack(folder: &Path) -> Result<ExitCode> {
    let unpacked =
        fs::create_dir(folder).and_then(|()| LIBRARIES.unpack(folder, pool_files::write_scratch));
    unpacked.with_context(|| format!("cannot unpack into {folder:?}"))?;
    Ok(ExitCode::SUCCESS)
}
