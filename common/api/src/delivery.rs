//! How the kubelet is made to call the agent for a container: by slices, or by a claim.

use std::{collections::BTreeMap, fmt, str::FromStr};

use k8s_openapi::api::core::v1::{Pod, PodResourceClaim};

use crate::{
    containers,
    names::{CLAIM_TEMPLATE, CLAIMED_SLICES, SLICES},
};

/// The chart value `delivery`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Delivery {
    /// The container asks for slices, which the agent offers as a device plugin.
    #[default]
    DevicePlugin,
    /// The container has a `ResourceClaim`, which the agent prepares as a DRA driver.
    Dra,
}

impl Delivery {
    /// That with which a pod was created.
    pub fn of(pod: &Pod) -> Self {
        let claims = pod.spec.iter().flat_map(|spec| &spec.resource_claims);
        if claims.flatten().any(is_own_claim) {
            Self::Dra
        } else {
            Self::DevicePlugin
        }
    }

    /// The name under which containers ask for slices.
    pub fn resource(self) -> &'static str {
        match self {
            Self::DevicePlugin => SLICES,
            Self::Dra => CLAIMED_SLICES,
        }
    }
}

impl FromStr for Delivery {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut all = [Self::DevicePlugin, Self::Dra].into_iter();
        all.find(|delivery| delivery.to_string() == text)
            .ok_or("write device-plugin or dra")
    }
}

impl fmt::Display for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::DevicePlugin => "device-plugin",
            Self::Dra => "dra",
        })
    }
}

/// Whether the webhook added this claim.
pub fn is_own_claim(claim: &PodResourceClaim) -> bool {
    claim.resource_claim_template_name.as_deref() == Some(CLAIM_TEMPLATE)
}

/// The container of each `ResourceClaim` that Kubernetes has made for the webhook's claims, by the
/// object's name. One that several containers use is left out, since each needs its own files.
pub fn containers_by_claim(pod: &Pod) -> BTreeMap<String, String> {
    let (Some(spec), Some(status)) = (&pod.spec, &pod.status) else {
        return BTreeMap::new();
    };
    let resolve = |claim: &PodResourceClaim| {
        let mut statuses = status.resource_claim_statuses.iter().flatten();
        let made = statuses.find(|made| made.name == claim.name)?;
        let mut users = containers::all(spec).filter(|container| {
            let used = container.resources.iter().flat_map(|all| &all.claims);
            used.flatten().any(|used| used.name == claim.name)
        });
        let (user, None) = (users.next()?, users.next()) else {
            return None;
        };
        Some((made.resource_claim_name.clone()?, user.name.clone()))
    };
    let claims = spec.resource_claims.iter().flatten();
    claims
        .filter(|claim| is_own_claim(claim))
        .filter_map(resolve)
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_claim_is_for_exactly_one_container() {
        let claim = |name, template| json!({"name": name, "resourceClaimTemplateName": template});
        let user = |name, claim| json!({"name": name, "resources": {"claims": [{"name": claim}]}});
        let made = ["a", "b", "c"]
            .map(|name| json!({"name": name, "resourceClaimName": format!("p-{name}")}));
        let spec = json!({
            "resourceClaims": [claim("a", "tranche"), claim("b", "tranche"), claim("c", "network")],
            "initContainers": [user("init", "a")],
            "containers": [user("one", "b"), user("two", "b"), user("three", "c")],
        });
        let pod = json!({"spec": spec, "status": {"resourceClaimStatuses": made}});
        let found = containers_by_claim(&serde_json::from_value(pod).unwrap());
        assert_eq!(found, [("p-a".into(), "init".into())].into());
    }
}
