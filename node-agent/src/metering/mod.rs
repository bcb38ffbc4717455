//! Counts the byte-seconds that each workload books and uses, for `tranche usage`.
//!
//! The figures come from the pods' placements and from the driver, never from a ledger, which a pod
//! can write. They are counted here and not by the operator, so a change of leader does not affect them.

mod meter;

mod shared;

pub use meter::Counter;
pub use shared::{Reading, SharedMeter};
