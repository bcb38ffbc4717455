//! The scheduler's whole interface.

use std::{
    cmp::Reverse,
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use tranche_core::{Bytes, unschedulable::Unschedulable};

use crate::{
    autoscaling::{self, FragmentedPod, GatedPod},
    availability::{self, CardGroup},
    cache::{
        booking::PodState,
        store::{BindOutcome, Cache},
    },
    cycle::{self, Candidates, FilterFailure, NodeVictims},
    maintenance::{self, PodOnFailedCard, TaintChange},
    other_schedulers::{self, Prospect},
    preemption::Eviction,
    queue::waiting::{Queue, RequeueFailure},
    reports::{self, QuotaReport, Stats},
    requeue,
    resize::{self, ResizePatch},
    scale_down,
    snapshot::Snapshot,
    types::{
        assignment::Assignment,
        event::Event,
        node::ScaleDown,
        object::{ObjectKey, Seconds, Timestamp},
        pod::{Gate, PodInfo},
        specs::Settings,
    },
};

/// How long a resize's patch is given before it is made again.
const RESIZE_PATCH_TIMEOUT: Seconds = 2;
/// How often the figures in a resize's reason for waiting are brought up to date.
const RESIZE_MESSAGE_PERIOD: Seconds = 10;

/// One leader's view of the cluster.
#[derive(Default)]
pub struct Scheduler {
    cache: Cache,
    queue: Queue,
}

impl Scheduler {
    /// One that knows of nothing yet.
    pub fn new(settings: Settings) -> Self {
        Self {
            cache: Cache::new(settings),
            queue: Queue::default(),
        }
    }

    /// Takes in a change in the cluster.
    pub fn apply(&mut self, event: Event) {
        let Self { cache, queue } = self;
        match event {
            Event::PodPending(pod) => queue.observe(pod),
            Event::PodBound(pod) => {
                queue.forget(&pod.meta.key.uid);
                cache.apply_bound_pod(pod);
            }
            Event::PodEnded(uid) => {
                queue.forget(&uid);
                cache.release(&uid);
            }
            Event::PodDeleted(uid) => {
                queue.forget(&uid);
                cache.delete_pod(&uid);
            }
            Event::PodsListed(began) => cache.release_assumed_before(began),
            Event::NodeApplied(key, spec) => cache.apply_node(key, spec),
            Event::NodeDeleted(key) => cache.delete_node(&key),
            Event::GpuNodeApplied(key, report) => cache.apply_gpu_node(key, report),
            Event::GpuNodeDeleted(key) => cache.delete_gpu_node(&key),
            Event::NamespaceApplied(key, labels) => cache.apply_namespace(key, labels),
            Event::NamespaceDeleted(key) => cache.delete_namespace(key),
            Event::QuotaApplied(key, spec) => cache.apply_quota(key, spec),
            Event::QuotaDeleted(key) => cache.delete_quota(&key),
            Event::PdbApplied(spec) => cache.apply_pdb(spec),
            Event::PdbDeleted(key) => cache.delete_pdb(&key),
        }
    }

    /// Whether it knows of no pod.
    pub fn is_empty(&self) -> bool {
        self.cache.indexes().node_of.is_empty() && self.queue.is_empty()
    }

    /// Counts everything again, and says which total or index disagrees, if any does.
    pub fn check_invariants(&self) -> Result<(), String> {
        self.cache.check_invariants()?;
        self.queue.check_invariants()
    }
}

/// Placing a pod.
impl Scheduler {
    /// Whether a namespace's quotas cannot be told yet, because the watch has yet to show it. Its
    /// pods must not be placed until then.
    pub fn awaits_namespace(&self, name: &str) -> bool {
        self.cache.quotas().awaits_namespace(name)
    }

    /// The names of those nodes that the pod should be offered. The first is reserved for it for a few
    /// seconds, so that the pods of a burst do not all choose the same gap.
    ///
    /// A pod that does not fit is queued. The caller must carry out the failure's eviction, or report
    /// [`Self::eviction_failed`].
    pub fn filter(
        &mut self,
        pod: &Arc<PodInfo>,
        nodes: &[impl AsRef<str>],
        candidates: Candidates,
        now: Timestamp,
    ) -> Result<Vec<String>, Box<FilterFailure>> {
        cycle::filter(
            &mut self.cache,
            &mut self.queue,
            pod,
            nodes,
            candidates,
            now,
        )
    }

    /// The version of a pod for which room is reserved, if any is.
    pub fn reserved_pod(&self, uid: &str) -> Option<Arc<PodInfo>> {
        match self.cache.state(uid)? {
            PodState::Reserved { pod, .. } => Some(pod.clone()),
            _ => None,
        }
    }

    /// Chooses cards on a node and books them, against the quotas, until [`Self::finish_bind`].
    ///
    /// It needs no earlier [`Self::filter`], so the node may have been chosen by anyone.
    pub fn begin_bind(
        &mut self,
        pod: &PodInfo,
        node: &str,
        now: Timestamp,
    ) -> Result<Assignment, Unschedulable> {
        cycle::begin_bind(&mut self.cache, &mut self.queue, pod, node, now)
    }

    /// Records the API server's answer to a bind.
    pub fn finish_bind(&mut self, uid: &str, outcome: BindOutcome) {
        self.cache.finish_bind(uid, outcome);
    }

    /// Records that a bind was refused because the pod had changed. Its room is kept for the next
    /// try, since other pods may have been evicted to make it.
    pub fn reserve_again(&mut self, pod: &Arc<PodInfo>, now: Timestamp) {
        cycle::reserve_again(&mut self.cache, pod, now);
    }

    /// To the pods that kube-scheduler would evict from each node for their CPU or memory, adds those
    /// that must also go to free a card. A node on which that cannot be done is dropped.
    pub fn preempt(
        &self,
        pod: &PodInfo,
        proposals: Vec<NodeVictims>,
        now: Timestamp,
    ) -> Vec<NodeVictims> {
        cycle::complete_victims(&self.cache, &self.queue, pod, proposals, now)
    }

    /// Takes back an eviction of which only the first `evicted` victims went, and ends the preemptor's
    /// nomination. `refused` is the index of the victim that the API server would not evict, which is
    /// then left alone for a while.
    pub fn eviction_failed(
        &mut self,
        eviction: &Eviction,
        evicted: usize,
        refused: Option<usize>,
        now: Timestamp,
    ) {
        cycle::eviction_failed(&mut self.cache, eviction, evicted, refused, now);
    }
}

/// The writes that the controllers should make.
impl Scheduler {
    /// Looks at the queued pods that are due, for about `time_limit`, and keeps their nominations up to
    /// date. Gives up to `most` for which room can now be found or made.
    ///
    /// This is also what ends reservations, so it must be called about once a second.
    pub fn pods_to_requeue(
        &mut self,
        most: usize,
        time_limit: Duration,
        now: Timestamp,
    ) -> Vec<ObjectKey> {
        requeue::pods_to_requeue(&mut self.cache, &mut self.queue, most, time_limit, now)
    }

    /// Lets the pods behind one that could not be requeued have their turn.
    pub fn requeue_failed(&mut self, uid: &str, failure: RequeueFailure, now: Timestamp) {
        self.queue.record_failure(uid, failure, now);
    }

    /// The writes that resizes now call for. The growth that they allow is booked from now on, until
    /// the watch shows the pod in any later version.
    pub fn resize_patches(&mut self, now: Timestamp) -> Vec<ResizePatch> {
        let due = self.cache.resizes().filter(|resize| resize.retry_at <= now);
        let mut due: Vec<_> = due
            .map(|resize| (resize.pod.clone(), resize.seen))
            .collect();
        due.sort_by_key(|(pod, seen)| (Reverse(pod.meta.priority), *seen));

        let mut patches = Vec::new();
        for (pod, _) in due {
            let uid = pod.uid();
            let Some(patch) = resize::plan(&Snapshot::of(&self.cache), uid, now) else {
                continue;
            };
            if let Some(assignment) = &patch.assignment {
                self.cache.book_growth(uid, &pod.requested(assignment));
            }
            self.cache
                .defer_resize(uid, now + RESIZE_PATCH_TIMEOUT, now + RESIZE_MESSAGE_PERIOD);
            patches.push(patch);
        }
        patches
    }

    /// Each pod that has only the quota gate left, and whether its quotas now have room for it.
    pub fn gated_pods(&self, now: Timestamp) -> Vec<GatedPod> {
        autoscaling::gated_pods(&Snapshot::of(&self.cache), &self.queue, now)
    }

    /// Up to `most` of the pods that a node autoscaler would wrongly think to fit.
    pub fn fragmented_pods(&self, most: usize) -> Vec<FragmentedPod> {
        autoscaling::fragmented_pods(&Snapshot::of(&self.cache), &self.queue, most)
    }

    /// The nodes whose mark for autoscalers is wrong, and what it should be.
    pub fn scale_down_changes(&self) -> Vec<(String, ScaleDown)> {
        scale_down::changes(self.cache.nodes())
    }

    /// The same for a cluster with no autoscaler, where no node should have the mark.
    pub fn scale_down_marks_to_clear(&self) -> Vec<(String, ScaleDown)> {
        let blocked = scale_down::blocked(self.cache.nodes());
        blocked
            .map(|node| (node.clone(), ScaleDown::Allowed))
            .collect()
    }

    /// The nodes that take pods, but that Cluster Autoscaler would take to be unready.
    pub fn nodes_unready_to_autoscaler(&self) -> Vec<String> {
        autoscaling::seemingly_unready(self.cache.nodes())
    }

    /// The taints that nodes lack, or should no longer have.
    pub fn taint_changes(&self) -> Vec<TaintChange> {
        maintenance::taint_changes(self.cache.nodes())
    }

    /// The pods that have yet to be told to leave nodes whose drivers are to be replaced.
    pub fn pods_blocking_upgrades(&self) -> Vec<ObjectKey> {
        maintenance::pods_blocking_upgrades(self.cache.nodes())
    }

    /// The pods that have yet to be told to leave a card that has failed.
    pub fn pods_on_failed_cards(&self) -> Vec<PodOnFailedCard> {
        maintenance::pods_on_failed_cards(self.cache.nodes())
    }

    /// The parked pods that cannot be woken for lack of room, and have yet to be told to leave.
    pub fn pods_with_no_room(&self) -> Vec<ObjectKey> {
        maintenance::pods_with_no_room(self.cache.nodes())
    }

    /// Where each quota stands.
    pub fn quota_reports(&self) -> Vec<QuotaReport> {
        reports::quota_reports(&self.cache, &self.queue)
    }

    /// The most that is free on one card, for each group of cards that quotas treat alike.
    pub fn card_groups(&self) -> Vec<CardGroup> {
        availability::card_groups(&Snapshot::of(&self.cache))
    }

    /// What is booked on each node that has any booking, by its name.
    pub fn booked_by_node(&self) -> Vec<(String, Bytes)> {
        reports::booked_by_node(&self.cache)
    }

    /// The name of each namespace, and of its team. One that is in no team has `namespace/NAME`.
    pub fn teams(&self) -> Vec<(String, String)> {
        reports::teams(&self.cache)
    }

    /// How many pods are booked, and how many wait.
    pub fn stats(&self, now: Timestamp) -> Stats {
        reports::stats(&self.cache, &self.queue, now)
    }
}

/// For pods that keep their own scheduler.
impl Scheduler {
    /// Keeps room for a pod on the node that its scheduler has chosen, for [`Self::begin_bind`].
    pub fn reserve_on(
        &mut self,
        pod: &Arc<PodInfo>,
        node: &str,
        now: Timestamp,
    ) -> Result<(), Unschedulable> {
        cycle::reserve_on(&mut self.cache, &mut self.queue, pod, node, now)
    }

    /// Whether a pod fits anywhere, and where its scheduler would wrongly think so.
    pub fn prospect(&self, pod: &PodInfo) -> Prospect {
        other_schedulers::prospect(&Snapshot::of(&self.cache), pod)
    }

    /// The nodes that advertise the wrong number of slices for pods with claims, each with the right one.
    pub fn claimed_slice_changes(&self, are_advertised: bool) -> Vec<(String, Option<u64>)> {
        other_schedulers::claimed_slice_changes(self.cache.nodes(), are_advertised)
    }

    /// Each node's name with each of its labels that has this prefix.
    pub fn node_labels_with_prefix(&self, prefix: &str) -> BTreeSet<(String, String)> {
        other_schedulers::labels_with_prefix(self.cache.nodes(), prefix)
    }
}

/// What a new leader needs, to fence off the writes of an earlier one.
impl Scheduler {
    /// The pods for which an earlier leader may have a bind or a growth on its way, each with the
    /// version that such a write would name.
    pub fn pods_to_fence(&self) -> Vec<(ObjectKey, String)> {
        let pending = self.queue.pending().filter(|pod| pod.gate == Gate::Open);
        let resizing = self.cache.resizes().filter(|resize| resize.is_due());
        pending
            .map(|pod| (&pod.meta, &pod.version))
            .chain(resizing.map(|resize| (&resize.pod.meta, &resize.pod.version)))
            .map(|(meta, version)| (meta.key.clone(), version.clone()))
            .collect()
    }

    /// Whether one of those pods is still in that version.
    pub fn is_unfenced(&self, uid: &str, version: &str) -> bool {
        let resize = self.cache.resize(uid);
        self.seen_at(uid, version).is_some()
            || resize.is_some_and(|resize| resize.pod.version == version)
    }

    /// When the watch showed a pending pod in this version, unless it has shown another since.
    pub fn seen_at(&self, uid: &str, version: &str) -> Option<Instant> {
        self.queue.seen_at(uid, version)
    }
}
