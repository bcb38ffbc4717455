//! Which of the node's cards are shared, and how much of each.
//!
//! The administrator's selection, the cards' health, other device plugins and the driver's
//! self-test each have a say. [`Tracker`] gathers them, and publishes an
//! [`Inventory`].

mod selection;

mod fault;

mod foreign_plugins;

mod cards;

mod health;

mod driver_test;

mod compute_check;

mod tracker;

pub use cards::Inventory;
pub use foreign_plugins::may_name_card;
pub use health::{XidCounts, forget as forget_health, rescan::SUBCOMMAND as LIST_CARDS};
pub use tracker::Tracker;
