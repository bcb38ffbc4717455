//! The parts of a pod that the node needs. The kubelet lists its pods only whole and all at once, and
//! reading the rest of a hundred would take most of an admission's time and of the agent's memory.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{
        Container, EnvVar, HostPathVolumeSource, Pod, PodCondition, PodSpec, PodStatus,
        ResourceRequirements, Volume, VolumeMount,
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::Deserialize;
use tranche_api::names::{LIMITED, USAGE, VISIBLE_DEVICES, is_ours};

#[derive(Deserialize)]
pub struct PartialPodList {
    pub items: Option<Vec<PartialPod>>,
}

#[derive(Deserialize)]
pub struct PartialPod {
    metadata: PartialMetadata,
    spec: PartialSpec,
    #[serde(default)]
    status: PartialStatus,
}

#[derive(Deserialize)]
struct PartialMetadata {
    namespace: Option<String>,
    name: Option<String>,
    uid: Option<String>,
    annotations: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PartialSpec {
    init_containers: Option<Vec<PartialContainer>>,
    containers: Vec<PartialContainer>,
    volumes: Option<Vec<PartialVolume>>,
    host_users: Option<bool>,
    runtime_class_name: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PartialVolume {
    name: String,
    host_path: Option<HostPathVolumeSource>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PartialContainer {
    name: String,
    resources: Option<ResourceRequirements>,
    restart_policy: Option<String>,
    volume_mounts: Option<Vec<VolumeMount>>,
    env: Option<Vec<PartialEnvVar>>,
}

#[derive(Deserialize)]
struct PartialEnvVar {
    name: String,
}

#[derive(Default, Deserialize)]
struct PartialStatus {
    phase: Option<String>,
    conditions: Option<Vec<PodCondition>>,
}

impl From<PartialPod> for Pod {
    fn from(pod: PartialPod) -> Self {
        Self {
            metadata: pod.metadata.into(),
            spec: Some(pod.spec.into()),
            status: Some(pod.status.into()),
        }
    }
}

impl From<PartialMetadata> for ObjectMeta {
    fn from(mut metadata: PartialMetadata) -> Self {
        if let Some(annotations) = &mut metadata.annotations {
            annotations.retain(|key, _| is_ours(key));
        }
        Self {
            namespace: metadata.namespace,
            name: metadata.name,
            uid: metadata.uid,
            annotations: metadata.annotations,
            ..Self::default()
        }
    }
}

impl From<PartialSpec> for PodSpec {
    fn from(spec: PartialSpec) -> Self {
        Self {
            init_containers: spec.init_containers.map(convert_all),
            containers: convert_all(spec.containers),
            volumes: spec.volumes.map(convert_all),
            host_users: spec.host_users,
            runtime_class_name: spec.runtime_class_name,
            ..Self::default()
        }
    }
}

impl From<PartialVolume> for Volume {
    fn from(volume: PartialVolume) -> Self {
        Self {
            name: volume.name,
            host_path: volume.host_path,
            ..Self::default()
        }
    }
}

impl From<PartialContainer> for Container {
    fn from(mut container: PartialContainer) -> Self {
        if let Some(env) = &mut container.env {
            env.retain(|variable| variable.name == VISIBLE_DEVICES);
        }
        Self {
            name: container.name,
            resources: container.resources,
            restart_policy: container.restart_policy,
            volume_mounts: container.volume_mounts,
            env: container.env.map(convert_all),
            ..Self::default()
        }
    }
}

impl From<PartialEnvVar> for EnvVar {
    fn from(variable: PartialEnvVar) -> Self {
        Self {
            name: variable.name,
            ..Self::default()
        }
    }
}

impl From<PartialStatus> for PodStatus {
    fn from(mut status: PartialStatus) -> Self {
        if let Some(conditions) = &mut status.conditions {
            conditions.retain(|condition| [LIMITED, USAGE].contains(&condition.type_.as_str()));
        }
        Self {
            phase: status.phase,
            conditions: status.conditions,
            ..Self::default()
        }
    }
}

fn convert_all<Partial: Into<Whole>, Whole>(partial: Vec<Partial>) -> Vec<Whole> {
    partial.into_iter().map(Into::into).collect()
}
