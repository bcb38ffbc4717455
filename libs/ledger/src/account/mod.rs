//! A process's account in a ledger: its charges and queries.
//!
//! Neither waits for another process of this release, so a stopped process holds up nobody, and the
//! kernel cannot see a deadlock with the program's own locks.

mod liveness;
mod scan;

mod slot;

mod shared_blocks;

mod charges;

mod elastic;

#[cfg(test)]
mod tests;

pub use charges::{Account, Import};
pub(crate) use liveness::SlotByte;
