//! What a quota's spec means.

use std::collections::BTreeMap;

use kube::core::{Selector, SelectorExt};
use tranche_core::{Bytes, Share, model, share::BadShare};

use crate::{Bound, GpuMemoryQuotaSpec, GpuSelector, request::Problems};

/// A quota, read. The fields are those of [`GpuMemoryQuotaSpec`].
#[derive(Clone, Debug, Default, PartialEq)]
#[allow(missing_docs, reason = "the spec describes them")]
pub struct Rules {
    pub limit: Option<Share>,
    pub guaranteed: Option<Share>,
    pub default: Option<Share>,
    pub max: Option<Share>,
    pub pods: Selector,
    pub gpus: GpuSelector,
}

impl Rules {
    /// Reads a spec, or says all that is wrong with it.
    pub fn read(spec: &GpuMemoryQuotaSpec) -> Result<Self, Problems> {
        let mut problems = Vec::new();
        let mut read =
            |field, bound: &Option<Bound>, parse: fn(&str) -> Result<Share, BadShare>| {
                let share = parse(&bound.as_ref()?.text());
                share
                    .map_err(|error| problems.push(format!("spec.{field}: {error}")))
                    .ok()
            };
        let per_pod = spec.per_pod.clone().unwrap_or_default();
        let limit = read("limit", &spec.limit, Share::parse_bound);
        let guaranteed = read("guaranteed", &spec.guaranteed, Share::parse_bound);
        let default = read("perPod.default", &per_pod.default, str::parse);
        let max = read("perPod.max", &per_pod.max, Share::parse_bound);
        let pods = Selector::try_from(spec.pod_selector.clone().unwrap_or_default());
        let pods = pods.map_err(|error| problems.push(format!("spec.podSelector: {error}")));
        let gpus = spec.gpu_selector.clone().unwrap_or_default();
        match pods {
            Ok(pods) if problems.is_empty() => Ok(Self {
                limit,
                guaranteed,
                default,
                max,
                pods,
                gpus,
            }),
            _ => Err(Problems(problems)),
        }
    }

    /// What stands for a quota that cannot be read: it allows its namespace nothing.
    pub fn closed() -> Self {
        Self {
            limit: Some(Share::Amount(Bytes::ZERO)),
            ..Self::default()
        }
    }

    /// Whether a pod of the quota's namespace with these labels counts.
    pub fn covers(&self, labels: &BTreeMap<String, String>) -> bool {
        self.pods.matches(labels)
    }
}

impl GpuSelector {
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
