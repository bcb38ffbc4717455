//! Counts the byte-seconds that each workload books and uses, for `tranche usage`.
//!
//! The figures come from the pods' placements and from the driver, never from a ledger, which a pod
//! can write. The one exception is parked memory, of which the driver says nothing. They are counted here and not by the operator, so a change of leader does not affect them.

mod meter;

mod shared;

pub use meter::Counter;
pub use shared::{Reading, SharedMeter};
