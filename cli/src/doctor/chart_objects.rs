//! Whether the chart's objects all exist. The loss of most of them shows only at the next restart.

use anyhow::Result;
use k8s_openapi::api::apps::v1::Deployment;
use kube::{
    Api,
    core::{ApiResource, DynamicObject, GroupVersionKind},
};

use super::check::Check;
use crate::cluster::client::{Cluster, FORBIDDEN, status_code};

const ADMISSION: &str = "admissionregistration.k8s.io";
const RBAC: &str = "rbac.authorization.k8s.io";
const QUOTA_CRD: &str = "gpumemoryquotas.tranche.dev";
const CLUSTER_QUOTA_CRD: &str = "clustergpumemoryquotas.tranche.dev";
/// The webhook's Secret, when the operator issues its own certificate.
const OWN_SECRET: &str = "tranche";

/// An API group, a kind, and the names of the chart's objects of that kind.
type Objects<'a> = (&'static str, &'static str, &'a [&'a str]);

const CLUSTER_WIDE: [Objects; 7] = [
    (
        "apiextensions.k8s.io",
        "CustomResourceDefinition",
        &[
            "gpunodes.tranche.dev",
            QUOTA_CRD,
            CLUSTER_QUOTA_CRD,
            "appliedgpumemoryquotas.tranche.dev",
            "gpuavailabilities.tranche.dev",
        ],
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
const NAMESPACED: [Objects; 7] = [
    ("apps", "Deployment", &["tranche-operator"]),
    ("apps", "DaemonSet", &["tranche-node"]),
    ("", "Service", &["tranche"]),
    ("", "ConfigMap", &["tranche-scheduler"]),
    ("", "ServiceAccount", &["tranche-operator", "tranche-node"]),
    (RBAC, "Role", &["tranche-operator"]),
    (RBAC, "RoleBinding", &["tranche-operator"]),
];

/// Only metadata is read, so the webhook's key never leaves the cluster.
pub async fn check(cluster: &Cluster, operator: Option<&Deployment>) -> Result<Vec<Check>> {
    let secret = [operator.and_then(external_secret).unwrap_or(OWN_SECRET)];
    let cluster_wide = CLUSTER_WIDE.into_iter().map(|objects| (objects, None));
    let namespaced = NAMESPACED
        .into_iter()
        .chain([("", "Secret", &secret[..])])
        .map(|objects| (objects, Some(&*cluster.namespace)));

    let mut checks = Vec::new();
    let mut forbidden_kinds = Vec::new();
    for ((group, kind, names), namespace) in cluster_wide.chain(namespaced) {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind));
        let api: Api<DynamicObject> = match namespace {
            Some(namespace) => Api::namespaced_with(cluster.client.clone(), namespace, &resource),
            None => Api::all_with(cluster.client.clone(), &resource),
        };
        for name in names {
            match cluster.send(api.get_metadata_opt(name)).await {
                Ok(Some(object)) if object.metadata.deletion_timestamp.is_none() => {}
                Ok(_) => checks.push(missing(kind, name)),
                Err(error) if status_code(&error) == Some(FORBIDDEN) => forbidden_kinds.push(kind),
                Err(error) => return Err(error),
            }
        }
    }
    forbidden_kinds.dedup();
    if !forbidden_kinds.is_empty() {
        let kinds = forbidden_kinds.join(", ");
        let message = format!("you may not read these kinds, so they were not checked: {kinds}");
        let fix = "Run this as an administrator of the cluster.";
        checks.push(Check::note("release", message).fix(fix));
    }
    Ok(checks)
}

fn missing(kind: &str, name: &str) -> Check {
    let fix = match (kind, name) {
        ("Secret", OWN_SECRET) => {
            "A running operator creates it again. If no operator is running, run `helm upgrade` \
             with the same values."
        }
        ("Secret", _) => "Check that cert-manager is running, and has issued the Certificate.",
        (_, QUOTA_CRD | CLUSTER_QUOTA_CRD) => {
            "Without it, no quota of that kind is enforced. Run `helm upgrade` with the same values, and then \
             apply your quotas again."
        }
        _ => "Run `helm upgrade` with the same values to restore it.",
    };
    Check::fail("release", format!("the {kind} {name} is missing")).fix(fix)
}

/// The Secret with the webhook's certificate, if another program issues that.
fn external_secret(operator: &Deployment) -> Option<&str> {
    let containers = &operator.spec.as_ref()?.template.spec.as_ref()?.containers;
    containers
        .iter()
        .flat_map(|container| container.args.iter().flatten())
        .find_map(|argument| argument.strip_prefix("--tls-secret="))
}
