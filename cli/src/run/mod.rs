//! `tranche run`: a pool for one process tree, with no Kubernetes and no root.
//!
//! It gets the command its cards and its booking ([`admission`]), writes the pool's files and the guard
//! into a temporary [`folder`], leaves a [`watcher`] behind to look after both, and then becomes the
//! command. Only for `--summary` does it stay as the command's [`parent`].

mod cards;
mod compute;
mod folder;
mod fork;
mod inherited;
mod new_driver;
mod options;
mod plan;
mod summary;

mod admission;
mod parent;
pub mod resize;
mod watcher;

mod command;

pub use command::run;
pub use options::{Options, join_wait_and_time};
