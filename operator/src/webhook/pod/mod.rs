//! The checks and edits of a pod, or a pod template, that several handlers share.

// Each group imports only from the groups above it.
pub mod claims;
pub mod kueue;
pub mod mounts;
pub mod node_name;
pub mod parking;
pub mod per_pod;
pub mod slices;
pub mod visible_devices;

pub mod checks;
pub mod own_scheduler;
