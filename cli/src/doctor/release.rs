//! Checks the Helm release's own parts: the operator, its webhook and scheduler, and the agents.

use anyhow::Result;
use k8s_openapi::{
    api::{
        apps::v1::{DaemonSet, Deployment},
        core::v1::Pod,
    },
    apimachinery::pkg::version::Info,
};
use kube::ResourceExt;
use tranche_api::own_scheduler::is_placed_by_tranche;

use super::check::Check;
use crate::model::{
    kubernetes_messages::CreateFailure,
    objects::{false_condition, is_terminating, namespace_of, node_of},
};

/// Tranche supports Kubernetes from 1.34.
const OLDEST_MINOR_VERSION: u32 = 34;

/// The reasons with which the kubelet reports that it cannot get a container's image.
const IMAGE_ERRORS: [&str; 5] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "ImageInspectError",
];

/// Managed clusters add a plus sign.
fn minor_version(version: &Info) -> Option<u32> {
    version.minor.trim_end_matches('+').parse().ok()
}

pub fn kubernetes_version(version: &Info, address: &str) -> Check {
    let message = format!("Kubernetes {} at {address}", version.git_version);
    if minor_version(version).is_some_and(|minor| minor < OLDEST_MINOR_VERSION) {
        let fix = format!("Upgrade Kubernetes to 1.{OLDEST_MINOR_VERSION} or later.");
        return Check::fail("cluster", message).fix(fix);
    }
    Check::ok("cluster", message)
}

pub fn ready_replicas(operator: &Deployment) -> i32 {
    let status = operator.status.as_ref();
    status.and_then(|status| status.ready_replicas).unwrap_or(0)
}

/// `release_pods` are the pods of every component.
pub fn operator(operator: &Deployment, release_pods: &[Pod]) -> Vec<Check> {
    let namespace = namespace_of(operator);
    let replicas = || of_component(release_pods, "operator");
    let spec = operator.spec.as_ref();
    let desired = spec.and_then(|spec| spec.replicas).unwrap_or(1);
    let ready = ready_replicas(operator);
    let message = format!("{ready} of {desired} replicas are ready in namespace {namespace}");
    let fix = replicas().find_map(diagnose_pod).unwrap_or_else(|| {
        format!("For details: kubectl describe -n {namespace} deployment tranche-operator")
    });
    let mut checks = vec![match ready {
        0 if desired == 0 => {
            Check::fail("operator", message).fix("Set operator.replicas to 1 or more.")
        }
        0 => Check::fail("operator", message).fix(fix),
        _ if ready < desired => Check::note("operator", message).fix(fix),
        _ => Check::ok("operator", message),
    }];

    let staying = replicas().filter(|pod| !is_terminating(pod));
    let nodes: Vec<_> = staying.filter_map(node_of).collect();
    if let [first, _, ..] = nodes[..]
        && nodes.iter().all(|node| *node == first)
    {
        let message = format!("every replica is on {first}, so losing that node stops them all");
        checks.push(Check::note("operator", message).fix(format!(
            "If the cluster has another node, spread them: kubectl rollout restart -n {namespace} \
             deployment tranche-operator"
        )));
    }
    checks
}

/// `dry_run` is the API server's answer to a dry run of the test pod.
pub fn webhook(dry_run: Result<Pod>, operator: &Deployment) -> Check {
    let message = match dry_run {
        Ok(pod) => {
            return if is_placed_by_tranche(&pod) {
                Check::ok(
                    "webhook",
                    "the API server calls it for pods that ask for a share",
                )
            } else {
                Check::fail("webhook", "the API server does not call it for new pods")
                    .fix("Run `helm upgrade` to restore its configuration.")
            };
        }
        Err(error) => format!("{error:#}"),
    };
    let fix = match CreateFailure::of(&message) {
        _ if ready_replicas(operator) == 0 => "The operator serves the webhook, so start it first.",
        CreateFailure::UntrustedCertificate => {
            "The API server does not trust the webhook's certificate. If you use Argo CD or Flux, \
             have it ignore caBundle. If you use cert-manager, check its cainjector."
        }
        CreateFailure::WebhookUnreachable => {
            "Check that firewalls and NetworkPolicies let the control plane reach the operator's \
             pods on the port in the chart value webhook.port. If the control plane cannot reach \
             pods at all, as on EKS with Calico or Cilium, set webhook.hostNetwork=true."
        }
        CreateFailure::ResourceQuotaExceeded | CreateFailure::Other => {
            "The API server refused a test pod. The message above says why."
        }
    };
    Check::fail("webhook", message).fix(fix)
}

