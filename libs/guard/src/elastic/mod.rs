//! What the guard adds to a process of an elastic pool. Other processes get none of these hooks, and
//! no thread.
//!
//! - An allocation that is beyond the pool's grant asks the agent for more, and waits: `waiting.rs`.
//! - A thread parks the process when the agent orders it, and restores it: `parker.rs`. As the process
//!   does that itself, the agent's death leaves nothing half done. `moves.rs` has the steps that
//!   take its memory off the card and back.
//! - Every CUDA call passes a gate, which is closed while the process is parked. A call that waits there
//!   has the thread wake the process: `gate.rs`, `calls.rs` and `stubs.rs`.
//! - `locks.rs` does that for the calls that miss the gate, and `nvml.rs` keeps a thread that polls for
//!   metrics from doing so.

mod allocator;
mod checkpoint;
mod gate;
mod threads;

mod calls;
mod locks;
mod nvml;
mod waiting;

mod stubs;

mod moves;

mod parker;

pub use waiting::{defer, wait_in_driver};

use crate::{
    interpose::{find_function, is_driver_library},
    state::with_state,
};

/// Call this when one of the driver's libraries is being loaded, before the program can look up a function.
pub fn prepare_for_library() {
    if find_function(c"cuInit", is_driver_library).is_some() && is_elastic() {
        stubs::install();
    }
}

/// Call this when the driver has a new client, as when CUDA or NVML starts.
pub fn prepare_for_client() {
    if is_elastic() {
        locks::hook();
        stubs::install();
        nvml::hook();
    }
}

/// Call this before a CUDA context is made.
pub fn prepare_for_context() {
    if is_elastic() {
        waiting::hook();
        parker::start(locks::hook() && stubs::is_complete());
    }
}

fn is_elastic() -> bool {
    with_state(|state| state.tracker.pools.is_elastic())
}
