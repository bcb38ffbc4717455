//! The ioctls by which memory passes to other processes: through a descriptor, or by its handle.
//!
//! Such memory is charged once to the pool that made it, and once to each other pool that holds it.
//! See [`tranche_ledger::reference_lock`].

mod by_handle;
mod control;
mod origin;

mod export;
mod import;

pub use by_handle::{open_by_handle, share_by_handle};
pub use export::{export_object, export_objects};
pub use import::{import_object, import_objects};