/// Kubernetes allows a scheduler to be one minor version older than the API server, and never newer.
pub fn scheduler_version(operator: &Deployment, version: &Info) -> Option<Check> {
    let containers = &operator.spec.as_ref()?.template.spec.as_ref()?.containers;
    let scheduler = containers
        .iter()
        .find(|container| container.name == "scheduler")?;
    let (_, tag_rest) = scheduler.image.as_ref()?.rsplit_once(":v1.")?;
    let scheduler_minor: u32 = tag_rest.split('.').next()?.parse().ok()?;
    let cluster_minor = minor_version(version)?;
    if matches!(cluster_minor.checked_sub(scheduler_minor), Some(0 | 1)) {
        return None;
    }
    let message = format!(
        "kube-scheduler 1.{scheduler_minor} is not supported on Kubernetes 1.{cluster_minor}"
    );
    Some(Check::fail("scheduler", message).fix(
        "Run `helm upgrade`, or set scheduler.image.tag. If you use `helm template`, pass \
         --kube-version.",
    ))
}

pub fn agents(agents: &DaemonSet, release_pods: &[Pod]) -> Check {
    let namespace = namespace_of(agents);
    let status = agents.status.clone().unwrap_or_default();
    let ready = status.number_ready;
    let desired = status.desired_number_scheduled;
    if desired == 0 {
        return Check::fail("agents", "no node runs an agent")
            .fix("Set node.nodeSelector and node.tolerations to match the GPU nodes.");
    }
    let message = format!("{ready} of {desired} node agents are ready");
    if ready >= desired {
        return Check::ok("agents", message);
    }
    let fix = match of_component(release_pods, "node").find_map(diagnose_pod) {
        Some(diagnosis) => diagnosis,
        None if status.current_number_scheduled == 0 => format!(
            "If Pod Security refuses their pods, run: kubectl label namespace {namespace} \
             pod-security.kubernetes.io/enforce=privileged"
        ),
        None => format!("For details: kubectl describe -n {namespace} daemonset tranche-node"),
    };
    Check::fail("agents", message).fix(fix)
}

fn of_component<'a>(pods: &'a [Pod], component: &'a str) -> impl Iterator<Item = &'a Pod> {
    pods.iter().filter(move |pod| {
        let label = pod.labels().get("app.kubernetes.io/component");
        label.is_some_and(|label| label == component)
    })
}

/// What is wrong with one of the release's pods, and what to do.
fn diagnose_pod(pod: &Pod) -> Option<String> {
    let name = pod.name_any();
    if let Some(scheduled) = false_condition(pod, "PodScheduled") {
        return Some(format!(
            "Pod {name} cannot be scheduled: {}",
            scheduled.message
        ));
    }
    let statuses = pod.status.as_ref()?.container_statuses.as_ref()?;
    let container = statuses.iter().find(|container| !container.ready)?;
    let state = container.state.as_ref();
    let reason = state.and_then(|state| state.waiting.as_ref()?.reason.as_deref());
    if reason.is_some_and(|reason| IMAGE_ERRORS.contains(&reason)) {
        let value = match &*container.name {
            "scheduler" => "scheduler.image",
            _ => "image",
        };
        return Some(format!(
            "Pod {name} cannot pull {}. Check the chart values {value} and imagePullSecrets.",
            container.image
        ));
    }
    let reason = reason
        .map(|reason| format!(" ({reason})"))
        .unwrap_or_default();
    Some(format!(
        "Pod {name} is not ready{reason}. Read its log: kubectl logs -n {} {name} -c {}",
        pod.namespace()?,
        container.name
    ))
}
