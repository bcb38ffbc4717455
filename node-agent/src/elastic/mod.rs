//! Elastic memory: how much each elastic pool may hold at present, and which pools are parked.
//!
//! The guards do the parking, each in its own process. The agent only writes grants and orders in the
//! pools' grant files, which are also all that its successor needs. `planner/` makes the decisions, and
//! `arbiter.rs` gives it the facts and carries them out.

mod planner;

mod host_memory;
mod report;
mod source;
mod unexplained;

mod host_check;

mod arbiter;

pub use arbiter::Arbiter;
pub use report::{ElasticReport, PartReport, PodReport};
