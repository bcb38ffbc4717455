//! Shares, placement and quota arithmetic, as pure functions over whole bytes.

#![forbid(unsafe_code)]

mod bytes;
pub mod fit;
pub mod share;
pub mod slices;

pub use bytes::Bytes;
pub use share::Share;

/// What a CUDA context costs on the hungriest card measured (Hopper), rounded up.
pub const CUDA_CONTEXT: Bytes = Bytes::mib(530);

/// Advice for a share that one CUDA context would fill more than half of.
pub fn context_warning(share: Bytes) -> Option<String> {
    (share < Bytes::gib(1)).then(|| {
        format!(
            "a CUDA context takes up to {CUDA_CONTEXT} in each process, which leaves little or \
             nothing of {share}; 1Gi or more is safer"
        )
    })
}
