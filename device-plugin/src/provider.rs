//! What the plugin needs of the program that runs it.

use std::{collections::BTreeSet, error::Error, fmt};

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;

use crate::proto::ContainerAllocateResponse;

/// The numbers of some slices. Containers that run in turn can hold the same ones.
pub type Slices = BTreeSet<u64>;

/// Gives containers their pools, and remembers them across restarts.
pub trait Provider: Send + Sync + 'static {
    /// Whether [`Self::allocate`] has been called for this container. It must not block.
    fn is_allocated(&self, pod_uid: &str, container: &str) -> bool;

    /// Says what to add to a container, which now holds these slices. It may block, but the kubelet
    /// admits no other pod meanwhile.
    ///
    /// # Errors
    ///
    /// The kubelet fails the pod for good, so an error that may pass belongs in
    /// [`Self::pre_start`].
    fn allocate(
        &self,
        pod: &Pod,
        container: &str,
        slices: &Slices,
    ) -> Result<ContainerAllocateResponse>;

    /// Prepares for a start of the container that holds these slices. It may block.
    ///
    /// # Errors
    ///
    /// The kubelet shows the error on the pod, holds the container back and tries again. It is
    /// told of a [`Retryable`] error only if that lasts.
    fn pre_start(&self, slices: &Slices) -> Result<()>;
}

/// Why a container cannot start just now, where that is expected to pass within seconds.
#[derive(Debug)]
pub struct Retryable(pub String);

impl fmt::Display for Retryable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error for Retryable {}
