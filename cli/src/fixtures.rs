//! Builders of pods, nodes and quotas for the unit tests. Pods are in the namespace `team`, unless moved.

use k8s_openapi::api::core::v1::{Event, Pod};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tranche_api::{
    ReportedUsage,
    names::{GPU_MEMORY, GPU_MEMORY_LIMIT, PLACEMENT, SHARER, SLICES},
    placement::Placement,
};
use tranche_core::{
    Bytes, QuotaName,
    unschedulable::{Demand, NODES_REFUSED, QuotaBalance, Unschedulable},
};

use crate::model::{
    nodes::{NodeInfo, Nodes},
    quota::{QuotaInfo, parse_amount},
    snapshot::{Scope, Snapshot},
};

const LONG_AGO: &str = "2001-01-01T00:00:00Z";

pub fn read<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

pub fn amount(text: &str) -> Bytes {
    parse_amount(text).unwrap()
}

/// One pool of this size, on one card.
pub fn demand(size: &str) -> Demand {
    Demand {
        sizes: vec![size.parse().unwrap()],
        is_elastic: false,
        cards: 1,
        has_selector: false,
    }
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
pub struct PodBuilder(Value);

pub fn pod(name: &str, share: &str) -> PodBuilder {
    PodBuilder(json!({
        "metadata": {
            "name": name, "namespace": "team", "uid": name, "creationTimestamp": LONG_AGO,
            "labels": {SHARER: "true"}, "annotations": {GPU_MEMORY: share},
        },
        "spec": {"containers": [{"name": "app"}]},
    }))
}

impl PodBuilder {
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
        let size = amount(share).0;
        let part = json!({"uuid": format!("{node}-{card}"), "limit": size, "booked": size});
        let pool = json!({"containers": ["app"], "share": share, "cards": [part]});
        let placement = json!({"version": 1, "pools": [pool]}).to_string();
        self.annotated(PLACEMENT, &placement)
            .with("spec/nodeName", node.into())
    }

    /// Makes the share of a placed pod its limit, and gives it another share.
    pub fn elastic(self, share: &str) -> Self {
        let mut pools = Placement::of(&self.clone().build()).unwrap().pools;
        let limit = std::mem::replace(&mut pools[0].share, share.into());
        pools[0].limit = Some(limit.clone());
        pools[0].cards[0].booked = amount(share).0;
        pools[0].cards[0].share = Some(amount(share).0);
        self.annotated(GPU_MEMORY, share)
            .annotated(GPU_MEMORY_LIMIT, &limit)
            .annotated(PLACEMENT, &Placement::new(pools).to_annotation())
    }

    /// Books more than its limit, as after its limit is lowered.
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

    /// With the condition in which its node reports its use. A refusal was of as much again as its peak.
    pub fn reporting(mut self, peak_mib: u64, refusals: u64) -> Self {
        let placement = Placement::of(&self.clone().build()).unwrap();
        let peak = peak_mib << 20;
        let refusal = (refusals > 0).then(|| json!({"askedBytes": peak, "heldBytes": peak}));
        let grants = read(json!([{
            "pool": 0, "uuid": placement.pools[0].cards[0].uuid, "limitBytes": 0,
            "usedBytes": peak / 2, "peakBytes": peak, "refusals": refusals, "lastRefusal": refusal,
        }]));
        let usage = ReportedUsage {
            grants,
            at: LONG_AGO.parse().unwrap(),
        };
        push(
            at(&mut self.0, "status/conditions"),
            json!(usage.to_condition()),
        );
        self
    }

    /// With a condition that is false.
    pub fn condition(mut self, kind: &str, reason: &str, message: &str) -> Self {
        let unmet = json!({"type": kind, "status": "False", "reason": reason, "message": message});
        push(at(&mut self.0, "status/conditions"), unmet);
        self
    }

    /// Refused by the operator at the scheduler's last attempt.
    pub fn refused(self, reason: Unschedulable) -> Self {
        let message = format!("0/1 nodes are available: 1 {NODES_REFUSED}{reason}.");
        self.condition("PodScheduled", "Unschedulable", &message)
    }

    /// Refused because the quota `q` had so much left.
    pub fn over_quota(self, needed: &str, left: &str) -> Self {
        let booked = Bytes::gib(9);
        self.refused(Unschedulable::QuotaExceeded {
            needed: amount(needed),
            quota: QuotaBalance {
                name: QuotaName::Namespaced("q".into()),
                limit: booked + amount(left),
                booked,
                reserved: Bytes::ZERO,
            },
        })
    }

    pub fn owned_by(self, kind: &str, name: &str) -> Self {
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

/// A `GpuNode` and its `Node`, under the keys `gpuNode` and `node`.
#[derive(Clone)]
pub struct NodeBuilder(Value);

/// With cards of so many GiB, whose UUIDs are its name and their numbers.
pub fn node(name: &str, cards: &[u64]) -> NodeBuilder {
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
    NodeBuilder(json!({
        "gpuNode": {"metadata": metadata, "spec": {}, "status": status},
        "node": {"metadata": metadata, "status": {"conditions": ready, "allocatable": {SLICES: "96"}}},
    }))
}

impl NodeBuilder {
    pub fn with(mut self, path: &str, value: Value) -> Self {
        *at(&mut self.0, path) = value;
        self
    }

    pub fn using(self, pod: &Pod, mib: u64) -> Self {
        self.holding(pod, mib, 0)
    }

    pub fn holding(mut self, pod: &Pod, mib: u64, parked_mib: u64) -> Self {
        let part = &Placement::of(pod).unwrap().pools[0].cards[0];
        let state = if parked_mib > 0 { "Parked" } else { "Awake" };
        let elastic = part.share.map(|share| {
            json!({"shareBytes": share, "grantBytes": mib << 20, "parkedBytes": parked_mib << 20, "state": state})
        });
        let grants = json!([{
            "pool": 0, "uuid": part.uuid, "limitBytes": part.limit, "elastic": elastic,
            "usedBytes": mib << 20, "peakBytes": mib << 20,
        }]);
        let uid = &pod.metadata.uid;
        let used =
            json!({"namespace": "", "name": uid, "uid": uid, "revision": 0, "grants": grants});
        push(at(&mut self.0, "gpuNode/status/pods"), used);
        self
    }

    pub fn not_ready(self) -> Self {
        self.with("node/status/conditions/0/status", "Unknown".into())
    }

    pub fn without_slices(self) -> Self {
        self.with("node/status/allocatable", json!({SLICES: "0"}))
    }

    pub fn cordoned(self) -> Self {
        self.with("node/spec/unschedulable", true.into())
    }

    /// With a `GpuNode` whose `Ready` condition is false.
    pub fn unavailable(self, reason: &str, message: &str) -> Self {
        self.with("gpuNode/status/conditions/0/status", "False".into())
            .with("gpuNode/status/conditions/0/reason", reason.into())
            .with("gpuNode/status/conditions/0/message", message.into())
    }

    pub fn build(mut self) -> NodeInfo {
        let name = read(self.0["node"]["metadata"]["name"].clone());
        NodeInfo {
            name,
            gpu_node: read(self.0["gpuNode"].take()),
            node: read(self.0["node"].take()),
        }
    }
}

pub fn nodes(nodes: impl IntoIterator<Item = NodeBuilder>) -> Nodes {
    Nodes {
        with_agent: nodes.into_iter().map(NodeBuilder::build).collect(),
        ..Nodes::default()
    }
}

/// As an administrator sees the cluster.
pub fn snapshot(
    node_builders: impl IntoIterator<Item = NodeBuilder>,
    pods: impl IntoIterator<Item = Pod>,
) -> Snapshot {
    Snapshot {
        nodes: Some(nodes(node_builders)),
        pods: pods.into_iter().collect(),
        scope: Scope::AllNamespaces,
        ..Snapshot::default()
    }
}

/// It is called `q`.
pub fn quota(status: Value) -> QuotaInfo {
    let metadata = json!({"name": "q", "namespace": "team"});
    QuotaInfo::of(read(
        json!({"metadata": metadata, "spec": {}, "status": status}),
    ))
}

/// The cluster quota `vision`, as it is shown in the namespace.
pub fn team_quota(mut spec: Value, status: Value) -> QuotaInfo {
    spec["source"] = "Cluster".into();
    let metadata = json!({"name": "vision", "namespace": "team"});
    let applied = read(json!({"metadata": metadata, "spec": spec, "status": status}));
    QuotaInfo::of_applied(vec![applied], &[]).remove(0)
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
