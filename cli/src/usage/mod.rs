//! `tranche usage`: what each team has booked, used and wasted over a period, and what that costs.
//!
//! The agents count, and Prometheus keeps the history. [`totals`], [`teams`] and [`gaps`] read it,
//! [`report`] adds it up, and [`output`] prints it.

mod period;
mod prices;

mod prometheus;

mod gaps;
mod teams;

mod totals;

mod report;

mod output;

mod command;

pub use command::{Options, run};
