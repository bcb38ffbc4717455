//! Labels, and Kubernetes' label selectors.

use std::collections::{BTreeMap, BTreeSet};

/// An object's labels.
pub type Labels = BTreeMap<String, String>;

/// Selects the objects that meet all of its requirements.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct LabelSelector(pub Vec<LabelRequirement>);

/// One of a selector's `matchExpressions`. Each variant starts with the label's key.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum LabelRequirement {
    /// The label has one of these values.
    In(String, BTreeSet<String>),
    /// The label is absent, or has none of these values.
    NotIn(String, BTreeSet<String>),
    /// The label is present.
    Exists(String),
    /// The label is absent.
    DoesNotExist(String),
}

impl LabelSelector {
    /// Whether it selects an object with these labels.
    pub fn matches(&self, labels: &Labels) -> bool {
        let is_in = |key, values: &BTreeSet<String>| {
            labels.get(key).is_some_and(|value| values.contains(value))
        };
        self.0.iter().all(|requirement| match requirement {
            LabelRequirement::In(key, values) => is_in(key, values),
            LabelRequirement::NotIn(key, values) => !is_in(key, values),
            LabelRequirement::Exists(key) => labels.contains_key(key),
            LabelRequirement::DoesNotExist(key) => !labels.contains_key(key),
        })
    }

    /// Whether it has no requirements.
    pub fn selects_all(&self) -> bool {
        self.0.is_empty()
    }
}
