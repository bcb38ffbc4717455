//! Which team each namespace was in at each time.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;

use super::{
    period::{Period, Time},
    prometheus::Prometheus,
};

/// By namespace, and then by when it joined.
#[derive(Default)]
pub struct TeamHistory(HashMap<String, BTreeMap<Time, String>>);

impl TeamHistory {
    pub async fn read(
        prometheus: &Prometheus,
        period: Period,
        namespace: Option<&str>,
    ) -> Result<Self> {
        let selector = prometheus.selector("tranche_namespace_team", namespace);
        let mut history = Self::default();
        for part in period.split([]) {
            // A pod's last figures can come a little after its namespace has gone.
            let seconds = part.seconds() + 600;
            let query = format!(
                "group by (namespace, team, since) (last_over_time({selector}[{seconds}s]))"
            );
            for (mut labels, _) in prometheus.instant(&query, part.until).await? {
                if let [Some(namespace), Some(team), Some(since)] =
                    ["namespace", "team", "since"].map(|key| labels.remove(key))
                    && let Ok(since) = since.parse()
                {
                    history.0.entry(namespace).or_default().insert(since, team);
                }
            }
        }
        Ok(history)
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.0.values().flat_map(BTreeMap::values)
    }

    /// The times at which some namespace moved to another team.
    pub fn changes(&self) -> impl Iterator<Item = Time> {
        self.0.values().flat_map(|teams| {
            let pairs = teams.values().zip(teams.iter().skip(1));
            pairs
                .filter(|(old, (_, new))| old != new)
                .map(|(_, (since, _))| *since)
        })
    }

    /// A namespace is taken to have been in its first known team from the start.
    pub fn team_of(&self, namespace: &str, time: Time) -> String {
        let teams = self.0.get(namespace);
        let known =
            teams.and_then(|teams| teams.range(..=time).next_back().or(teams.first_key_value()));
        known.map_or_else(
            || format!("namespace/{namespace}"),
            |(_, team)| team.clone(),
        )
    }
}
