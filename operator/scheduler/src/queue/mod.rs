//! The pods that have no node: their order, and what each has been told.

mod diagnoses;

pub mod waiting;
