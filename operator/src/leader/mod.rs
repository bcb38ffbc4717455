//! Leadership. One replica at a time, the leader, places pods and runs the controllers.
//!
//! The operator holds no election of its own: it leads while the `kube-scheduler` in its pod holds the
//! Lease. Each such period is a session, with its own [`Context`]. What is booked is kept only in the
//! leader's memory, and each session rebuilds it from the pods.

mod config;
mod fence;
mod memberships;

mod context;

mod metrics;
mod takeover;

mod session;

mod election;

pub use self::{
    config::{Config, Timing},
    context::{Context, CurrentLeader, FIELD_MANAGER, MAX_PARALLEL_WRITES, now},
    election::run,
    metrics::register_metrics,
};
#[cfg(test)]
pub use self::{fence::LeaseEpoch, session::run as run_session};
