//! The flags of `tranche usage`, and its steps.

use std::{collections::BTreeSet, env};

use anyhow::{Result, bail, ensure};
use k8s_openapi::jiff::Timestamp;

use super::{
    gaps, output,
    period::{Period, format_time},
    prices::Price,
    prometheus::Prometheus,
    report::{Grouping, Report},
    teams::TeamHistory,
    totals,
};
use crate::{
    cluster::client::checked_name,
    terminal::{format_names, print},
};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Csv,
    Json,
}

#[derive(clap::Args)]
#[command(
    after_help = "Dates and times with no zone are in UTC. TRANCHE_PROMETHEUS_TOKEN gives a bearer token."
)]
pub struct Options {
    /// The address of the Prometheus that scrapes Tranche, such as http://localhost:9090
    #[arg(
        long,
        env = "TRANCHE_PROMETHEUS",
        hide_env_values = true,
        value_name = "URL"
    )]
    prometheus: String,
    /// The start of the period: a date, a time, or a time ago such as 7d
    #[arg(
        long,
        value_name = "TIME",
        default_value = "24h",
        allow_hyphen_values = true
    )]
    since: String,
    /// Its end. A date means the start of that day
    #[arg(
        long,
        value_name = "TIME",
        default_value = "now",
        allow_hyphen_values = true
    )]
    until: String,
    /// What each row is for
    #[arg(
        long,
        value_enum,
        ignore_case = true,
        value_name = "WHAT",
        default_value = "team"
    )]
    by: Grouping,
    /// The price of one GiB for one hour, on any card or on one model; may be repeated
    #[arg(long, value_name = "[MODEL=]PRICE")]
    price: Vec<Price>,
    /// Count only this namespace
    #[arg(long, short)]
    namespace: Option<String>,
    /// Count only this team
    #[arg(long)]
    team: Option<String>,
    /// Count only the series with this label, as when one Prometheus has several clusters; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_label)]
    label: Vec<(String, String)>,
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
}

fn parse_label(text: &str) -> Result<(String, String), &'static str> {
    let is_name = |key: &str| {
        key.starts_with(|first: char| !first.is_ascii_digit())
            && key
                .chars()
                .all(|character| character.is_ascii_alphanumeric() || character == '_')
    };
    match text.split_once('=') {
        Some((key, value)) if is_name(key.trim()) => Ok((key.trim().into(), value.trim().into())),
        _ => Err("write a label and its value, such as cluster=prod"),
    }
}

pub async fn run(options: Options) -> Result<()> {
    let period = Period::parse(&options.since, &options.until, Timestamp::now().as_second())?;
    let namespace = options
        .namespace
        .map(|name| checked_name(name.trim()))
        .transpose()?;
    let namespace = namespace.as_deref();
    let token = env::var("TRANCHE_PROMETHEUS_TOKEN")
        .ok()
        .filter(|token| !token.is_empty());
    let prometheus = Prometheus::new(&options.prometheus, token, options.label)?;

    let teams = if options.by == Grouping::Team || options.team.is_some() {
        TeamHistory::read(&prometheus, period, namespace).await?
    } else {
        TeamHistory::default()
    };
    let (mut totals, gaps) = tokio::try_join!(
        totals::read(&prometheus, period, namespace, &teams),
        gaps::find(&prometheus, period),
    )?;
    ensure!(
        !totals.is_empty()
            || !gaps
                .iter()
                .any(|gap| gap.node.is_none() && gap.period == period),
        "{} has none of Tranche's metrics from {} to {}; check that it scrapes Tranche, and keeps data that long",
        prometheus.address,
        format_time(period.since),
        format_time(period.until)
    );
    if let Some(team) = options.team.map(|team| team.trim().to_lowercase()) {
        // A misspelt team must not get a bill of zero.
        let known: BTreeSet<_> = teams
            .names()
            .chain(totals.keys().map(|account| &account.team))
            .cloned()
            .collect();
        if !known.contains(&team) {
            let mut names = Vec::from_iter(known);
            names.sort_by_key(|name| strsim::damerau_levenshtein(name, &team));
            bail!(
                "there was no team {team:?} in that period; there were {}",
                format_names(&names)
            );
        }
        totals.retain(|account, _| account.team == team);
    }

    let report = Report::new(period, options.by, totals, &options.price, gaps)?;
    print(&match options.output {
        Format::Table => output::as_table(&report),
        Format::Csv => output::as_csv(&report)?,
        Format::Json => serde_json::to_string_pretty(&report)? + "\n",
    })?;
    eprint!("{}", output::describe_gaps(&report.gaps));
    Ok(())
}
