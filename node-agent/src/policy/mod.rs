//! The audit: compares what NVML says that each pod holds with its booking and its ledgers, and
//! acts on that.
//!
//! The guard stops ordinary programs. This catches those that get round it, and pods that take a
//! shared card with no share at all.

mod limit_status;

mod evaluator;

mod without_share;

mod unbooked_use;

pub mod audit;

mod eviction;

mod enforce;

pub use audit::Evaluation;
pub use enforce::Enforcer;
pub use eviction::{evict, write_conditions};
