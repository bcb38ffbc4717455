//! Translates between API objects and the scheduler's plain types, in both directions.
//!
//! A `*_event` function turns one step of a watch into an event for the scheduler. It runs outside the
//! scheduler's lock. The rest turns the scheduler's plans back into what the API server stores.

mod objects;
mod placements;

mod nodes;
mod pdbs;
mod pods;
mod quotas;

mod quota_statuses;

mod applied_quotas;
mod awaiting_claims;
mod partial_claims;
mod unplaced_pods;
mod unstarted_pods;

#[cfg(test)]
mod tests;

pub use self::{
    applied_quotas::{AppliedKey, AppliedQuotas},
    awaiting_claims::AwaitingClaims,
    nodes::{gpu_node_event, node_event, taint_key},
    objects::object_ref,
    partial_claims::PartialClaims,
    pdbs::pdb_event,
    placements::placement,
    pods::{eviction_reason, pod_event, pod_info, resize_reason},
    quota_statuses::QuotaStatuses,
    quotas::{cluster_quota_event, default_quota_event, namespace_event, quota_event},
    unplaced_pods::{UnplacedPod, UnplacedPods},
    unstarted_pods::{UnstartedPod, UnstartedPods},
};
