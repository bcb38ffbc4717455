//! The machine itself: its driver, its cards and the files of pools. Nothing here talks to
//! Kubernetes, so the commands that run on a bare machine use it too.

pub(crate) mod root;

pub(crate) mod cgroup;

mod processes;

pub mod driver;

pub(crate) mod cgroup_limit;

mod graphics;

pub(crate) mod installation;

pub mod pool_files;

pub(crate) mod ledger_volume;

pub(crate) mod libraries;

pub mod self_test;

pub mod compute_test;

pub(crate) mod reexec;

pub use libraries::{Libraries, python_variables};
