//! Finds the `ResourceQuota`s that count slices only under the name that new pods do not use.

use k8s_openapi::api::core::v1::ResourceQuota;
use kube::ResourceExt;
use tranche_api::{delivery::Delivery, names::SLICE_RESOURCES};

use super::check::Check;
use crate::{model::objects::namespace_of, terminal::format_names};

pub fn check(quotas: &[ResourceQuota], delivery: Delivery) -> Option<Check> {
    let counts = |quota: &ResourceQuota, resource: &str| {
        let hard = quota.spec.as_ref().and_then(|spec| spec.hard.as_ref());
        hard.is_some_and(|hard| hard.contains_key(&format!("requests.{resource}")))
    };
    let resource = delivery.resource();
    let names: Vec<_> = quotas
        .iter()
        .filter(|quota| SLICE_RESOURCES.iter().any(|either| counts(quota, either)))
        .filter(|quota| !counts(quota, resource))
        .map(|quota| format!("{}/{}", namespace_of(quota), quota.name_any()))
        .collect();
    if names.is_empty() {
        return None;
    }
    let message = format!(
        "with delivery: {delivery}, these ResourceQuotas limit no new pod's GPU memory: {}",
        format_names(&names)
    );
    Some(Check::fail("quota", message).fix(format!("Add requests.{resource} to each.")))
}
