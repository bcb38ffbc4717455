//! Pods, nodes and quotas for the unit tests. Pods are in the namespace `team`, unless moved.

use k8s_openapi::api::core::v1::{Event, Pod};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tranche_api::{
    GpuMemoryQuota,
    names::{GPU_MEMORY, PLACEMENT, SHARER, SLICES},
    placement::Placement,
};

use crate::{
    nodes::{NodeInfo, Nodes},
    snapshot::{Scope, Snapshot, read_amount},
};

const LONG_AGO: &str = "2001-01-01T00:00:00Z";

pub fn read<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

/// The value at a path such as `spec/priority`, which is made if need be.
fn at<'a>(value: &'a mut Value, path: &str) -> &'a mut Value {
    path.split('/')
        .fold(value, |value, key| match key.parse::<usize>() {
            Ok(index) => &mut value[index],
            Err(_) => &mut value[key],
        })
}

fn push(list: &mut Value, item: Value) {
    match list.as_array_mut() {
        Some(items) => items.push(item),
        None => *list = json!([item]),
    }
}

#[derive(Clone)]
pub struct SamplePod(Value);

pub fn pod(name: &str, share: &str) -> SamplePod {
    SamplePod(json!({
        "metadata": {
            "name": name, "namespace": "team", "uid": name, "creationTimestamp": LONG_AGO,
            "labels": {SHARER: "true"}, "annotations": {GPU_MEMORY: share},
        },
        "spec": {"containers": [{"name": "app"}]},
    }))
}

impl SamplePod {
    pub fn with(mut self, path: &str, value: Value) -> Self {
        *at(&mut self.0, path) = value;
        self
    }

    pub fn annotated(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["annotations"][key] = value.into();
        self
    }

    pub fn on(self, node: &str, card: usize) -> Self {
        let share = self.0["metadata"]["annotations"][GPU_MEMORY]
            .as_str()
            .unwrap();
        let size = read_amount(share).unwrap().0;
        let grant = json!({"uuid": format!("{node}-{card}"), "limit": size, "booked": size});
        let pool = json!({"containers": ["app"], "share": share, "cards": [grant]});
        let placement = json!({"version": 1, "pools": [pool]}).to_string();
        self.annotated(PLACEMENT, &placement)
            .with("spec/nodeName", node.into())
    }

    /// Books more than its limit, as after a cut.
    pub fn booking(self, mib: u64) -> Self {
        let mut placement = Placement::of(&self.clone().build()).unwrap();
        placement.pools[0].cards[0].booked = mib << 20;
        self.annotated(PLACEMENT, &placement.to_annotation())
    }

    pub fn ready(mut self) -> Self {
        let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": LONG_AGO});
        push(at(&mut self.0, "status/conditions"), ready);
        self
    }

    /// With a condition that is false.
    pub fn condition(mut self, kind: &str, reason: &str, message: &str) -> Self {
        let unmet = json!({"type": kind, "status": "False", "reason": reason, "message": message});
        push(at(&mut self.0, "status/conditions"), unmet);
        self
    }

    /// Refused by the operator, with words that follow "the pod needs".
    pub fn refused(self, why: &str) -> Self {
        let message = format!("0/1 nodes are available: 1 node(s) refused: the pod needs {why}.");
        self.condition("PodScheduled", "Unschedulable", &message)
    }

    pub fn made_by(self, kind: &str, name: &str) -> Self {
        self.with("metadata/ownerReferences", owner(kind, name))
    }

    pub fn container(mut self, name: &str, state: Value) -> Self {
        if name != "app" {
            push(at(&mut self.0, "spec/containers"), json!({"name": name}));
        }
        push(
            at(&mut self.0, "status/containerStatuses"),
            json!({"name": name, "state": state}),
        );
        self
    }

    pub fn build(self) -> Pod {
        read(self.0)
    }
}

