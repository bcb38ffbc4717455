//! Who has a block.

use std::fmt;

use tranche_heap::{Label, MAX_HOLDERS};

/// The way by which a block was allocated. The Python package knows each by its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    /// The C functions, and `tranche.empty`.
    Other,
    Cupy,
    Jax,
    Numba,
    Rmm,
    Tensorflow,
    Tensorrt,
    /// A tensor that skips PyTorch's cache.
    Torch,
    /// A segment of that cache.
    TorchCache,
}

const _: () = assert!(Holder::ALL.len() <= MAX_HOLDERS);

impl Holder {
    pub const ALL: [Self; 9] = [
        Self::Other,
        Self::Cupy,
        Self::Jax,
        Self::Numba,
        Self::Rmm,
        Self::Tensorflow,
        Self::Tensorrt,
        Self::Torch,
        Self::TorchCache,
    ];

    pub fn from_number(number: u8) -> Self {
        let known = Self::ALL.get(usize::from(number));
        known.copied().unwrap_or(Self::Other)
    }

    /// The holder that a user is shown: both of PyTorch's count as one.
    pub fn shown_for(label: Label) -> Self {
        match Self::from_number(label.holder) {
            Self::TorchCache => Self::Torch,
            holder => holder,
        }
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Other => "other",
            Self::Cupy => "cupy",
            Self::Jax => "jax",
            Self::Numba => "numba",
            Self::Rmm => "rmm",
            Self::Tensorflow => "tensorflow",
            Self::Tensorrt => "tensorrt",
            Self::Torch | Self::TorchCache => "torch",
        })
    }
}
