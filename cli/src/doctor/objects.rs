//! Whether the chart's objects are all there. Most are missed only at the next restart.

use anyhow::Result;
use k8s_openapi::api::apps::v1::Deployment;
use kube::{
    Api,
    core::{ApiResource, DynamicObject, GroupVersionKind},
};

use super::Check;
use crate::cluster::{Cluster, code_of};

const ADMISSION: &str = "admissionregistration.k8s.io";
const RBAC: &str = "rbac.authorization.k8s.io";
const PUT_BACK: &str = "Run `helm upgrade` with the same values to put it back.";

/// Groups, kinds and names.
const CLUSTER_WIDE: [(&str, &str, &[&str]); 7] = [
    (
        "apiextensions.k8s.io",
        "CustomResourceDefinition",
        &["gpunodes.tranche.dev", "gpumemoryquotas.tranche.dev"],
    ),
    (ADMISSION, "MutatingWebhookConfiguration", &["tranche"]),
    (ADMISSION, "ValidatingWebhookConfiguration", &["tranche"]),
    (
        ADMISSION,
        "ValidatingAdmissionPolicy",
        &["tranche", "tranche-node"],
    ),
    (
        ADMISSION,
        "ValidatingAdmissionPolicyBinding",
        &["tranche", "tranche-node"],
    ),
    (RBAC, "ClusterRole", &["tranche-operator", "tranche-node"]),
    (
        RBAC,
        "ClusterRoleBinding",
        &["tranche-operator", "tranche-node", "tranche-kube-scheduler"],
    ),
];
const NAMESPACED: [(&str, &str, &[&str]); 7] = [
    ("apps", "Deployment", &["tranche-operator"]),
    ("apps", "DaemonSet", &["tranche-node"]),
    ("", "Service", &["tranche"]),
    ("", "ConfigMap", &["tranche-scheduler"]),
    ("", "ServiceAccount", &["tranche-operator", "tranche-node"]),
    (RBAC, "Role", &["tranche-operator"]),
    (RBAC, "RoleBinding", &["tranche-operator"]),
];

/// Only metadata is read, so no key leaves the cluster.
pub async fn check(cluster: &Cluster, operator: Option<&Deployment>) -> Result<Vec<Check>> {
    let secret = [operator.and_then(outside_secret).unwrap_or("tranche")];
    let namespaced = NAMESPACED.into_iter().chain([("", "Secret", &secret[..])]);
    let all = CLUSTER_WIDE.into_iter().map(|kind| (kind, None));
    let all = all.chain(namespaced.map(|kind| (kind, Some(&*cluster.namespace))));
    let (mut checks, mut hidden) = (Vec::new(), Vec::new());
    for ((group, kind, names), namespace) in all {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind));
        let api: Api<DynamicObject> = match namespace {
            Some(namespace) => Api::namespaced_with(cluster.client.clone(), namespace, &resource),
            None => Api::all_with(cluster.client.clone(), &resource),
        };
        for name in names {
            match cluster.ask(api.get_metadata_opt(name)).await {
                Ok(Some(object)) if object.metadata.deletion_timestamp.is_none() => {}
                Ok(_) => checks.push(missing(kind, name)),
                Err(error) if code_of(&error) == Some(403) => hidden.push(kind),
                Err(error) => return Err(error),
            }
        }
    }
    hidden.dedup();
    if !hidden.is_empty() {
        let found = format!("you may not look for its {}", hidden.join(", "));
        checks.push(Check::note(
            "release",
            found,
            "Run this as an administrator of the cluster.",
        ));
    }
    Ok(checks)
}

fn missing(kind: &str, name: &str) -> Check {
    let fix = match (kind, name) {
        ("Secret", "tranche") => {
            format!("A running operator makes it again. If none runs: {PUT_BACK}")
        }
        ("Secret", _) => "Check that cert-manager runs, and has issued the Certificate.".into(),
        (_, "gpumemoryquotas.tranche.dev") => {
            format!("No quota is in force. {PUT_BACK} Then apply the quotas again.")
        }
        _ => PUT_BACK.into(),
    };
    Check::fail("release", format!("the {kind} {name} is missing"), fix)
}

/// The Secret that the webhook serves, if another program keeps it.
fn outside_secret(operator: &Deployment) -> Option<&str> {
    let containers = &operator.spec.as_ref()?.template.spec.as_ref()?.containers;
    let mut arguments = containers
        .iter()
        .flat_map(|container| container.args.iter().flatten());
    arguments.find_map(|argument| argument.strip_prefix("--tls-secret="))
}
