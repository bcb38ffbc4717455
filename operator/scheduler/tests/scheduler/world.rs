//! Objects as the API server would send them, and one leader that is told of each at once.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tranche_api::{
    GpuNode, PodUse,
    names::{GPU_MEMORY, PLACEMENT, RESIZED, SLICES},
    placement::Placement,
};
use tranche_runtime::{Change, ObjectRef};
use tranche_scheduler::{Amendment, Books, Claim, Refusal, Time};

/// `id` is a name, or `namespace/name`. It is the UID too.
pub fn object<K: DeserializeOwned>(id: &str, mut body: Value) -> K {
    let (namespace, name) = id.split_once('/').unwrap_or(("", id));
    json_patch::merge(
        &mut body,
        &json!({"metadata": {"namespace": namespace, "name": name, "uid": id}}),
    );
    serde_json::from_value(body).unwrap()
}

pub fn patched(pod: &Pod, patch: &Value) -> Pod {
    let mut pod = json!(pod);
    json_patch::merge(&mut pod, patch);
    serde_json::from_value(pod).unwrap()
}

pub fn time(at: Time) -> Value {
    json!(Timestamp::from_second(at).unwrap())
}

pub fn uuid(node: &str, card: usize) -> String {
    let node = node.bytes().fold(0u32, |sum, byte| {
        sum.wrapping_mul(131).wrapping_add(byte.into())
    });
    format!("GPU-{node:08x}-0000-0000-0000-{card:012}")
}

/// Cards are given in GiB. One of 80 is the model `Sim 80GB`.
pub fn gpu_node(name: &str, cards: &[u64], uses: &[PodUse]) -> GpuNode {
    let cards = cards.iter().enumerate().map(|(at, gib)| {
        json!({"uuid": uuid(name, at), "model": format!("Sim {gib}GB"), "totalBytes": gib << 30, "capacityBytes": gib << 30})
    });
    let ready = tranche_api::condition(&[], "Ready", true, "Ready", String::new());
    let status = json!({"cards": cards.collect::<Vec<_>>(), "pods": uses, "conditions": [ready]});
    object(name, json!({"spec": {}, "status": status}))
}

/// Each node has the label `name`.
pub fn add_node(books: &mut Books, name: &str, cards: &[u64]) {
    books.cards_changed(Change::Apply(gpu_node(name, cards, &[])));
    let status = json!({"allocatable": {SLICES: (cards.iter().sum::<u64>() * 4).to_string()}});
    let node = json!({"metadata": {"labels": {"name": name}}, "status": status});
    books.node_changed(Change::Apply(object(name, node)));
}

pub fn pod(id: &str, share: &str, created: Time, extra: &Value) -> Pod {
    let container = json!({"name": "app", "resources": {"limits": {SLICES: "1"}}});
    let refused = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
    let mut pod = json!({
        "metadata": {"annotations": {GPU_MEMORY: share}, "creationTimestamp": time(created)},
        "spec": {"containers": [container]},
        "status": {"conditions": [refused]},
    });
    json_patch::merge(&mut pod, extra);
    object(id, pod)
}

