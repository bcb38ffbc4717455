//! Bookings and the queue on a machine without Kubernetes, with no daemon and no root.
//!
//! Each job keeps a [`record`] in a file that only its user can write, in a folder that all can read
//! ([`files`]). From those and the driver's figures, anyone can work out the [`room`] on each card
//! and whose turn it is in the [`queue`]. A job then makes its own [`booking`]. No lock is shared, so
//! a process that is stopped or killed at any point holds up no other.
//!
//! The modules are listed bottom-up: each group uses only the groups above it.

pub mod enclosing;
pub mod process;
pub mod users;
mod wakeup;

pub mod record;

pub mod files;

pub mod room;

pub mod queue;

pub mod explain;
pub mod survey;

pub mod booking;

#[cfg(test)]
mod tests;
