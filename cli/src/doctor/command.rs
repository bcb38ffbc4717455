//! The flags of `tranche doctor`, and its exit status.

use std::process::ExitCode;

use anyhow::Result;

use super::{
    check::Report,
    cluster::{self, TestPod},
    local,
};
use crate::cluster::connection::{Connection, LocalMode, Target};

#[derive(clap::Args)]
#[cfg_attr(test, derive(Debug))]
#[command(after_help = "The exit status is 1 if a check fails.")]
pub struct Options {
    /// The node on which to run the test pod [default: any]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Do not run a test pod
    #[arg(long, conflicts_with = "node")]
    no_pod: bool,
    /// Check that `tranche run` works on this machine [default when no cluster is set up]
    #[arg(long)]
    local: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(options: Options) -> Result<ExitCode> {
    let target = if options.local {
        Target::Local(LocalMode::Requested)
    } else {
        options.connection.open_or_local().await?
    };
    let test_pod = if options.no_pod {
        TestPod::Skip
    } else {
        TestPod::Run {
            node: options.node.as_deref(),
        }
    };
    let mut report = Report::default();
    match target {
        Target::Cluster(cluster) => cluster::check(&mut report, cluster, test_pod).await,
        Target::Local(mode) => local::check(&mut report, mode),
    }
    Ok(report.exit_status())
}
