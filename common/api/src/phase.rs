//! Reads a pod's phase.

use k8s_openapi::api::core::v1::Pod;

/// Whether a pod has finished for good. The kubelet says so only once its containers have stopped.
pub fn has_ended(pod: &Pod) -> bool {
    let phase = pod
        .status
        .as_ref()
        .and_then(|status| status.phase.as_deref());
    matches!(phase, Some("Succeeded" | "Failed"))
}
