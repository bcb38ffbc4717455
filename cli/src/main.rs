//! The one binary: `tranche run`, `tranche operator` and `tranche node`.

mod daemon;
mod run;

use std::process::ExitCode;

use clap::Parser;

/// The guard's shared library.
const GUARD: &[u8] = include_bytes!(env!("TRANCHE_GUARD"));

/// Shares the memory of NVIDIA GPUs among pods and processes
#[derive(Parser)]
#[command(name = "tranche", version)]
enum Command {
    /// Run a command, and all that it starts, under one GPU memory limit
    Run(run::Options),
    /// Run the webhook, the scheduler extender and the quota controller (started by the chart)
    Operator(tranche_operator::Options),
    /// Run the node agent and the device plugin (started by the chart)
    Node(tranche_node_agent::Options),
}

fn main() -> ExitCode {
    match Command::parse() {
        Command::Run(options) => run::run(&options),
        Command::Operator(options) => daemon::run(|stop| tranche_operator::run(options, stop)),
        Command::Node(options) => daemon::run(|stop| tranche_node_agent::run(options, GUARD, stop)),
    }
}
