//! One backend for each device, started at its first use and kept to its configuration.
//!
//! Each module uses only those listed before it.

mod state;

mod registry;

mod usage;

mod trim;

mod holders;

mod out_of_memory;

mod blocks;

pub use self::{
    blocks::{block_around, free, give_to_cache, heap_of, with_block},
    holders::{LiveBlock, watch},
    registry::{any_started, configure, enable_peer_access, if_started, index, start, started},
    state::Device,
    trim::{
        flush_framework_cache, set_out_of_memory_callback, trim_all, trim_all_within,
        trim_backends, trim_backends_until,
    },
    usage::{usage, usage_in_pod},
};
