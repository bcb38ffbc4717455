//! One leader that is told of each change at once.

use std::{collections::BTreeMap, convert::identity, time::Duration};

use tranche_scheduler::{
    BindOutcome, Candidates, CardReport, Event, FilterFailure, QuotaReport, Scheduler, Timestamp,
};

use crate::objects::{Pod, Quota, add_node, key, pod};

/// The node on which a pod was placed, or why it must wait.
pub type Attempt = Result<String, Box<FilterFailure>>;

#[derive(Default)]
pub struct World {
    pub scheduler: Scheduler,
    pub pods: BTreeMap<String, Pod>,
    /// Those that pass kube-scheduler's own filters.
    pub nodes: Vec<String>,
    pub now: Timestamp,
    version: u64,
}

impl World {
    pub fn new(nodes: &[(&str, &[u64])]) -> Self {
        let mut world = Self::default();
        for (name, cards) in nodes {
            add_node(&mut world.scheduler, name, cards);
            world.nodes.push(name.to_string());
        }
        world
    }

    /// Node `a` has two cards of 24 GiB, and `b` one of 80 GiB.
    pub fn small() -> Self {
        Self::new(&[("a", &[24, 24]), ("b", &[80])])
    }

    pub fn apply(&mut self, event: Event) {
        self.scheduler.apply(event);
        self.scheduler.check_invariants().unwrap();
    }

    pub fn quota(&mut self, quota: Quota) {
        self.apply(quota.event());
    }

    pub fn report(&mut self, node: &str, report: CardReport) {
        self.apply(Event::GpuNodeApplied(key(node), Some(report)));
    }

    pub fn create(&mut self, mut pod: Pod) {
        pod.info.created = self.now;
        self.store(pod);
    }

    pub fn update(&mut self, id: &str, change: impl FnOnce(Pod) -> Pod) {
        self.store(change(self.pods[id].clone()));
    }

    pub fn delete(&mut self, id: &str) {
        self.pods.remove(id).unwrap();
        self.apply(Event::PodDeleted(id.into()));
    }

    /// One turn of kube-scheduler.
    pub fn schedule(&mut self, id: &str) -> Attempt {
        let info = self.pods[id].shared_info();
        let now = self.now;
        let node = self
            .scheduler
            .filter(&info, &self.nodes, Candidates::Best, now)?
            .remove(0);
        let assignment = self.scheduler.begin_bind(&info, &node, now).unwrap();
        self.scheduler.finish_bind(id, BindOutcome::Bound);
        self.update(id, |pod| pod.bound(&node, assignment, now));
        Ok(node)
    }

    pub fn submit(&mut self, pod: Pod) -> Attempt {
        let id = pod.id().to_owned();
        self.create(pod);
        self.schedule(&id)
    }

    /// Places pods in a namespace. Their names are numbers, from 0.
    pub fn fill(&mut self, namespace: &str, shares: &[&str]) {
        self.fill_with(namespace, shares, identity);
    }

    pub fn fill_with(&mut self, namespace: &str, shares: &[&str], change: impl Fn(Pod) -> Pod) {
        let prefix = format!("{namespace}/");
        for share in shares {
            let number = self
                .pods
                .keys()
                .filter(|id| id.starts_with(&prefix))
                .count();
            self.submit(change(pod(&format!("{prefix}{number}"), share)))
                .unwrap();
        }
    }

    /// Why a new pod must wait. It must evict nobody, and is deleted again.
    pub fn why_not(&mut self, pod: Pod) -> String {
        let id = pod.id().to_owned();
        let failure = self.submit(pod).unwrap_err();
        assert!(failure.eviction.is_none(), "{failure:?}");
        self.delete(&id);
        failure.diagnosis.to_string()
    }

    /// What a pod that exists is told when kube-scheduler asks again.
    pub fn why_still(&mut self, id: &str) -> String {
        self.schedule(id).unwrap_err().diagnosis.to_string()
    }

    pub fn requeue(&mut self) -> Vec<String> {
        let pods = self.scheduler.pods_to_requeue(99, Duration::MAX, self.now);
        pods.into_iter().map(|pod| pod.uid).collect()
    }

    /// Lets the leader write. Gives what it tells the pods' owners.
    pub fn write_resize_patches(&mut self) -> String {
        let mut told = String::new();
        for patch in self.scheduler.resize_patches(self.now) {
            self.update(&patch.pod.uid, |pod| pod.patched(&patch));
            if let Some(condition) = patch.condition {
                told += &format!("{:?}: {}", condition.status, condition.message);
            }
        }
        told
    }

    /// The numbers of the cards of a pod's first pool.
    pub fn cards(&self, id: &str) -> Vec<u64> {
        let cards = self.pods[id].assigned_cards().iter();
        cards.map(|card| card.uuid[28..].parse().unwrap()).collect()
    }

    pub fn quota_report(&self, id: &str) -> QuotaReport {
        let mut reports = self.scheduler.quota_reports().into_iter();
        reports.find(|report| report.key.uid == id).unwrap()
    }

    fn store(&mut self, mut pod: Pod) {
        self.version += 1;
        pod.info.version = self.version.to_string();
        self.apply(pod.event());
        self.pods.insert(pod.id().into(), pod);
    }
}

/// Checks that nothing is booked, nominated or noted for any pod.
#[track_caller]
pub fn assert_nothing_leaked(scheduler: &Scheduler) {
    scheduler.check_invariants().unwrap();
    assert!(scheduler.is_empty());
}
