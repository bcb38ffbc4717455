//! The order in which waiting teams get free memory.
//!
//! The team that has borrowed least for its weight is first. That cannot separate teams whose pods
//! are too large for each team to have one running, so ties are broken by start-time fair queueing:
//! each team has a clock, which advances by what the team is given, divided by its weight.

use rustc_hash::FxHashMap;
use tranche_core::Bytes;

use crate::{
    cache::teams::{Team, TeamId},
    types::object::{Seconds, Timestamp},
};

/// A team's wait ends when it has had no queued pod for this long.
const WAIT_TIMEOUT: Seconds = 60;

/// Lower is sooner.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Standing {
    borrowed_per_weight: u64,
    clock: u64,
}

/// A time during which a team has always had some pod queued, if not the same one.
struct Wait {
    since: Timestamp,
    last_seen: Timestamp,
}

#[derive(Default)]
pub struct Turns {
    /// The clocks that are ahead of `least`, of teams with a quota and of single namespaces.
    quotas: FxHashMap<String, u64>,
    namespaces: FxHashMap<String, u64>,
    /// The clock of the last team to be served, before that. A team saves up nothing while idle.
    least: u64,
    /// By the team's label.
    waits: FxHashMap<String, Wait>,
    /// That of the waiting team whose turn is last.
    last_standing: Standing,
}

impl Turns {
    /// Where a team would stand once it had been given `more`.
    pub fn standing(&self, team: &Team, more: Bytes) -> Standing {
        let borrowed = team.staying + more - team.guarantee;
        Standing {
            borrowed_per_weight: borrowed.0 / u64::from(team.weight),
            clock: self.clock(team.id).saturating_add(ticks(team, more)),
        }
    }

    /// Records that a waiting pod of a team has been given this much.
    pub fn record(&mut self, team: &Team, size: Bytes) {
        let least = self.clock(team.id);
        self.least = least;
        for clocks in [&mut self.quotas, &mut self.namespaces] {
            clocks.retain(|_, clock| *clock > least);
        }
        let clock = least.saturating_add(ticks(team, size));
        match team.id {
            TeamId::Quota(name) => self.quotas.insert(name.into(), clock),
            TeamId::Namespace(name) => self.namespaces.insert(name.into(), clock),
        };
    }

    /// Records the label and the standing of each team that has pods queued.
    pub fn record_waiting(&mut self, teams: Vec<(String, Standing)>, now: Timestamp) {
        let standings = teams.iter().map(|(_, standing)| *standing);
        self.last_standing = standings.max().unwrap_or_default();
        self.waits
            .retain(|_, wait| now - wait.last_seen < WAIT_TIMEOUT);
        for (label, _) in teams {
            let new = Wait {
                since: now,
                last_seen: now,
            };
            self.waits.entry(label).or_insert(new).last_seen = now;
        }
    }

    /// Since when a team has waited, if it would stand ahead of another that waits even with `more`.
    pub fn owed_since(&self, team: &Team, more: Bytes) -> Option<Timestamp> {
        let wait = self.waits.get(&team.id.label())?;
        (self.standing(team, more) < self.last_standing).then_some(wait.since)
    }

    fn clock(&self, team: TeamId) -> u64 {
        let clock = match team {
            TeamId::Quota(name) => self.quotas.get(name),
            TeamId::Namespace(name) => self.namespaces.get(name),
        };
        clock.copied().unwrap_or(self.least)
    }
}

/// A clock counts KiB, so that it neither overflows nor rounds a share down to nothing.
fn ticks(team: &Team, size: Bytes) -> u64 {
    (size.0 >> 10) / u64::from(team.weight)
}
