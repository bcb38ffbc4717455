//! Chooses a node and cards for each pod, within its quotas.
//!
//! Nothing here does I/O or knows a Kubernetes type. The [`Scheduler`] is told of each change in the
//! cluster as an [`Event`], and answers with the writes to make. The operator keeps it under one lock,
//! so cards and quotas are checked and booked in one step.
//!
//! The state has two parts. The cache has the nodes, the quotas and what each pod has booked, and is
//! the only code that changes a total. The queue has the pods that wait. Every question, such as
//! "would this pod fit if those were gone?", is asked of a read-only snapshot of the cache.
//!
//! A card is chosen along this path:
//!
//! 1. kube-scheduler's `/filter` call reaches `cycle::filter`, which asks `decision::decide`.
//! 2. `score` ranks the nodes, and `search` works out what each card of one has free for the pod.
//! 3. `tranche_core::fit::best` **picks the cards** of that node, by the pod's policy.
//! 4. `fairness` has the pod wait if it is another team's turn. `preferences` may move it, to spread
//!    replicas or to leave a card to a waiting pod.
//! 5. The choice is *reserved* for a few seconds. A pod with node preferences of its own is offered
//!    every node that fits, so kube-scheduler may take another.
//! 6. The `/bind` call reaches `cycle::begin_bind`. It keeps the reserved cards if it can, and
//!    otherwise chooses again on the node that it is given.
//!
//! An elastic pod takes the same path. It books its share, but needs room for its limit, within the
//! further bounds in `elastic`.
//!
//! A pod that does not fit may get a *nomination*, as in kube-scheduler: memory on one node that is
//! kept for it while other pods leave. Messages to users call that memory reserved too.
//!
//! Each group of modules below imports only from itself and the groups above it.

#![forbid(unsafe_code)]

// What the scheduler is told.
mod types;

// The state.
mod cache;
mod queue;

// Where a pod fits.
mod elastic;
mod quota;
mod score;
mod search;
mod snapshot;

// Functions of a snapshot that return a plan or a report.
mod autoscaling;
mod availability;
mod backing;
mod decision;
mod explain;
mod fairness;
mod maintenance;
mod nomination;
mod other_schedulers;
mod preemption;
mod preferences;
mod reports;
mod resize;
mod scale_down;
mod starvation;
mod victims;

// The steps that act on a plan.
mod cycle;
mod requeue;

// The entry points.
mod scheduler;

pub use self::{
    autoscaling::{FragmentedPod, GatedPod, INSTANCE_TYPE},
    availability::CardGroup,
    backing::Backing,
    cache::store::BindOutcome,
    cycle::{Candidates, FilterFailure, NodeVictims},
    maintenance::{PodOnFailedCard, TaintAction, TaintChange},
    other_schedulers::Prospect,
    preemption::{Eviction, EvictionCause},
    queue::waiting::RequeueFailure,
    reports::{QuotaReport, Stats},
    resize::{ResizeCondition, ResizePatch, ResizeStatus},
    scheduler::Scheduler,
    types::{
        assignment::{AssignedCard, AssignedPool, Assignment, Requested},
        event::Event,
        labels::{LabelRequirement, LabelSelector, Labels},
        node::{Card, CardReport, CardUsage, NodeSpec, PodUsage, ScaleDown, StuckResize, Taint},
        object::{ObjectKey, PodUid, Seconds, Timestamp},
        pod::{BoundPod, Deletion, Gate, PendingPod, PodInfo, PodMeta},
        specs::{PdbSpec, QuotaScope, QuotaSpec, Settings},
    },
};
