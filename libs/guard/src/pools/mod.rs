//! The pools that this process is in. A charge must fit every one of them.
//!
//! A pod's pool is at a fixed path, so nothing in the environment can take a process out of it.
//! `tranche run` adds a pool by putting a guard from that pool's folder in `LD_PRELOAD`.

mod elastic;

mod pool;

mod nested;

pub use elastic::{CardBytes, ElasticPool, Prospect};
pub use nested::{Pools, note_control_fd};
pub use pool::MemoryInfo;
