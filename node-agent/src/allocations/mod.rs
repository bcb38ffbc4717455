//! What each container has been allocated, and the files that it needs in order to start.
//!
//! The [`Manager`] is the only writer. Everything else reads a [`Snapshot`].

mod record;

mod placed_pod;

mod snapshot;

mod library_store;

mod checkpoint;

mod files;

mod admission;

mod resize;

mod driver_limits;

mod recovery;

mod manager;

pub mod gc;

pub use admission::{Clearances, MemoryStillHeld};
pub use checkpoint::read_records;
pub use manager::{LostRecord, Manager};
pub use placed_pod::PlacedPod;
pub use record::{ContainerKey, PodRecord, Slices};
pub use recovery::DeliveredEdits;
pub use snapshot::Snapshot;
