//! The release's own parts: the operator, its webhook and scheduler, and the agents.

use anyhow::Result;
use k8s_openapi::{
    api::{
        apps::v1::{DaemonSet, Deployment},
        core::v1::Pod,
    },
    apimachinery::pkg::version::Info,
};
use kube::ResourceExt;
use tranche_api::{names::SCHEDULER, pod_condition};

use super::Check;
use crate::snapshot::node_of;

const OLDEST_MINOR: u32 = 34;

fn minor_of(version: &Info) -> Option<u32> {
    version.minor.trim_end_matches('+').parse().ok()
}

pub fn kubernetes(version: &Info, address: &str) -> Check {
    let found = format!("Kubernetes {} at {address}", version.git_version);
    if minor_of(version).is_some_and(|minor| minor < OLDEST_MINOR) {
        return Check::fail(
            "cluster",
            found,
            format!("Upgrade it to 1.{OLDEST_MINOR} or later."),
        );
    }
    Check::ok("cluster", found)
}

pub fn ready_replicas(operator: &Deployment) -> i32 {
    operator
        .status
        .as_ref()
        .and_then(|status| status.ready_replicas)
        .unwrap_or(0)
}

/// `pods` are all of the release's.
pub fn operator(operator: &Deployment, pods: &[Pod]) -> Vec<Check> {
    let namespace = operator.namespace().unwrap_or_default();
    let wanted = operator
        .spec
        .as_ref()
        .and_then(|spec| spec.replicas)
        .unwrap_or(1);
    let ready = ready_replicas(operator);
    let found = format!("{ready} of {wanted} replicas are ready in {namespace}");
    let fix = of_component(pods, "operator")
        .find_map(trouble_of)
        .unwrap_or_else(|| {
            format!("See: kubectl describe -n {namespace} deployment tranche-operator")
        });
    let mut checks = vec![match ready {
        0 if wanted == 0 => Check::fail("operator", found, "Set operator.replicas to 1 or more."),
        0 => Check::fail("operator", found, fix),
        _ if ready < wanted => Check::note("operator", found, fix),
        _ => Check::ok("operator", found),
    }];
    let staying =
        of_component(pods, "operator").filter(|pod| pod.metadata.deletion_timestamp.is_none());
    let nodes: Vec<_> = staying.filter_map(node_of).collect();
    if let [first, _, ..] = nodes[..]
        && nodes.iter().all(|node| *node == first)
    {
        checks.push(Check::note(
            "operator",
            format!("every replica is on {first}"),
            format!("If there is another node: kubectl rollout restart -n {namespace} deployment tranche-operator"),
        ));
    }
    checks
}

/// `admitted` is the answer to a dry run of the trial pod.
pub fn webhook(admitted: Result<Pod>, operator: &Deployment) -> Check {
    let message = match admitted {
        Ok(pod)
            if pod
                .spec
                .as_ref()
                .and_then(|spec| spec.scheduler_name.as_deref())
                == Some(SCHEDULER) =>
        {
            return Check::ok("webhook", "the API server reaches it, and it prepares pods");
        }
        Ok(_) => {
            let fix = "Run `helm upgrade` to put its configuration back.";
            return Check::fail("webhook", "it is not asked about pods", fix);
        }
        Err(error) => format!("{error:#}"),
    };
    let fix = if ready_replicas(operator) == 0 {
        "Start the operator first."
    } else if message.contains("x509") {
        "The API server does not trust its certificate. Have Argo CD or Flux leave caBundle alone; with cert-manager, check its cainjector."
    } else if message.contains("failed calling webhook") {
        "Let the control plane reach the operator's pods on webhook.port, through firewalls and NetworkPolicies."
    } else {
        "Something else refused the trial pod."
    };
    Check::fail("webhook", message, fix)
}

/// Kubernetes allows a scheduler to be one release older than the API server, and never newer.
pub fn scheduler_release(operator: &Deployment, version: &Info) -> Option<Check> {
    let containers = &operator.spec.as_ref()?.template.spec.as_ref()?.containers;
    let image = containers
        .iter()
        .find(|container| container.name == "scheduler")?
        .image
        .as_ref()?;
    let (_, release) = image.rsplit_once(":v1.")?;
    let (own, clusters): (u32, _) = (release.split('.').next()?.parse().ok()?, minor_of(version)?);
    (own > clusters || own + 1 < clusters).then(|| {
        Check::fail(
            "scheduler",
            format!(
                "it is of Kubernetes 1.{own}, which is not supported on a cluster of 1.{clusters}"
            ),
            "Run `helm upgrade`, or set scheduler.image.tag. `helm template` needs --kube-version.",
        )
    })
}

pub fn agents(agents: &DaemonSet, pods: &[Pod]) -> Check {
    let namespace = agents.namespace().unwrap_or_default();
    let status = agents.status.clone().unwrap_or_default();
    let found = format!(
        "{} of {} are ready",
        status.number_ready, status.desired_number_scheduled
    );
    if status.desired_number_scheduled == 0 {
        let fix = "Make node.nodeSelector and node.tolerations match the GPU nodes.";
        return Check::fail("agents", "no node runs one", fix);
    }
    if status.number_ready >= status.desired_number_scheduled {
        return Check::ok("agents", found);
    }
    let otherwise = if status.current_number_scheduled == 0 {
        format!(
            "If Pod Security refuses them, run: kubectl label namespace {namespace} pod-security.kubernetes.io/enforce=privileged"
        )
    } else {
        format!("See: kubectl describe -n {namespace} daemonset tranche-node")
    };
    Check::fail(
        "agents",
        found,
        of_component(pods, "node")
            .find_map(trouble_of)
            .unwrap_or(otherwise),
    )
}

fn of_component<'a>(pods: &'a [Pod], component: &'a str) -> impl Iterator<Item = &'a Pod> {
    pods.iter().filter(move |pod| {
        pod.labels()
            .get("app.kubernetes.io/component")
            .is_some_and(|own| own == component)
    })
}

/// What is wrong with one of the release's pods, and what to do.
fn trouble_of(pod: &Pod) -> Option<String> {
    let (name, namespace) = (pod.name_any(), pod.namespace()?);
    let scheduled = pod_condition(pod, "PodScheduled");
    if let Some(unplaced) = scheduled.filter(|condition| condition.status == "False") {
        return Some(format!(
            "{name} has no node: {}",
            unplaced.message.as_deref()?
        ));
    }
    let mut containers = pod.status.as_ref()?.container_statuses.iter().flatten();
    let container = containers.find(|container| !container.ready)?;
    let waiting = container
        .state
        .as_ref()
        .and_then(|state| state.waiting.as_ref());
    let value = if container.name == "scheduler" {
        "scheduler.image"
    } else {
        "image"
    };
    Some(
        match waiting
            .and_then(|waiting| waiting.reason.as_deref())
            .unwrap_or("not ready")
        {
            reason if reason.contains("Image") => format!(
                "{name} cannot get {}. Check the values {value} and imagePullSecrets.",
                container.image
            ),
            reason => format!(
                "{name} is {reason}. See: kubectl logs -n {namespace} {name} -c {}",
                container.name
            ),
        },
    )
}
