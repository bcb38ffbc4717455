//! `tranche doctor`: checks each part of an installation, and says what to change.
//!
//! [`nodes`], [`pods`], [`release`] and [`scheduler`] judge objects, and do no I/O. [`cluster`] fetches
//! those objects in order, and prints each result as it comes.

mod check;

mod chart_objects;
mod local;
mod nodes;
mod pods;
mod release;
mod resource_quotas;
mod scheduler;
mod test_pod;

mod cluster;

mod command;

#[cfg(test)]
mod tests;

pub use command::{Options, run};