pub fn annotations(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

pub fn priority(priority: i32) -> Value {
    json!({"spec": {"priority": priority}})
}

/// The slices that the webhook would give a share of so many GiB.
pub fn sized(gib: u64) -> Value {
    let limits = json!({SLICES: (gib * 4).to_string()});
    json!({"spec": {"containers": [{"name": "app", "resources": {"limits": limits}}]}})
}

pub fn labels(labels: Value) -> Value {
    json!({"metadata": {"labels": labels}})
}

/// What deleting a pod with a grace period does to it.
pub fn deleted(now: Time, grace: Time) -> Value {
    json!({"metadata": {"deletionTimestamp": time(now + grace), "deletionGracePeriodSeconds": grace}})
}

/// What a bind does to a pod.
pub fn binding(node: &str, placement: &Placement, now: Time) -> Value {
    json!({
        "metadata": {"annotations": {PLACEMENT: placement.to_annotation()}},
        "spec": {"nodeName": node},
        "status": {"conditions": [{"type": "PodScheduled", "status": "True", "lastTransitionTime": time(now)}]},
    })
}

/// What an amendment does to one.
pub fn amending(amendment: &Amendment) -> Value {
    let mut patch = json!({});
    if let Some(placement) = &amendment.placement {
        patch = annotations(json!({PLACEMENT: placement.to_annotation()}));
    }
    if let Some(news) = amendment.news.clone() {
        let condition =
            tranche_api::condition(&[], RESIZED, news.is_granted, news.reason, news.message);
        patch["status"] = json!({"conditions": [condition]});
    }
    patch
}

#[derive(Default)]
pub struct World {
    pub books: Books,
    pub pods: BTreeMap<String, Pod>,
    pub nodes: Vec<String>,
    pub now: Time,
    version: u64,
}

impl World {
    pub fn new(nodes: &[(&str, &[u64])]) -> Self {
        let mut world = Self::default();
        for (name, cards) in nodes {
            add_node(&mut world.books, name, cards);
            world.nodes.push(name.to_string());
        }
        world
    }

    /// Node `a` has two cards of 24 GiB, and `b` one of 80 GiB.
    pub fn small() -> Self {
        Self::new(&[("a", &[24, 24]), ("b", &[80])])
    }

    pub fn quota(&mut self, id: &str, spec: Value) {
        self.books
            .quota_changed(Change::Apply(object(id, json!({"spec": spec}))));
    }

    pub fn create(&mut self, id: &str, share: &str, extra: Value) {
        self.pods
            .insert(id.into(), pod(id, share, self.now, &extra));
        self.patch(id, json!({}));
    }

    pub fn patch(&mut self, id: &str, mut patch: Value) {
        self.version += 1;
        patch["metadata"]["resourceVersion"] = self.version.to_string().into();
        let pod = patched(&self.pods[id], &patch);
        self.pods.insert(id.into(), pod.clone());
        self.books.pod_changed(Change::Apply(pod));
    }

    pub fn delete(&mut self, id: &str) {
        self.books.pod_changed(Change::Delete(ObjectRef::of(
            &self.pods.remove(id).unwrap(),
        )));
    }

    /// One turn of the scheduler. Gives the node.
    pub fn schedule(&mut self, id: &str) -> Result<String, Refusal> {
        let claim = Claim::of(&self.pods[id]).unwrap();
        let node = self
            .books
            .reserve(&claim, &self.nodes, false, self.now)?
            .remove(0);
        let placement = self.books.begin_bind(&claim, &node, self.now).unwrap();
        self.books.bind_ended(id, true);
        self.patch(id, binding(&node, &placement, self.now));
        Ok(node)
    }

    pub fn submit(&mut self, id: &str, share: &str, extra: Value) -> Result<String, Refusal> {
        self.create(id, share, extra);
        self.schedule(id)
    }

    /// Places pods in a namespace, named after it and numbered from 0.
    pub fn fill(&mut self, namespace: &str, shares: &[&str], extra: Value) {
        for share in shares {
            let number = self
                .pods
                .keys()
                .filter(|id| id.starts_with(&format!("{namespace}/")))
                .count();
            self.submit(&format!("{namespace}/{number}"), share, extra.clone())
                .unwrap();
        }
    }

    /// Why a new pod must wait. It must evict nobody, and is deleted again.
    pub fn why_not(&mut self, id: &str, share: &str, extra: Value) -> String {
        let refusal = self.submit(id, share, extra).unwrap_err();
        assert!(refusal.eviction.is_none(), "{refusal:?}");
        self.delete(id);
        refusal.why
    }

    pub fn wake(&mut self) -> Vec<String> {
        self.books
            .due_to_wake(99, Duration::MAX, self.now)
            .into_iter()
            .map(|id| id.uid)
            .collect()
    }

    /// The numbers of the cards of a pod's first pool.
    pub fn cards(&self, id: &str) -> Vec<u64> {
        let pools = Placement::of(&self.pods[id]).unwrap().pools;
        pools[0]
            .cards
            .iter()
            .map(|grant| grant.uuid[28..].parse().unwrap())
            .collect()
    }
}
