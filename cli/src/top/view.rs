//! What `top` shows. This is also its JSON, so fields may be added and never changed.

use serde::Serialize;
use tranche_api::GrantUse;

#[derive(Default, Serialize)]
pub struct View {
    pub cards: Vec<CardRow>,
    pub pools: Vec<PoolRow>,
    pub waiting: Vec<Waiting>,
    pub quotas: Vec<QuotaRow>,
    pub notes: Vec<String>,
    /// Whether it is of one machine, with no cluster.
    #[serde(skip)]
    pub is_local: bool,
    #[serde(skip)]
    pub names_namespaces: bool,
}

/// Each figure is null where it is not known.
#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    pub limit_bytes: Option<u64>,
    pub used_bytes: Option<u64>,
    /// For a card or a quota, the sum of its pools' peaks.
    pub peak_bytes: Option<u64>,
    pub refusals: Option<u64>,
}

impl Figures {
    /// With the peaks and refusals of these pools.
    pub fn over<'a>(
        limit_bytes: Option<u64>,
        used_bytes: Option<u64>,
        grants: impl Iterator<Item = &'a GrantUse>,
    ) -> Self {
        let add = |(peak, refusals): (u64, u64), it: &GrantUse| {
            (
                peak.saturating_add(it.peak_bytes),
                refusals.saturating_add(it.refusals),
            )
        };
        let (peak, refusals) = grants.fold((0, 0), add);
        Self {
            limit_bytes,
            used_bytes,
            peak_bytes: Some(peak),
            refusals: Some(refusals),
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CardRow {
    pub node: Option<String>,
    pub uuid: String,
    pub model: String,
    pub booked_bytes: u64,
    #[serde(flatten)]
    pub figures: Figures,
    /// Why no pod is placed on it, or why those on it can run short.
    pub problem: Option<String>,
}

/// One pool on one card. On a machine it is a `tranche run`, or a process with no limit.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolRow {
    pub namespace: Option<String>,
    pub name: String,
    pub containers: Vec<String>,
    /// Whether the pod has other pools.
    #[serde(skip)]
    pub is_one_of_several: bool,
    pub node: Option<String>,
    pub card: String,
    #[serde(flatten)]
    pub figures: Figures,
    pub suggested_bytes: Option<u64>,
    /// What is wrong with its limit, its card or its node.
    pub problem: Option<String>,
}

#[derive(Serialize)]
pub struct Waiting {
    pub namespace: String,
    pub name: String,
    pub why: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct QuotaRow {
    pub namespace: String,
    pub name: String,
    pub booked_bytes: Option<u64>,
    pub guaranteed_bytes: Option<u64>,
    pub waiting_pods: i32,
    #[serde(flatten)]
    pub figures: Figures,
}
