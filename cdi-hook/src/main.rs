//! The hook's program. `scripts/dist` links it statically, so that it needs nothing of the node.

use std::{env, io, process::ExitCode};

use tranche_cdi_hook::{Arguments, run};

fn main() -> ExitCode {
    let arguments = Arguments::parse(env::args().skip(1));
    match arguments.and_then(|arguments| run(&arguments, io::stdin())) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("tranche: {error:#}");
            ExitCode::FAILURE
        }
    }
}
