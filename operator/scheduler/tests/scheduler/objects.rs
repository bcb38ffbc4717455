//! Builders for pods, nodes and quotas. An `id` is a name, or `namespace/name`, and is the UID too.

use std::sync::Arc;

use tranche_core::{
    Bytes, Policy, Share,
    compute::{Compute, ComputeAllowance},
    elastic::Elastic,
    fit::PoolRequest,
    selector::CardSelector,
};
use tranche_scheduler::{
    AssignedCard, Assignment, BoundPod, Card, CardReport, Deletion, Event, Gate, LabelRequirement,
    LabelSelector, NodeSpec, ObjectKey, PendingPod, PodInfo, PodMeta, QuotaScope, QuotaSpec,
    ResizePatch, ResizeStatus, Scheduler, Seconds, Timestamp,
};

pub fn key(id: &str) -> ObjectKey {
    let (namespace, name) = id.split_once('/').unwrap_or(("", id));
    ObjectKey {
        namespace: namespace.into(),
        name: name.into(),
        uid: id.into(),
    }
}

pub fn uuid(node: &str, card: usize) -> String {
    let node = node.bytes().fold(0u32, |sum, byte| {
        sum.wrapping_mul(131).wrapping_add(byte.into())
    });
    format!("GPU-{node:08x}-0000-0000-0000-{card:012}")
}

/// Cards are given in GiB. One of 80 is the model `Sim 80GB`.
pub fn card_report(node: &str, cards: &[u64]) -> CardReport {
    let cards = cards.iter().enumerate().map(|(index, gib)| Card {
        uuid: uuid(node, index),
        model: format!("Sim {gib}GB"),
        capacity: Bytes::gib(*gib),
        unbooked_use: Bytes::ZERO,
    });
    CardReport {
        is_ready: true,
        serves_elastic_pods: true,
        divides_compute: true,
        cards: cards.collect(),
        ..CardReport::default()
    }
}

/// Each node has the label `name`.
pub fn node_spec(name: &str, cards: &[u64]) -> NodeSpec {
    NodeSpec {
        labels: [("name".into(), name.into())].into(),
        slices: cards.iter().sum::<u64>() * 4,
        host_memory: Bytes::gib(1024),
        ..NodeSpec::default()
    }
}

pub fn add_node(scheduler: &mut Scheduler, name: &str, cards: &[u64]) {
    scheduler.apply(Event::GpuNodeApplied(
        key(name),
        Some(card_report(name, cards)),
    ));
    scheduler.apply(Event::NodeApplied(key(name), node_spec(name, cards)));
}

pub fn with_label(key: &str, value: &str) -> LabelSelector {
    LabelSelector(vec![LabelRequirement::In(
        key.into(),
        [value.into()].into(),
    )])
}

pub struct Quota {
    key: ObjectKey,
    spec: QuotaSpec,
}

/// One that allows anything and guarantees nothing.
pub fn quota(id: &str) -> Quota {
    let key = key(id);
    let spec = QuotaSpec {
        scope: QuotaScope::Namespace(key.namespace.clone()),
        pods: LabelSelector::default(),
        cards: CardSelector::default(),
        limit: None,
        guaranteed: None,
        elastic_limit: None,
        max_per_pod: None,
        compute: ComputeAllowance::default(),
        weight: None,
        override_budgets_after: None,
    };
    Quota { key, spec }
}

/// A cluster quota for the namespaces whose label `team` is its name.
pub fn team(name: &str) -> Quota {
    quota(name).scope(QuotaScope::Cluster(with_label("team", name)))
}

/// A namespace with the label `team`.
pub fn namespace(name: &str, team: &str) -> Event {
    Event::NamespaceApplied(key(name), [("team".into(), team.into())].into())
}

impl Quota {
    pub fn scope(mut self, scope: QuotaScope) -> Self {
        self.spec.scope = scope;
        self
    }

    pub fn weight(mut self, weight: u32) -> Self {
        self.spec.weight = Some(weight);
        self
    }

    pub fn overriding_budgets_after(mut self, wait: Seconds) -> Self {
        self.spec.override_budgets_after = Some(wait);
        self
    }

    pub fn limit(mut self, share: &str) -> Self {
        self.spec.limit = Some(Share::parse_bound(share).unwrap());
        self
    }

    pub fn guaranteed(mut self, share: &str) -> Self {
        self.spec.guaranteed = Some(Share::parse_bound(share).unwrap());
        self
    }

    pub fn elastic_limit(mut self, share: &str) -> Self {
        self.spec.elastic_limit = Some(Share::parse_bound(share).unwrap());
        self
    }

    pub fn compute(mut self, max_weight: u8, allows_latency: bool) -> Self {
        self.spec.compute = ComputeAllowance {
            max_weight: Some(max_weight),
            allows_latency,
        };
        self
    }

    pub fn max_per_pod(mut self, share: &str) -> Self {
        self.spec.max_per_pod = Some(Share::parse_bound(share).unwrap());
        self
    }

    pub fn pods_labelled(mut self, key: &str, value: &str) -> Self {
        self.spec.pods = with_label(key, value);
        self
    }

    pub fn on_model(mut self, model: &str) -> Self {
        self.spec.cards.models.push(model.into());
        self
    }

    pub fn on_node(mut self, name: &str) -> Self {
        self.spec
            .cards
            .node_labels
            .insert("name".into(), name.into());
        self
    }

    pub fn event(self) -> Event {
        Event::QuotaApplied(self.key, self.spec)
    }
}

