//! The administrator's rules: quotas and disruption budgets.

use tranche_core::{Share, selector::CardSelector};

use super::{labels::LabelSelector, object::ObjectKey, pod::PodMeta};

/// The namespaces whose pods a quota counts.
///
/// Code that needs to know them goes through this type, and the cache finds a pod's quotas by it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum QuotaScope {
    /// The namespace of this name.
    Namespace(String),
}

impl QuotaScope {
    fn contains(&self, pod: &PodMeta) -> bool {
        match self {
            Self::Namespace(name) => *name == pod.key.namespace,
        }
    }
}

/// What a quota allows and guarantees. Its fractions are of the cards that it selects.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QuotaSpec {
    /// The namespaces that count.
    pub scope: QuotaScope,
    /// The pods that count, within those.
    pub pods: LabelSelector,
    /// The cards that count.
    pub cards: CardSelector,
    /// The most that the pods may book together.
    pub limit: Option<Share>,
    /// What they can count on.
    pub guaranteed: Option<Share>,
    /// An amount bounds what one pod books in all, and a fraction what it books of each card.
    pub max_per_pod: Option<Share>,
}

impl QuotaSpec {
    pub(crate) fn covers(&self, pod: &PodMeta) -> bool {
        self.scope.contains(pod) && self.pods.matches(&pod.labels)
    }

    /// Whether the same bookings count against both.
    pub(crate) fn counts_the_same_as(&self, other: &Self) -> bool {
        self.scope == other.scope && self.pods == other.pods && self.cards == other.cards
    }
}

/// A `PodDisruptionBudget`.
#[derive(Clone, Debug)]
pub struct PdbSpec {
    /// Its name.
    pub key: ObjectKey,
    /// The pods of its namespace that it protects.
    pub pods: LabelSelector,
    /// How many of them may be evicted now.
    pub disruptions_allowed: usize,
}
