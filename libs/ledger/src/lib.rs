//! The two files of a pool, and the protocol by which processes share them.
//!
//! A pool is a folder with a read-only [`limit`] and a ledger (see [`layout`]) in which each
//! process keeps an [`Account`]. The node agent reads a ledger from outside with [`reader`].
//!
//! A ledger can be shared with an *older guard*, which is one of release 0.1. It makes each change
//! under one exclusive lock, so later guards must watch for that lock.
//!
//! This crate runs inside users' processes, as part of the guard: it links nothing, allocates
//! nothing and cannot panic.

#![cfg_attr(not(test), no_std)]
#![cfg_attr(
    not(test),
    warn(clippy::indexing_slicing, clippy::unwrap_used, clippy::panic)
)]

mod error;
pub mod limit;
mod names;
pub mod reference_lock;

pub mod layout;

mod file;
pub mod reader;

mod shrinker;

mod account;

pub use account::{Account, Import};
pub use error::Error;
pub use limit::MAX_CARDS;
pub use names::{
    GUARD_FILE, JAX_DEFAULT, LEDGER_FILE, LIMIT_FILE, MAX_POOLS, NVIDIA_FOLDER, POD_DRIVER,
    POD_LIBRARIES, POD_POOL, POD_ROOT, PYTHON_FOLDERS,
};
pub use shrinker::{SHRINK_TIMEOUT, ShrinkRequest, Shrinker};