/// A pod as the API server keeps it.
#[derive(Clone)]
pub struct Pod {
    pub info: PodInfo,
    pub gate: Gate,
    pub binding: Option<Binding>,
    pub deletion: Option<Deletion>,
    pending_resize_message: Option<String>,
}

#[derive(Clone)]
pub struct Binding {
    pub node: String,
    pub assignment: Assignment,
    pub at: Timestamp,
}

/// It has one container, and one slice whatever its share.
pub fn pod(id: &str, share: &str) -> Pod {
    let meta = PodMeta {
        key: key(id),
        ..PodMeta::default()
    };
    let info = PodInfo {
        meta: Arc::new(meta),
        slices: 1,
        may_preempt: true,
        ..PodInfo::default()
    };
    let pod = Pod {
        info,
        gate: Gate::Open,
        binding: None,
        deletion: None,
        pending_resize_message: None,
    };
    pod.pool("app", share)
}

pub fn elastic(id: &str, share: &str, limit: &str) -> Pod {
    pod(id, limit).limit(limit).share(share)
}

impl Pod {
    pub fn pool(mut self, container: &str, share: &str) -> Self {
        self.info.containers.push(vec![container.into()]);
        self.info.requests.push(PoolRequest {
            share: share.parse().unwrap(),
            elastic: None,
            cards: 1,
            containers: 1,
            stages: 0..=0,
        });
        self
    }

    pub fn share(mut self, share: &str) -> Self {
        self.info.requests[0].share = Share::parse_elastic(share).unwrap();
        self
    }

    pub fn limit(mut self, limit: &str) -> Self {
        let limit = limit.parse().unwrap();
        self.info.requests[0].elastic = Some(Elastic {
            limit,
            park_after: None,
        });
        self
    }

    pub fn cards(mut self, count: usize) -> Self {
        self.info.requests[0].cards = count;
        self
    }

    /// With the slices that the webhook would give it.
    pub fn with_slices(mut self) -> Self {
        self.info.slices = tranche_core::slices::count(self.info.requests[0].share.of(Bytes::ZERO));
        self
    }

    pub fn weight(mut self, weight: u8) -> Self {
        self.info
            .compute
            .get_or_insert_with(Compute::default)
            .weight = Some(weight);
        self
    }

    pub fn latency(mut self) -> Self {
        self.info
            .compute
            .get_or_insert_with(Compute::default)
            .is_latency = true;
        self
    }

    pub fn priority(mut self, priority: i32) -> Self {
        self.meta_mut().priority = priority;
        self
    }

    pub fn never_preempting(mut self) -> Self {
        self.info.may_preempt = false;
        self
    }

    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.meta_mut().labels.insert(key.into(), value.into());
        self
    }

    pub fn apart_by(mut self, label: &str) -> Self {
        self.meta_mut().anti_affinity = Some(label.into());
        self
    }

    pub fn replica_of(mut self, owner: &str) -> Self {
        self.meta_mut().replica_of = Some(owner.into());
        self
    }

    pub fn policy(mut self, policy: Policy) -> Self {
        self.info.selector.policy = Some(policy);
        self
    }

    pub fn model(mut self, model: &str) -> Self {
        self.info.selector.models.wanted.push(model.into());
        self
    }

    pub fn gate(mut self, gate: Gate) -> Self {
        self.gate = gate;
        self
    }

    /// What deleting it with a grace period does to it.
    pub fn deleted(mut self, now: Timestamp, grace_period: Seconds) -> Self {
        self.deletion = Some(Deletion {
            deadline: now + grace_period,
            grace_period: Some(grace_period),
        });
        self
    }

    pub fn bound(mut self, node: &str, assignment: Assignment, at: Timestamp) -> Self {
        let node = node.into();
        self.binding = Some(Binding {
            node,
            assignment,
            at,
        });
        self
    }

    pub fn patched(mut self, patch: &ResizePatch) -> Self {
        if let Some(assignment) = &patch.assignment {
            self.binding.as_mut().unwrap().assignment = assignment.clone();
        }
        if let Some(condition) = &patch.condition {
            let is_pending = condition.status != ResizeStatus::Resized;
            self.pending_resize_message = is_pending.then(|| condition.message.clone());
        }
        self
    }

    pub fn is_elastic(&self) -> bool {
        self.info.requests[0].elastic.is_some()
    }

    pub fn id(&self) -> &str {
        &self.info.meta.key.uid
    }

    pub fn shared_info(&self) -> Arc<PodInfo> {
        Arc::new(self.info.clone())
    }

    /// The cards of its first pool. None until it is bound.
    pub fn assigned_cards(&self) -> &[AssignedCard] {
        match &self.binding {
            Some(binding) => &binding.assignment.pools[0].cards,
            None => &[],
        }
    }

    /// What the watch shows of it.
    pub fn event(&self) -> Event {
        let meta = self.info.meta.clone();
        let version = self.info.version.clone();
        let info = Some(self.shared_info());
        match &self.binding {
            Some(binding) => Event::PodBound(BoundPod {
                meta,
                version,
                info,
                node: binding.node.clone(),
                assignment: Some(binding.assignment.clone()),
                requested: self.info.requested(&binding.assignment),
                placed_at: binding.at,
                deletion: self.deletion,
                pending_resize_message: self.pending_resize_message.clone(),
                has_no_room: false,
            }),
            None if self.deletion.is_some() => Event::PodEnded(self.id().into()),
            None => Event::PodPending(PendingPod {
                meta,
                version,
                info,
                gate: self.gate,
                has_failed_scheduling: true,
            }),
        }
    }

    fn meta_mut(&mut self) -> &mut PodMeta {
        Arc::make_mut(&mut self.info.meta)
    }
}
