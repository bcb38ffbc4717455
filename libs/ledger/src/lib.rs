//! The files of a pool, and the protocol by which processes share them.
//!
//! A pool is a folder with a read-only [`limit`] and a ledger (see [`layout`]) in which each
//! process keeps an [`Account`]. The node agent reads a ledger from outside with [`reader`].
//!
//! An elastic pool also has a read-only [`grant`]. Each of its processes is a [`Member`], which says in
//! the ledger what it needs. The agent reads that with [`demand`].
//!
//! On a card whose time is shared by weights or limits, a pool also has a read-only [`compute`] file, and
//! its processes report their [`activity`] in the ledger.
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

pub mod activity;
pub mod compute;
pub mod grant;
pub mod layout;

mod members;

mod file;
pub mod reader;

mod shrinker;

mod account;

pub mod demand;

pub use account::{Account, Import};
pub use error::Error;
pub use limit::MAX_CARDS;
pub use members::{ELASTIC_SIZE, Member, Obstacle, Phase};
pub use names::{
    COMPUTE_FILE, GRANT_FILE, GUARD_FILE, JAX_DEFAULT, LEDGER_FILE, LIMIT_FILE, MAX_POOLS,
    NVIDIA_FOLDER, POD_DRIVER, POD_LIBRARIES, POD_POOL, POD_ROOT, PYTHON_FOLDERS,
};
pub use shrinker::{SHRINK_TIMEOUT, ShrinkRequest, Shrinker};
