//! The host memory that pods ask Kubernetes for, which is where parked GPU memory goes.

use k8s_openapi::{
    api::core::v1::{PodSpec, ResourceRequirements},
    apimachinery::pkg::api::resource::Quantity,
};
use tranche_core::{Bytes, elastic::HostMemory, fit};

use crate::containers;

const MEMORY: &str = "memory";

/// That of a whole pod, as kube-scheduler counts it.
pub fn of_pod(spec: &PodSpec) -> HostMemory {
    let peak_of = |amount: fn(Option<&ResourceRequirements>) -> Option<Bytes>, if_unset| {
        amount(spec.resources.as_ref()).unwrap_or_else(|| {
            let each: Vec<_> = containers::staged(spec)
                .map(|(container, stages)| {
                    (
                        stages,
                        amount(container.resources.as_ref()).unwrap_or(if_unset),
                    )
                })
                .collect();
            fit::peak(each.iter().map(|(stages, size)| (stages, *size)))
        })
    };
    HostMemory {
        request: peak_of(request, Bytes::ZERO),
        limit: Some(peak_of(limit, Bytes::MAX)).filter(|limit| *limit < Bytes::MAX),
    }
}

/// The memory limit among the resources of a container or a pod.
pub fn limit(resources: Option<&ResourceRequirements>) -> Option<Bytes> {
    Some(bytes(resources?.limits.as_ref()?.get(MEMORY)?)).filter(|limit| *limit > Bytes::ZERO)
}

fn request(resources: Option<&ResourceRequirements>) -> Option<Bytes> {
    Some(bytes(resources?.requests.as_ref()?.get(MEMORY)?))
}

/// An amount of memory as the API server stores it. It writes 1.1Gi in thousandths, and keeps an
/// exponent.
pub fn bytes(quantity: &Quantity) -> Bytes {
    let text = &quantity.0;
    let whole = |digits: &str| digits.parse::<u64>().ok();
    let with_exponent = || {
        let (digits, exponent) = text.split_once('e')?;
        whole(digits)?.checked_mul(10u64.checked_pow(exponent.parse().ok()?)?)
    };
    let in_thousandths = || Some(whole(text.strip_suffix('m')?)? / 1000);
    Bytes(
        in_thousandths()
            .or_else(with_exponent)
            .unwrap_or_else(|| containers::whole_number(quantity)),
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_stored_form_of_a_quantity_is_read() {
        let read =
            ["2Gi", "129e6", "1181116006400m", "1000"].map(|text| bytes(&Quantity(text.into())).0);
        assert_eq!(read, [2 << 30, 129_000_000, 1_181_116_006, 1000]);
    }

    #[test]
    fn a_pod_has_a_limit_only_if_it_or_each_of_its_containers_has_one() {
        let resources = json!({"requests": {"memory": "1Gi"}, "limits": {"memory": "2Gi"}});
        let sized = json!({"name": "a", "resources": resources});
        for (spec, request, limit) in [
            (
                json!({"containers": [sized, sized], "initContainers": [sized]}),
                2,
                Some(4),
            ),
            (json!({"containers": [sized, {"name": "b"}]}), 1, None),
            (
                json!({"containers": [{"name": "b"}], "resources": resources}),
                1,
                Some(2),
            ),
        ] {
            let expected = HostMemory {
                request: Bytes::gib(request),
                limit: limit.map(Bytes::gib),
            };
            assert_eq!(of_pod(&serde_json::from_value(spec).unwrap()), expected);
        }
    }
}
