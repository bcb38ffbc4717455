//! Why a pod is Pending, and where it would fit.
//!
//! The operator's own answer is as old as the scheduler's last attempt, so these files repeat its
//! arithmetic on a [`Snapshot`](crate::model::snapshot::Snapshot). Nothing here does I/O.

pub mod capacity;
mod eligibility;

pub mod request;

pub mod moves;
pub mod pending;
pub mod rollout;
