//! Measures who holds each card's memory, by NVML and by the pools' ledgers. It decides nothing.

mod unbooked_pods;

mod pod_sample;

mod sample;

mod sampler;

pub use pod_sample::{GRANULARITY, PodMemory, PodSample, PoolFiles, PoolSample};
#[cfg(test)]
pub use sample::UnbookedPod;
pub use sample::{Sample, SharedCard};
pub use sampler::{Sampler, TimedSample};
pub use unbooked_pods::PodInfo;
#[cfg(test)]
pub use unbooked_pods::tests::describe;
