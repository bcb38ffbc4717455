//! The flags of `tranche top`, its fetching, and its refresh loop.

use std::time::Duration;

use anyhow::{Result, bail};
use console::Term;
use k8s_openapi::jiff::Timestamp;
use tranche_api::has_ended;

use super::{cluster::cluster_view, local::local_view, table, view::View};
use crate::{
    cluster::{
        client::{Cluster, NOT_FOUND, if_visible, status_code},
        connection::{Connection, LocalMode, Target, parse_duration},
        fetch,
    },
    model::snapshot::{Scope, Snapshot},
    terminal::{print, sanitize},
};

const REFRESH_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Format {
    #[value(alias = "wide")]
    Table,
    Json,
}

#[derive(clap::Args)]
#[cfg_attr(test, derive(Debug))]
pub struct Options {
    /// Show the pods and quotas of every namespace
    #[arg(long, short = 'A')]
    all_namespaces: bool,
    /// Refresh every 2 seconds; with -o json, print one line each time
    #[arg(long, short)]
    watch: bool,
    /// The output format
    #[arg(
        long,
        short,
        value_enum,
        ignore_case = true,
        value_name = "FORMAT",
        default_value = "table"
    )]
    output: Format,
    /// How long a pod must have been ready before a smaller share is suggested for it
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse_duration)]
    suggest_after: Duration,
    /// Show this machine's cards and processes [default when no cluster is set up]
    #[arg(long)]
    local: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(options: Options) -> Result<()> {
    let target = if options.local {
        Target::Local(LocalMode::Requested)
    } else {
        options.connection.open_or_local().await?
    };
    let fetch_view = async || match &target {
        Target::Cluster(cluster) => fetch_cluster_view(cluster, &options).await,
        Target::Local(mode) => local_view(*mode),
    };
    let screen = Term::stdout();
    let mut view = fetch_view().await?;
    loop {
        print(&match options.output {
            Format::Json if options.watch => serde_json::to_string(&view)? + "\n",
            Format::Json => serde_json::to_string_pretty(&view)? + "\n",
            Format::Table if !options.watch => table::render(&view),
            Format::Table if screen.is_term() => {
                table::redraw_screen(&table::render(&view), screen.size())
            }
            Format::Table => table::render(&view) + "\n",
        })?;
        if !options.watch {
            return Ok(());
        }
        tokio::time::sleep(REFRESH_INTERVAL).await;
        match fetch_view().await {
            Ok(newer) => view = newer,
            Err(error) => {
                let note = format!("These figures could not be refreshed: {error:#}");
                view.notes = vec![sanitize(&note)];
            }
        }
    }
}

async fn fetch_cluster_view(cluster: &Cluster, options: &Options) -> Result<View> {
    let scope = if options.all_namespaces {
        Scope::AllNamespaces
    } else {
        Scope::OneNamespace
    };
    let (nodes, pods, quotas, available) = tokio::join!(
        fetch::nodes(cluster, None),
        fetch::all_pods_with_share(cluster, scope),
        fetch::quotas(cluster, scope),
        fetch::available_cards(cluster),
    );
    if let Err(error) = &nodes
        && status_code(error) == Some(NOT_FOUND)
    {
        bail!(
            "Tranche is not installed at {}, or its GpuNode CRD was deleted. Run `tranche doctor` \
             to find out which, or add --local to see this machine's cards",
            cluster.address
        );
    }
    let (finished, pods) = pods?.into_iter().partition(has_ended);
    let snapshot = Snapshot {
        pods,
        finished,
        available: available?,
        nodes: if_visible(nodes)?,
        quotas: quotas?,
        scope,
        ..Snapshot::default()
    };
    let ready_before = Timestamp::now()
        .checked_sub(options.suggest_after)
        .unwrap_or(Timestamp::MIN);
    Ok(cluster_view(&snapshot, &cluster.namespace, ready_before))
}
