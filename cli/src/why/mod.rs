//! `tranche why`: what has happened to a pod or a workload, and how to fix it.
//!
//! [`command`] fetches objects. [`pod`] and [`workload`] turn those into [`finding::Finding`]s with
//! the help of the files above them, and do no I/O.

mod finding;
mod placed;
mod subject;

mod containers;
mod evictions;
mod parking;
mod pending;
mod resizing;

mod refusals;
mod running;

mod pod;

mod workload;

mod command;

#[cfg(test)]
mod tests;

pub use command::{Options, run};
