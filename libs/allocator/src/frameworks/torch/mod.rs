//! PyTorch on the shared allocator.
//!
//! PyTorch's pluggable allocator loses statistics, graphs and more, so its native allocator stays,
//! and is changed in two ways. In `cache`, its cache takes segments from us, and is emptied when
//! others need them. In `direct`, ordinary tensors skip that cache altogether.
//!
//! Each module uses only those listed before it.

mod library;

mod device_stats;
mod state;

mod cache;
mod stats;

mod probe;

mod direct;

mod install;

pub use self::install::install;
