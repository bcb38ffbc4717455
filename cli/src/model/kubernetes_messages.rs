//! Text that Kubernetes itself writes, for causes to which it gives no reason code.
//!
//! This is the only file that matches English. Each function names the text's source, in
//! github.com/kubernetes/kubernetes unless it says otherwise. If the text changes there, the commands
//! still quote it, and only their advice becomes less specific.

use tranche_api::names::SLICES;

/// Why the API server refused to create a pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CreateFailure {
    /// It does not trust a webhook's certificate. Source: Go's `crypto/x509`.
    UntrustedCertificate,
    /// It could not call a webhook. Source: `ErrCallingWebhook` in `apiserver/pkg/util/webhook`.
    WebhookUnreachable,
    /// A ResourceQuota is full. Source: `apiserver/pkg/admission/plugin/resourcequota`.
    ResourceQuotaExceeded,
    Other,
}

impl CreateFailure {
    pub fn of(message: &str) -> Self {
        if message.contains("x509") {
            Self::UntrustedCertificate
        } else if message.contains("failed calling webhook") {
            Self::WebhookUnreachable
        } else if message.contains("exceeded quota") {
            Self::ResourceQuotaExceeded
        } else {
            Self::Other
        }
    }
}

/// The API server's error within a `FailedCreate` event. Sources: `client-go/tools/record` and
/// `pkg/controller`, which each add a prefix.
pub fn create_error(event_message: &str) -> &str {
    event_message
        .trim_start_matches("(combined from similar events): ")
        .trim_start_matches("Error creating: ")
}

/// The first sentence of an `Unschedulable` message, which says why each node was rejected. What
/// follows is about preemption. Source: `FitError` in `pkg/scheduler/framework`.
pub fn filter_results(message: &str) -> &str {
    let first = message.split_once(". ").map_or(message, |(first, _)| first);
    first.trim_end_matches('.')
}

/// Whether a container is waiting because of an error from Tranche's device plugin. Source:
/// `pkg/kubelet/cm/devicemanager`, which names the call that failed or the resource.
pub fn is_from_device_plugin(waiting_message: &str) -> bool {
    waiting_message.contains("PreStartContainer") || waiting_message.contains(SLICES)
}
