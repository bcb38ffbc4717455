//! Which cards a pod accepts, and which cards a quota counts.

use std::collections::BTreeMap;

use crate::{model, policy::Policy};

/// A pod's say in which cards it gets.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceSelector {
    /// By the product's name.
    pub models: AllowList,
    /// In the form that the driver gives.
    pub uuids: AllowList,
    /// None leaves it to the cluster's default.
    pub policy: Option<Policy>,
    /// A label key. The pod shares no card with another that has the same value for it.
    pub apart: Option<String>,
}

impl DeviceSelector {
    /// Whether cards of this model will do.
    pub fn accepts_model(&self, name: &str) -> bool {
        self.models.accepts(|entry| model::matches(entry, name))
    }

    /// Whether this very card will do, whatever its model.
    pub fn accepts_uuid(&self, uuid: &str) -> bool {
        self.uuids.accepts(|entry| entry == uuid)
    }

    /// Whether some cards may not do.
    pub fn restricts_cards(&self) -> bool {
        !(self.models.is_empty() && self.uuids.is_empty())
    }
}

/// Names to accept and names to refuse. An empty list accepts anything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AllowList {
    /// One of these, if there are any.
    pub wanted: Vec<String>,
    /// None of these.
    pub avoided: Vec<String>,
}

impl AllowList {
    /// Whether it accepts anything.
    pub fn is_empty(&self) -> bool {
        self.wanted.is_empty() && self.avoided.is_empty()
    }

    fn accepts(&self, matches: impl Fn(&String) -> bool) -> bool {
        (self.wanted.is_empty() || self.wanted.iter().any(&matches))
            && !self.avoided.iter().any(matches)
    }
}

/// The cards that a quota counts: its `gpuSelector`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct CardSelector {
    /// The card's node must have all of these labels.
    pub node_labels: BTreeMap<String, String>,
    /// The card must be one of these, if there are any.
    pub models: Vec<String>,
}

impl CardSelector {
    /// Whether every card counts.
    pub fn selects_all(&self) -> bool {
        self.node_labels.is_empty() && self.models.is_empty()
    }

    /// Whether a card counts. What is not known of it is taken to match, so that a card which is
    /// away for a moment leaves no room in a quota.
    pub fn selects(&self, labels: Option<&BTreeMap<String, String>>, name: Option<&str>) -> bool {
        let has_all = |labels: &BTreeMap<_, _>| {
            self.node_labels
                .iter()
                .all(|(key, value)| labels.get(key) == Some(value))
        };
        let is_listed = |name| {
            self.models
                .iter()
                .any(|wanted| model::matches(wanted, name))
        };
        labels.is_none_or(has_all) && (self.models.is_empty() || name.is_none_or(is_listed))
    }
}
