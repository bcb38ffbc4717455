//! Measures who holds each card's memory, by NVML and by the pools' ledgers. It decides nothing.

mod pod_info;

mod pod_sample;

mod sample;

mod sampler;

pub use pod_info::PodInfo;
#[cfg(test)]
pub use pod_info::tests::describe;
pub use pod_sample::{GRANULARITY, PodMemory, PodSample, PoolFiles, PoolSample};
#[cfg(test)]
pub use sample::UnbookedPod;
pub use sample::{Sample, SharedCard};
pub use sampler::{Sampler, TimedSample};
