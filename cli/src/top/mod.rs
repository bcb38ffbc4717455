//! `tranche top`: who uses what.
//!
//! [`cluster`] or [`local`] makes a [`view::View`], which is printed as JSON or by [`table`].

mod view;

mod cluster;
mod local;
mod table;

mod command;

#[cfg(test)]
mod tests;

pub use command::{Options, run};
