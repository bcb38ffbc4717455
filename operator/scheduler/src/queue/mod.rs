//! The pods that have no node: their order, and what each has been told.

pub mod contenders;
mod diagnoses;
pub mod feasible;
pub mod turns;
pub mod waiting;
