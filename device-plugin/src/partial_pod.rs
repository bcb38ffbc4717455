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
use tranche_api::names::{LIMITED, VISIBLE_DEVICES, is_ours};

#[derive(Deserialize)]
pub struct List {
    pub items: Option<Vec<PartialPod>>,
}

#[derive(Deserialize)]
pub struct PartialPod {
    metadata: Metadata,
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Deserialize)]
struct Metadata {
    namespace: Option<String>,
    name: Option<String>,
    uid: Option<String>,
    annotations: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    init_containers: Option<Vec<PartialContainer>>,
    containers: Vec<PartialContainer>,
    volumes: Option<Vec<Storage>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Storage {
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
    env: Option<Vec<Variable>>,
}

#[derive(Deserialize)]
struct Variable {
    name: String,
}

#[derive(Default, Deserialize)]
struct Status {
    phase: Option<String>,
    conditions: Option<Vec<PodCondition>>,
}

impl From<PartialPod> for Pod {
    fn from(
        PartialPod {
            metadata,
            spec,
            status,
        }: PartialPod,
    ) -> Self {
        let Metadata {
            namespace,
            name,
            uid,
            mut annotations,
        } = metadata;
        let Status {
            phase,
            mut conditions,
        } = status;
        annotations
            .iter_mut()
            .for_each(|all| all.retain(|key, _| is_ours(key)));
        conditions
            .iter_mut()
            .for_each(|all| all.retain(|it| it.type_ == LIMITED));
        let of_cards = |variables: Vec<Variable>| {
            let kept = variables
                .into_iter()
                .filter(|variable| variable.name == VISIBLE_DEVICES);
            kept.map(|Variable { name }| EnvVar {
                name,
                ..EnvVar::default()
            })
            .collect()
        };
        let whole = |PartialContainer {
                         name,
                         resources,
                         restart_policy,
                         volume_mounts,
                         env,
                     }| Container {
            name,
            resources,
            restart_policy,
            volume_mounts,
            env: env.map(of_cards),
            ..Container::default()
        };
        let all = |members: Vec<_>| members.into_iter().map(whole).collect();
        let volume = |Storage { name, host_path }| Volume {
            name,
            host_path,
            ..Volume::default()
        };
        Self {
            metadata: ObjectMeta {
                namespace,
                name,
                uid,
                annotations,
                ..ObjectMeta::default()
            },
            spec: Some(PodSpec {
                init_containers: spec.init_containers.map(all),
                containers: all(spec.containers),
                volumes: spec
                    .volumes
                    .map(|volumes| volumes.into_iter().map(volume).collect()),
                ..PodSpec::default()
            }),
            status: Some(PodStatus {
                phase,
                conditions,
                ..PodStatus::default()
            }),
        }
    }
}
