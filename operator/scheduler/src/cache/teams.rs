//! The teams among which waiting pods take turns. A namespace that is in no team is one by itself.

use tranche_core::Bytes;

use super::store::Cache;

const DEFAULT_WEIGHT: u32 = 1;

/// What tells teams apart.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum TeamId<'a> {
    /// The name of its cluster quota.
    Quota(&'a str),
    /// The name of a namespace that is in no team.
    Namespace(&'a str),
}

impl TeamId<'_> {
    /// Its name in metrics. No quota's name has a slash.
    pub fn label(self) -> String {
        match self {
            Self::Quota(name) => name.into(),
            Self::Namespace(name) => format!("namespace/{name}"),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Team<'a> {
    pub id: TeamId<'a>,
    /// What is booked by its pods that stay.
    pub staying: Bytes,
    /// What is guaranteed to the whole team, on any card.
    pub guarantee: Bytes,
    /// Never zero.
    pub weight: u32,
}

impl Cache {
    pub fn team<'a>(&'a self, namespace: &'a str) -> Team<'a> {
        let mut team = Team {
            id: TeamId::Namespace(namespace),
            staying: Bytes::ZERO,
            guarantee: Bytes::ZERO,
            weight: DEFAULT_WEIGHT,
        };
        let Some(info) = self.quotas().namespace(namespace) else {
            return team;
        };
        if let Some(quota) = self.quotas().team_of(info) {
            return Team {
                id: TeamId::Quota(&quota.key.name),
                staying: quota.usage.staying(),
                guarantee: quota.guarantee(self.nodes()),
                weight: quota.spec.weight.unwrap_or(DEFAULT_WEIGHT).max(1),
            };
        }
        team.staying = info.staying;
        for quota in &info.own_quotas {
            if quota.spec.counts_everything() {
                team.guarantee = team.guarantee.max(quota.guarantee(self.nodes()));
                team.weight = team.weight.max(quota.spec.weight.unwrap_or(0));
            }
        }
        team
    }
}
