//! The workload that a pod belongs to, as far as the pod alone shows.

use std::fmt;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

/// Any user can write a pod's owner, and Kubernetes does not bound its length.
const MAX_NAME_CHARS: usize = 253;
/// How long after its scheduled time a CronJob's Job may still create pods.
const MAX_JOB_AGE_MINUTES: i64 = 365 * 24 * 60;

/// A Deployment, a CronJob, a pod's other controller, or else the pod itself.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
pub struct WorkloadName {
    /// As in its manifest, such as `Deployment`.
    pub kind: String,
    /// Its name, in the pod's namespace.
    pub name: String,
}

impl WorkloadName {
    /// That of a pod.
    pub fn of(pod: &Pod) -> Self {
        let mut owners = pod.owner_references().iter();
        let Some(owner) = owners.find(|owner| owner.controller == Some(true)) else {
            return Self::new("Pod", &pod.name_any());
        };
        match (owner.kind.as_str(), owner.name.rsplit_once('-')) {
            ("ReplicaSet", Some((name, hash))) if is_template_hash(pod, hash) => {
                Self::new("Deployment", name)
            }
            ("Job", Some((name, time))) if is_scheduled_time(pod, time) => {
                Self::new("CronJob", name)
            }
            (kind, _) => Self::new(kind, &owner.name),
        }
    }

    fn new(kind: &str, name: &str) -> Self {
        Self {
            kind: kind.chars().take(MAX_NAME_CHARS).collect(),
            name: name.chars().take(MAX_NAME_CHARS).collect(),
        }
    }
}

/// As kubectl takes it, such as `deployment/api`.
impl fmt::Display for WorkloadName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.kind.to_lowercase(), self.name)
    }
}

/// A Deployment names each ReplicaSet after itself and this label of the pods.
fn is_template_hash(pod: &Pod, suffix: &str) -> bool {
    pod.labels()
        .get("pod-template-hash")
        .is_some_and(|hash| hash == suffix)
}

/// A CronJob names each Job after itself and the scheduled time, in minutes since 1970.
fn is_scheduled_time(pod: &Pod, suffix: &str) -> bool {
    let (Ok(scheduled), Some(created)) = (suffix.parse::<u32>(), pod.creation_timestamp()) else {
        return false;
    };
    let age = created.0.as_second() / 60 - i64::from(scheduled);
    (0..MAX_JOB_AGE_MINUTES).contains(&age)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_is_traced_to_what_its_user_made() {
        for (kind, name, expected) in [
            ("ReplicaSet", "my-api-7d9f", "deployment/my-api"),
            ("ReplicaSet", "my-api", "replicaset/my-api"),
            ("Job", "nightly-29979360", "cronjob/nightly"),
            ("Job", "train-20270101", "job/train-20270101"),
            ("RayCluster", "ray", "raycluster/ray"),
            ("", "", "pod/p"),
        ] {
            let is_controller = !kind.is_empty();
            let owner = json!({"apiVersion": "", "kind": kind, "name": name, "uid": "", "controller": is_controller});
            let metadata = json!({
                "name": "p", "creationTimestamp": "2027-01-01T00:00:02Z",
                "labels": {"pod-template-hash": "7d9f"}, "ownerReferences": [owner],
            });
            let pod = serde_json::from_value(json!({"metadata": metadata})).unwrap();
            assert_eq!(WorkloadName::of(&pod).to_string(), expected);
        }
    }
}
