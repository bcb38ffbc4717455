//! `tranche run`: a pool for one process tree, with no Kubernetes and no root.
//!
//! It writes the pool's files and the guard into a temporary [`folder`], leaves a [`watcher`] behind
//! to look after that, and then becomes the command.

mod folder;
mod inherited;
mod new_driver;
mod plan;

mod watcher;

mod command;

pub use command::{Options, run};
