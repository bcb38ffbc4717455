//! The one binary: `tranche run`, `tranche self-test`, `tranche operator` and `tranche node`.

mod daemon;
mod run;
mod self_test;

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
    /// Check, by the card's own figures, that limits hold with this machine's driver
    SelfTest,
    #[command(hide = true, name = tranche_node_agent::self_test::SUBCOMMAND)]
    Fill,
    /// Run the webhook, the scheduler extender and the quota controller (started by the chart)
    Operator(tranche_operator::Options),
    /// Run the node agent and the device plugin (started by the chart)
    Node(tranche_node_agent::Options),
}

fn main() -> ExitCode {
    match Command::parse() {
        Command::Run(options) => run::run(&options),
        Command::SelfTest => self_test::run(),
        Command::Fill => self_test::fill(),
        Command::Operator(options) => daemon::run(|stop| tranche_operator::run(options, stop)),
        Command::Node(options) => daemon::run(|stop| tranche_node_agent::run(options, GUARD, stop)),
    }
}
