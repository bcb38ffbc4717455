//! Divides each card's time among its pods, by their weights, limits and classes, and estimates who
//! has had it. The guard in each process follows the compute files that are written here, also while the
//! agent is away.

mod plan;

mod gpu_time;

mod sharer;

pub use gpu_time::TimeReport;
pub use sharer::TimeSharer;
