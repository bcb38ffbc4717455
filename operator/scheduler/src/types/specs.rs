//! The administrator's rules: settings, quotas and disruption budgets.

use tranche_core::{
    Policy, Share, compute::ComputeAllowance, elastic::Oversubscription, selector::CardSelector,
};

use super::{
    labels::LabelSelector,
    object::{ObjectKey, Seconds},
};

/// What holds for the whole cluster.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    /// For pods that name no policy, are not elastic and have no compute annotation.
    pub default_policy: Policy,
    /// An elastic pod is placed, or grows, only within this.
    pub max_oversubscription: Oversubscription,
}

/// The namespaces whose pods a quota counts.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum QuotaScope {
    /// The namespace of this name.
    Namespace(String),
    /// Those whose labels match, together.
    Cluster(LabelSelector),
    /// Each namespace that has no quota of its own and no team, separately.
    Default,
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
    /// The most that the limits of the elastic ones may add up to. Without it, `limit` and `max_per_pod`
    /// cap the limits of each.
    pub elastic_limit: Option<Share>,
    /// An amount bounds what one pod books in all, and a fraction what it books of each card.
    pub max_per_pod: Option<Share>,
    /// What a pod may ask of its cards' time.
    pub compute: ComputeAllowance,
    /// The team's part of the memory that waiting teams borrow.
    pub weight: Option<u32>,
    /// How long a pod within the guarantee waits before disruption budgets stop protecting borrowers.
    pub override_budgets_after: Option<Seconds>,
}

impl QuotaSpec {
    /// Whether it counts all that its namespaces book.
    pub(crate) fn counts_everything(&self) -> bool {
        self.pods.selects_all() && self.cards.selects_all()
    }

    /// Whether it makes a team of the namespaces that it selects.
    pub(crate) fn is_team(&self) -> bool {
        matches!(&self.scope, QuotaScope::Cluster(namespaces) if !namespaces.selects_all())
            && self.counts_everything()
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
