//! `tranche top`: who uses what.

mod cluster;
mod local;
mod table;
mod view;

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use console::Term;

use crate::{
    cluster::{Connection, parse_time},
    terminal::{plain, show},
};

const REFRESH: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    #[value(alias = "wide")]
    Table,
    Json,
}

#[derive(clap::Args)]
pub struct Options {
    /// Show the pods and quotas of every namespace
    #[arg(long, short = 'A')]
    all_namespaces: bool,
    /// Keep showing, every 2 s; as JSON, one line each time
    #[arg(long, short)]
    watch: bool,
    /// The form of the output
    #[arg(
        long,
        short,
        value_enum,
        ignore_case = true,
        value_name = "FORMAT",
        default_value = "table"
    )]
    output: Format,
    /// How long a pod must have run before a smaller size is suggested for it
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse_time)]
    suggest_after: Duration,
    /// Show this machine's cards and processes, as when no cluster is set up
    #[arg(long)]
    local: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(options: Options) -> Result<ExitCode> {
    let cluster = if options.local {
        None
    } else {
        options.connection.open().await?
    };
    let look = async || match &cluster {
        Some(cluster) => cluster::look(cluster, &options).await,
        None => local::look(options.local),
    };
    let (mut view, screen) = (look().await?, Term::stdout());
    loop {
        show(&match options.output {
            Format::Json if options.watch => serde_json::to_string(&view)? + "\n",
            Format::Json => serde_json::to_string_pretty(&view)? + "\n",
            Format::Table if !options.watch => table::all(&view),
            Format::Table if screen.is_term() => {
                table::over_the_screen(&table::all(&view), screen.size())
            }
            Format::Table => table::all(&view) + "\n",
        })?;
        if !options.watch {
            return Ok(ExitCode::SUCCESS);
        }
        tokio::time::sleep(REFRESH).await;
        match look().await {
            Ok(newer) => view = newer,
            Err(error) => view.notes = vec![plain(&format!("These figures are old: {error:#}"))],
        }
    }
}
