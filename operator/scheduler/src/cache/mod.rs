//! Who has booked what.
//!
//! Each pod that has anything on a node has one [`Booking`](booking::Booking), kept with that
//! node, and its [`PodState`](booking::PodState) says how far the pod has got. Everything else here
//! is a total or an index over the bookings. Only the methods of [`Cache`](store::Cache) change
//! them, and `invariants` checks them against a recount.

pub mod booking;
pub mod card_types;
pub mod pdbs;

pub mod node_info;
pub mod selection;

mod outline;

pub mod nodes;

pub mod indexes;
pub mod quota;

pub mod namespace;

pub mod quotas;

pub mod store;

mod invariants;
pub mod teams;