pub fn owner(kind: &str, name: &str) -> Value {
    json!([{"apiVersion": "", "kind": kind, "name": name, "uid": name, "controller": true}])
}

/// A `GpuNode` and its `Node`, under `report` and `node`.
#[derive(Clone)]
pub struct SampleHost(Value);

/// With cards of so many GiB, whose UUIDs are its name and their numbers.
pub fn host(name: &str, cards: &[u64]) -> SampleHost {
    let cards = cards.iter().enumerate().map(|(number, gib)| {
        let (uuid, size) = (format!("{name}-{number}"), gib << 30);
        json!({"uuid": uuid, "model": "L4", "totalBytes": size, "capacityBytes": size})
    });
    let ready = json!([{
        "type": "Ready", "status": "True", "reason": "Ready", "message": "",
        "lastTransitionTime": LONG_AGO,
    }]);
    let metadata = json!({"name": name, "labels": {"kubernetes.io/hostname": name}});
    let status = json!({"cards": cards.collect::<Vec<_>>(), "conditions": ready});
    SampleHost(json!({
        "report": {"metadata": metadata, "spec": {}, "status": status},
        "node": {"metadata": metadata, "status": {"conditions": ready, "allocatable": {SLICES: "96"}}},
    }))
}

impl SampleHost {
    pub fn with(mut self, path: &str, value: Value) -> Self {
        *at(&mut self.0, path) = value;
        self
    }

    pub fn using(mut self, pod: &Pod, mib: u64) -> Self {
        let grant = &Placement::of(pod).unwrap().pools[0].cards[0];
        let grants = json!([{
            "pool": 0, "uuid": grant.uuid, "limitBytes": grant.limit,
            "usedBytes": mib << 20, "peakBytes": mib << 20,
        }]);
        let uid = &pod.metadata.uid;
        let used =
            json!({"namespace": "", "name": uid, "uid": uid, "revision": 0, "grants": grants});
        push(at(&mut self.0, "report/status/pods"), used);
        self
    }

    pub fn down(self) -> Self {
        self.with("node/status/conditions/0/status", "Unknown".into())
    }

    pub fn without_slices(self) -> Self {
        self.with("node/status/allocatable", json!({SLICES: "0"}))
    }

    pub fn cordoned(self) -> Self {
        self.with("node/spec/unschedulable", true.into())
    }

    pub fn closed(self, reason: &str, message: &str) -> Self {
        self.with("report/status/conditions/0/status", "False".into())
            .with("report/status/conditions/0/reason", reason.into())
            .with("report/status/conditions/0/message", message.into())
    }

    pub fn build(mut self) -> NodeInfo {
        let name = read(self.0["node"]["metadata"]["name"].clone());
        NodeInfo {
            name,
            report: read(self.0["report"].take()),
            node: read(self.0["node"].take()),
        }
    }
}

pub fn fleet(hosts: impl IntoIterator<Item = SampleHost>) -> Nodes {
    Nodes {
        hosts: hosts.into_iter().map(SampleHost::build).collect(),
        ..Nodes::default()
    }
}

/// As an administrator sees them.
pub fn facts(
    hosts: impl IntoIterator<Item = SampleHost>,
    pods: impl IntoIterator<Item = Pod>,
) -> Snapshot {
    let (fleet, pods) = (Some(fleet(hosts)), pods.into_iter().collect());
    Snapshot {
        fleet,
        pods,
        reach: Scope::AllNamespaces,
        ..Snapshot::default()
    }
}

/// It is called `q`.
pub fn quota(status: Value) -> GpuMemoryQuota {
    read(json!({"metadata": {"name": "q", "namespace": "team"}, "spec": {}, "status": status}))
}

/// About the object with this name and UID.
pub fn event(about: &str, reason: &str, message: &str) -> Event {
    read(json!({
        "metadata": {"creationTimestamp": LONG_AGO},
        "involvedObject": {"name": about, "uid": about},
        "reason": reason,
        "message": message,
    }))
}
