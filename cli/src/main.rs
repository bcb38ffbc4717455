//! The one binary, and its subcommands.

mod daemon;
mod run;
mod self_test;

use std::{
    fs,
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::Parser;
use tranche_node_agent::{Libraries, pool_files};

/// `build.rs` lists them.
const LIBRARIES: Libraries = Libraries(include!(concat!(env!("OUT_DIR"), "/libraries.rs")));

/// Shares the memory of NVIDIA GPUs among pods and processes
#[derive(Parser)]
#[command(name = "tranche", version)]
enum Command {
    /// Run a command, and all that it starts, under one GPU memory limit
    Run(run::Options),
    /// Check, by the card's own figures, that limits hold with this machine's driver
    SelfTest,
    /// Write the libraries, the C header and the Python package into a new folder
    Unpack {
        /// Where to put them
        folder: PathBuf,
    },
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
        Command::Unpack { folder } => unpack(&folder),
        Command::Fill => self_test::fill(),
        Command::Operator(options) => daemon::run(|stop| tranche_operator::run(options, stop)),
        Command::Node(options) => {
            daemon::run(|stop| tranche_node_agent::run(options, LIBRARIES, stop))
        }
    }
}

/// The folder must be new, because a library that is in use must not be written over.
fn unpack(folder: &Path) -> ExitCode {
    match fs::create_dir(folder).and_then(|()| LIBRARIES.unpack(folder, pool_files::write_scratch))
    {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("tranche: cannot unpack into {folder:?}: {error}");
            ExitCode::FAILURE
        }
    }
}
