//! The one binary, and its subcommands.
//!
//! `top`, `why` and `doctor` work in two steps. They fetch objects through [`cluster`], and then
//! judge them with functions that do no I/O, so their output is tested without a cluster.
//!
//! The modules are listed bottom-up: each group uses only the groups above it.

mod libraries;
mod temp_dir;
mod terminal;

mod model;
mod table;

#[cfg(test)]
mod fixtures;

mod cluster;
mod scheduling;
mod self_test;
mod workstation;

mod daemon;
mod doctor;
mod run;
mod top;
mod usage;
mod why;

mod arguments;

use std::{env, path::Path, process::ExitCode};

use anyhow::Result;
use tranche_node_agent::host::driver::Driver;

use crate::{
    arguments::Command,
    cluster::client::block_on,
    libraries::LIBRARIES,
    terminal::{exit_status, print},
};

fn main() -> ExitCode {
    let command = arguments::parse(env::args_os()).unwrap_or_else(|error| error.exit());
    let succeed = |()| ExitCode::SUCCESS;
    match command {
        Command::Top(options) => exit_status(block_on(top::run(options)).map(succeed)),
        Command::Why(options) => exit_status(block_on(why::run(options)).map(succeed)),
        Command::Usage(options) => exit_status(block_on(usage::run(options)).map(succeed)),
        Command::Doctor(options) => exit_status(block_on(doctor::run(options))),
        Command::Run(options) => run::run(&options),
        Command::Resize(options) => exit_status(run::resize::resize(&options).map(succeed)),
        Command::SelfTest => exit_status(self_test::run().map(succeed)),
        Command::Unpack { folder } => exit_status(libraries::unpack(&folder).map(succeed)),
        Command::Completions { shell } => {
            exit_status(arguments::print_completions(shell).map(succeed))
        }
        Command::ListCards { nvml } => exit_status(list_cards(&nvml).map(succeed)),
        Command::Fill => self_test::fill(),
        Command::WaitForCard => self_test::wait_for_card(),
        Command::TimeWaits => self_test::time_waits(),
        Command::Operator(options) => {
            daemon::run(|shutdown| tranche_operator::run(*options, shutdown))
        }
        Command::Node(options) => {
            daemon::keep_heap_small();
            daemon::run(|shutdown| tranche_node_agent::run(options, LIBRARIES, shutdown))
        }
    }
}

fn list_cards(nvml: &Path) -> Result<()> {
    for card in &Driver::probe(Some(nvml))?.cards {
        print(&format!("{}\n", card.uuid))?;
    }
    Ok(())
}
