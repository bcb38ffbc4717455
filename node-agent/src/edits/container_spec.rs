//! What a pod's spec says of one of its containers.

use k8s_openapi::api::core::v1::{Container, Pod, VolumeMount};
use tranche_api::containers;

pub fn volume_mounts<'a>(pod: &'a Pod, container: &str) -> &'a [VolumeMount] {
    find(pod, container)
        .and_then(|container| container.volume_mounts.as_deref())
        .unwrap_or_default()
}

pub fn sets_variable(pod: &Pod, container: &str, name: &str) -> bool {
    find(pod, container)
        .and_then(|container| container.env.as_deref())
        .is_some_and(|env| env.iter().any(|variable| variable.name == name))
}

fn find<'a>(pod: &'a Pod, name: &str) -> Option<&'a Container> {
    containers::all(pod.spec.as_ref()?).find(|container| container.name == name)
}
