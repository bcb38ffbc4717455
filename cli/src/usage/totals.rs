//! How much each of the agents' counters rose in a period.
//!
//! PromQL's `increase` extrapolates, and leaves out a series' first value, which is all of a short
//! pod's. These counters never fall and say when they started, so their own values are subtracted
//! instead. Periods that follow each other then add up exactly.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;

use super::{
    period::{Period, Time},
    prometheus::{Labels, Prometheus},
    teams::TeamHistory,
};

/// How far before the period a counter's starting value is looked for.
const LOOKBACK: Time = 3600;
/// A counter that started at most this long before the period may have been scraped first within it.
const MAX_FIRST_SCRAPE_DELAY: Time = 300;

/// In byte-seconds, but for the GPU time.
#[derive(Clone, Copy, Default)]
pub struct Amounts {
    pub booked: f64,
    pub used: f64,
    pub burst: f64,
    pub parked: f64,
    pub gpu_seconds: f64,
}

type Field = fn(&mut Amounts) -> &mut f64;

const COUNTERS: [(&str, Field); 5] = [
    ("tranche_gpu_seconds_total", |amounts| {
        &mut amounts.gpu_seconds
    }),
    ("tranche_booked_byte_seconds_total", |amounts| {
        &mut amounts.booked
    }),
    ("tranche_used_byte_seconds_total", |amounts| {
        &mut amounts.used
    }),
    ("tranche_burst_byte_seconds_total", |amounts| {
        &mut amounts.burst
    }),
    ("tranche_parked_byte_seconds_total", |amounts| {
        &mut amounts.parked
    }),
];

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Account {
    pub team: String,
    pub namespace: String,
    pub workload: String,
    pub model: String,
}

pub async fn read(
    prometheus: &Prometheus,
    period: Period,
    namespace: Option<&str>,
    teams: &TeamHistory,
) -> Result<BTreeMap<Account, Amounts>> {
    let parts = period.split(teams.changes());
    let mut totals = BTreeMap::<Account, Amounts>::new();
    for (metric, field) in COUNTERS {
        let selector = prometheus.selector(metric, namespace);
        // The same counter is several series if an agent's pod is replaced, or Prometheus has replicas.
        let extreme = async |which: &str, within: Period| -> Result<HashMap<Labels, f64>> {
            let query = format!(
                "{which} by (node, namespace, workload, model, since) ({which}_over_time({selector}[{}s]))",
                within.seconds()
            );
            Ok(prometheus
                .instant(&query, within.until)
                .await?
                .into_iter()
                .collect())
        };
        let before = Period {
            since: period.since - LOOKBACK,
            until: period.since,
        };
        let mut counted = extreme("max", before).await?;
        for part in &parts {
            let latest = extreme("max", *part).await?;
            // What such a counter had when Prometheus first saw it is from before the period.
            let has_unknown_start = |labels: &Labels| {
                let since = labels
                    .get("since")
                    .and_then(|since| since.parse::<Time>().ok());
                !counted.contains_key(labels) && since < Some(period.since - MAX_FIRST_SCRAPE_DELAY)
            };
            if latest.keys().any(has_unknown_start) {
                let mut first = extreme("min", *part).await?;
                first.retain(|labels, _| has_unknown_start(labels));
                counted.extend(first);
            }
            for (labels, value) in latest {
                let account = account_of(&labels, teams, part.since);
                let counted = counted.entry(labels).or_default();
                if value > *counted {
                    *field(totals.entry(account).or_default()) += value - *counted;
                    *counted = value;
                }
            }
        }
    }
    Ok(totals)
}

fn account_of(labels: &Labels, teams: &TeamHistory, time: Time) -> Account {
    let label = |key: &str| labels.get(key).cloned().unwrap_or_default();
    Account {
        team: teams.team_of(&label("namespace"), time),
        namespace: label("namespace"),
        workload: label("workload"),
        model: label("model"),
    }
}
