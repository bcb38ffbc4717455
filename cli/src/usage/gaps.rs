//! The times for which Prometheus lacks data, so that a report may be too low.

use std::collections::BTreeMap;

use anyhow::Result;

use super::{
    period::{Period, Time},
    prometheus::Prometheus,
};

/// How long data must be missing. It allows for a scrape each minute, and for an agent's restart, over
/// which the counters lose nothing.
const WINDOW: Time = 120;
/// An agent whose last measurement is older than this is not measuring.
const MAX_AGE: Time = 30;
const MAX_STEP: Time = 60;
/// A short period is looked at in this many steps.
const STEPS: Time = 720;

pub struct Gap {
    /// The node that had bookings and gave no figures. None if the operator gave none, so that it is
    /// not known which nodes should have.
    pub node: Option<String>,
    pub period: Period,
}

/// In order of their start.
pub async fn find(prometheus: &Prometheus, period: Period) -> Result<Vec<Gap>> {
    let [total, booked, age] = [
        "tranche_booked_bytes",
        "tranche_node_booked_bytes",
        "tranche_usage_age_seconds",
    ]
    .map(|metric| prometheus.selector(metric, None));
    let query = format!(
        "group by (node) ({booked}) and on (node) {booked} offset {WINDOW}s \
         unless on (node) min_over_time({age}[{WINDOW}s]) < {MAX_AGE} \
         or group(absent_over_time({total}[{WINDOW}s]))"
    );
    let step = (period.seconds() / STEPS).clamp(1, MAX_STEP);
    let mut times = BTreeMap::<_, Vec<Time>>::new();
    for part in period.split([]) {
        for (mut labels, found) in prometheus.times(&query, part, step).await? {
            times
                .entry(labels.remove("node"))
                .or_default()
                .extend(found);
        }
    }
    let mut gaps = Vec::new();
    for (node, times) in times {
        for run in times.chunk_by(|earlier, later| later - earlier <= step) {
            let since = (run[0] - WINDOW - step).max(period.since);
            let until = (run[run.len() - 1] + step).min(period.until);
            let node = node.clone();
            gaps.push(Gap {
                node,
                period: Period { since, until },
            });
        }
    }
    gaps.sort_by_key(|gap| gap.period.since);
    Ok(gaps)
}
