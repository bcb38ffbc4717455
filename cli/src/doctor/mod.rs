//! `tranche doctor`: tries each part, and says what to change.

mod check;
mod cluster;
mod local;
mod nodes;
mod objects;
mod release;
mod scheduler;
mod test_pod;
#[cfg(test)]
mod tests;

use std::process::ExitCode;

use anyhow::Result;

use self::check::{Check, Level, Report};
use crate::cluster::Connection;

#[derive(clap::Args)]
#[command(after_help = "The exit status is 1 if a check fails.")]
pub struct Options {
    /// The node on which to run the trial pod [default: any]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Run no trial pod
    #[arg(long, conflicts_with = "node")]
    no_pod: bool,
    /// Check this machine for `tranche run`, as when no cluster is set up
    #[arg(long)]
    local: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(options: Options) -> Result<ExitCode> {
    let mut report = Report::default();
    match if options.local {
        None
    } else {
        options.connection.open().await?
    } {
        Some(cluster) => cluster::check(&mut report, cluster, &options).await,
        None => local::check(&mut report, options.local),
    }
    Ok(if report.has_failed {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}
