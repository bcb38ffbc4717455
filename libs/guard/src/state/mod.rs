//! What the guard knows about this process: its RM objects, and their charges in its pools.
//!
//! Nothing here calls the driver. The hooks do that, between calls of [`with_state`].

mod object_table;
mod refusal_log;

mod tracker;

mod compute_groups;
mod first_total;
mod managed;
pub mod sharing;

mod process;

mod lock;

pub use compute_groups::{ComputeGroup, MAX_GROUPS};
pub use lock::{with_elastic, with_state};
pub use object_table::{Key, Role};
pub use process::ProcessState;
