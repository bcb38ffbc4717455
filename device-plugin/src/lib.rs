//! The device plugin: advertises slices to the kubelet, and learns which container each call is for.
//!
//! What a container then gets is up to a [`Provider`].

#![forbid(unsafe_code)]

mod admission;
mod checkpoint;
mod kubelet;
mod partial_pod;
mod registration;
mod service;

/// The kubelet's protocols.
#[allow(
    clippy::all,
    clippy::cast_possible_wrap,
    missing_docs,
    dead_code,
    reason = "generated"
)]
pub mod proto {
    tonic::include_proto!("v1beta1");
    tonic::include_proto!("v1");
}

use k8s_openapi::api::core::v1::Pod;

pub use checkpoint::{Allocation, allocations};
pub use kubelet::Kubelet;
pub use proto::{CdiDevice, ContainerAllocateResponse, ContainerDevices, DeviceSpec, Mount};
pub use registration::{has_other_plugins, serve};

/// Gives containers their pools. It remembers them across restarts.
pub trait Provider: Send + Sync + 'static {
    /// Whether [`Self::assign`] has been called for this container.
    fn has_assigned(&self, pod_uid: &str, container: &str) -> bool;

    /// Says what to add to a container, which now holds these slices. It must be quick, because the
    /// whole node waits.
    ///
    /// # Errors
    ///
    /// The kubelet fails the pod for good, so a refusal that may pass belongs in [`Self::prepare`].
    fn assign(
        &self,
        pod: &Pod,
        container: &str,
        slices: &Slices,
    ) -> anyhow::Result<ContainerAllocateResponse>;

    /// Makes ready for a start of the container that holds these slices.
    ///
    /// # Errors
    ///
    /// The kubelet shows the error on the pod, holds the container back and tries again. It is
    /// told of a [`NotYet`] only if that lasts.
    fn prepare(&self, slices: &Slices) -> anyhow::Result<()>;
}

/// Why a container cannot start just now, where that is expected to pass within seconds.
#[derive(Debug)]
pub struct NotYet(pub String);

impl std::fmt::Display for NotYet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for NotYet {}

/// The numbers of some slices. Containers that run in turn can hold the same ones.
pub type Slices = std::collections::BTreeSet<u64>;
