//! Decides on grants, and on making room. Nothing here does I/O or reads a clock.
//!
//! The bookings on a card and the bursts that are reserved there never sum to more than the card, once
//! the bookings are admitted. Whatever a pool writes in its ledger, only the planner raises what is
//! reserved for it.

mod card;
mod pool;

mod room;

mod plan;

#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

pub use card::{Card, Measurement};
pub use plan::{Outcome, Planner};
pub use pool::{Failure, Part, Pool};
