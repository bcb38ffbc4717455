//! A quota's spec in parsed form.

use std::{collections::BTreeMap, time::Duration};

use kube::core::{Selector, SelectorExt};
use tranche_core::{Bytes, Share, compute::ComputeAllowance, excerpt, model, share::BadShare};

use super::{
    bound::Bound,
    cluster::ClusterGpuMemoryQuotaSpec,
    resource::{GpuMemoryQuotaSpec, GpuSelector},
};
use crate::problems::Problems;

/// A [`GpuMemoryQuotaSpec`] whose sizes and selectors have been parsed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rules {
    /// `spec.limit`.
    pub limit: Option<Share>,
    /// `spec.guaranteed`.
    pub guaranteed: Option<Share>,
    /// `spec.elasticLimit`.
    pub elastic_limit: Option<Share>,
    /// `spec.perPod.default`.
    pub default: Option<Share>,
    /// `spec.perPod.max`.
    pub max: Option<Share>,
    /// `spec.compute`.
    pub compute: ComputeAllowance,
    /// `spec.weight`.
    pub weight: Option<u32>,
    /// `spec.overrideDisruptionBudgetsAfter`.
    pub override_budgets_after: Option<Duration>,
    /// `spec.namespaceSelector`, which only a cluster quota has.
    pub namespaces: Option<Selector>,
    /// `spec.podSelector`.
    pub pods: Selector,
    /// `spec.gpuSelector`.
    pub gpus: GpuSelector,
}

impl Rules {
    /// Parses a spec, or reports everything that is wrong with it.
    pub fn read(spec: &GpuMemoryQuotaSpec) -> Result<Self, Problems> {
        let mut problems = Vec::new();
        let mut read_size =
            |field, bound: &Option<Bound>, parse: fn(&str) -> Result<Share, BadShare>| {
                parse(&bound.as_ref()?.text())
                    .inspect_err(|error| problems.push(format!("spec.{field}: {error}")))
                    .ok()
            };
        let per_pod = spec.per_pod.clone().unwrap_or_default();
        let rules = Self {
            limit: read_size("limit", &spec.limit, Share::parse_bound),
            guaranteed: read_size("guaranteed", &spec.guaranteed, Share::parse_bound),
            elastic_limit: read_size("elasticLimit", &spec.elastic_limit, Share::parse_bound),
            default: read_size("perPod.default", &per_pod.default, str::parse),
            max: read_size("perPod.max", &per_pod.max, Share::parse_bound),
            compute: spec.compute.map_or_else(ComputeAllowance::default, |compute| ComputeAllowance {
                max_weight: compute.max_weight.and_then(|weight| weight.try_into().ok()),
                allows_latency: compute.allow_latency == Some(true),
            }),
            weight: spec.weight.map(i32::unsigned_abs),
            override_budgets_after: spec.override_disruption_budgets_after.as_ref().and_then(|text| {
                let problem = || {
                    format!(
                        "spec.overrideDisruptionBudgetsAfter: {:?} is not a length of time; write \
                         one such as 10m or 1h30m",
                        excerpt(text)
                    )
                };
                let parsed = humantime::parse_duration(text.trim());
                parsed.inspect_err(|_| problems.push(problem())).ok()
            }),
            namespaces: None,
            pods: Selector::try_from(spec.pod_selector.clone().unwrap_or_default())
                .inspect_err(|error| problems.push(format!("spec.podSelector: {error}")))
                .unwrap_or_default(),
            gpus: spec.gpu_selector.clone().unwrap_or_default(),
        };
        if problems.is_empty() {
            Ok(rules)
        } else {
            Err(Problems(problems))
        }
    }

    /// The same for a cluster quota.
    pub fn read_cluster(spec: &ClusterGpuMemoryQuotaSpec) -> Result<Self, Problems> {
        let namespaces = Selector::try_from(spec.namespace_selector.clone())
            .map_err(|error| Problems::one(format!("spec.namespaceSelector: {error}")))?;
        Ok(Self {
            namespaces: Some(namespaces),
            ..Self::read(&spec.quota)?
        })
    }

    /// The rules of a quota that cannot be parsed: no pod of its namespace may book anything.
    pub fn closed() -> Self {
        Self {
            limit: Some(Share::Amount(Bytes::ZERO)),
            ..Self::default()
        }
    }

    /// Whether it counts all that its namespaces book.
    pub fn counts_everything(&self) -> bool {
        self.pods.selects_all() && self.gpus.selects_all()
    }

    /// Whether it makes a team of the namespaces that it selects.
    pub fn is_team(&self) -> bool {
        let selects_some = |namespaces: &Selector| !namespaces.selects_all();
        self.namespaces.as_ref().is_some_and(selects_some) && self.counts_everything()
    }

    /// Whether it is a cluster quota that selects a namespace with these labels.
    pub fn selects_namespace(&self, labels: &BTreeMap<String, String>) -> bool {
        let selector = self.namespaces.as_ref();
        selector.is_some_and(|selector| selector.matches(labels))
    }

    /// Whether the quota applies to a pod of its namespace that has these labels.
    pub fn covers(&self, labels: &BTreeMap<String, String>) -> bool {
        self.pods.matches(labels)
    }
}

impl GpuSelector {
    /// Whether every card matches.
    pub fn selects_all(&self) -> bool {
        self.node_labels.is_empty() && self.models.is_empty()
    }

    /// Whether a card matches, given its node's labels and its model.
    ///
    /// Whichever of the two is unknown is taken to match. The bookings on a card that is missing
    /// for a moment therefore still count against the quota.
    pub fn selects(&self, labels: Option<&BTreeMap<String, String>>, model: Option<&str>) -> bool {
        let node_matches = labels.is_none_or(|labels| {
            let mut required = self.node_labels.iter();
            required.all(|(key, value)| labels.get(key) == Some(value))
        });
        let is_listed = |name| {
            self.models
                .iter()
                .any(|wanted| model::matches(wanted, name))
        };
        node_matches && (self.models.is_empty() || model.is_none_or(is_listed))
    }
}
