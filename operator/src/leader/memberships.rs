//! Since when each namespace has been in its team, so that a bill can be split when that changes.

use std::collections::HashMap;

use tranche_scheduler::Timestamp;

#[derive(Clone)]
pub struct Membership {
    pub namespace: String,
    pub team: String,
    /// When this leader first reported it.
    pub since: Timestamp,
}

/// By the name of the namespace.
#[derive(Default)]
pub struct Memberships(HashMap<String, Membership>);

impl Memberships {
    /// Takes the name of each namespace and of its team.
    pub fn update(&mut self, teams: Vec<(String, String)>, now: Timestamp) -> Vec<Membership> {
        let mut before = std::mem::take(&mut self.0);
        for (namespace, team) in teams {
            let same = before.remove(&namespace).filter(|old| old.team == team);
            let membership = same.unwrap_or_else(|| Membership {
                namespace: namespace.clone(),
                team,
                since: now,
            });
            self.0.insert(namespace, membership);
        }
        self.0.values().cloned().collect()
    }
}
