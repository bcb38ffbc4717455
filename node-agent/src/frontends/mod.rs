//! How the kubelet reaches the allocations. Only a front end sees the kubelet's protocol: it turns
//! the kubelet's calls into a pod and a container, and their edits into the kubelet's messages.

mod slices;

pub mod device_plugin;
pub mod dra;
