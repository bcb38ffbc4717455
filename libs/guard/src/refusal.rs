//! Why memory is refused, and how the user is told.

use core::fmt;

use tranche_ledger::{
    Error, GUARD_FILE, LEDGER_FILE, LIMIT_FILE, MAX_POOLS, POD_POOL,
    layout::{SHARED_BLOCKS, SLOTS},
    limit::Uuid,
};

use crate::units::MIB;

/// A request that has been refused.
#[derive(Clone, Copy)]
pub struct Refusal {
    /// What it asked for, or zero if that is not known.
    pub bytes: u64,
    pub reason: Reason,
}

/// Why a request is refused. `folder` is that of the pool that was in the way.
#[derive(Clone, Copy)]
pub enum Reason {
    OverLimit {
        folder: &'static [u8],
        card_index: usize,
        used: u64,
        limit: u64,
        is_elastic: bool,
    },
    /// It fits an elastic pool's limit, but not its grant.
    OverGrant(Shortage),
    /// The limit file does not list the card.
    UnlistedCard {
        card: Uuid,
    },
    UnknownCard,
    UnknownCall {
        number: u32,
    },
    /// See `state/first_total.rs`.
    PastFirstTotal {
        card: Uuid,
        first_total: u64,
    },
    BadLimit {
        folder: &'static [u8],
    },
    BadLedger {
        folder: &'static [u8],
        error: Error,
    },
    NoPool,
    NoHostMemory,
    NestedTooDeep,
}

/// What a process lacks of a grant.
#[derive(Clone, Copy)]
pub struct Shortage {
    pub card_index: usize,
    /// All that the process would hold of the card with the request.
    pub needs: u64,
}

impl Reason {
    pub fn refusing(self, bytes: u64) -> Refusal {
        Refusal {
            bytes,
            reason: self,
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.bytes.div_ceil(MIB) {
            0 => write!(f, "refused GPU memory: {}", self.reason),
            mib => write!(f, "refused {mib} MiB of GPU memory: {}", self.reason),
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::OverLimit {
                folder,
                used,
                limit,
                is_elastic,
                ..
            } => write!(
                f,
                "{} MiB of the {} MiB limit are in use. The program may free cached memory and \
                 carry on. If it fails instead, raise {}.",
                used.div_ceil(MIB),
                limit / MIB,
                limit_setting(folder, is_elastic)
            ),
            Self::OverGrant(_) => f.write_str(
                "the request is within the pod's limit, but beyond its share, and no room could be \
                 made for it on the card. To be sure of the memory, raise the pod's \
                 tranche.dev/gpu-memory annotation.",
            ),
            Self::UnlistedCard { card } => write!(
                f,
                "this process has no share of {card}. Use only the cards that it was given."
            ),
            Self::UnknownCard => f.write_str(
                "the NVIDIA driver did not say which card the request is for. Run `tranche doctor` \
                 to check that Tranche supports this driver.",
            ),
            Self::UnknownCall { number } => write!(
                f,
                "the driver's call {number:#x} has a size that this release of Tranche does not \
                 know. Upgrade Tranche, or use an NVIDIA driver that it supports."
            ),
            Self::PastFirstTotal { first_total, .. } => write!(
                f,
                "PyTorch's expandable segments can hold no tensor over the {} MiB that the process \
                 started with; restart it to use the new limit.",
                first_total / MIB
            ),
            Self::BadLimit { folder } => write!(
                f,
                "{}/{LIMIT_FILE} is missing or damaged, so the limit is not known. {}",
                folder_name(folder),
                how_to_start_again(folder)
            ),
            Self::BadLedger {
                error: Error::Full, ..
            } => write!(
                f,
                "at most {SLOTS} processes can use the GPU under one limit, with {SHARED_BLOCKS} \
                 blocks shared among them. Run fewer processes, or free some shared blocks."
            ),
            Self::BadLedger {
                folder,
                error: Error::System(errno),
            } => write!(
                f,
                "{}/{LEDGER_FILE}, which counts the GPU memory in use, cannot be opened or locked \
                 (errno {}).",
                folder_name(folder),
                errno.0
            ),
            Self::BadLedger { folder, .. } => write!(
                f,
                "{}/{LEDGER_FILE} is damaged, so the GPU memory in use is not known. {}",
                folder_name(folder),
                how_to_start_again(folder)
            ),
            Self::NoPool => write!(
                f,
                "{GUARD_FILE} is loaded without a limit. Start the program with `tranche run`."
            ),
            Self::NoHostMemory => {
                f.write_str("the process has no host memory left in which to track the request.")
            }
            Self::NestedTooDeep => write!(
                f,
                "the process is under more than {MAX_POOLS} limits at once. Nest fewer \
                 `tranche run` commands."
            ),
        }
    }
}

fn folder_name(folder: &[u8]) -> &str {
    str::from_utf8(folder).unwrap_or("…")
}

fn limit_setting(folder: &[u8], is_elastic: bool) -> &'static str {
    if is_elastic {
        "the pod's tranche.dev/gpu-memory-limit annotation"
    } else if folder == POD_POOL.as_bytes() {
        "the pod's tranche.dev/gpu-memory annotation"
    } else {
        "the --memory of `tranche run`"
    }
}

fn how_to_start_again(folder: &[u8]) -> &'static str {
    if folder == POD_POOL.as_bytes() {
        "Delete the pod and create it again."
    } else {
        "Start the program again with `tranche run`."
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_told_to_raise_its_annotation() {
        let reason = Reason::OverLimit {
            folder: POD_POOL.as_bytes(),
            card_index: 0,
            used: 529 * MIB + 1,
            limit: 4096 * MIB,
            is_elastic: false,
        };
        assert_eq!(
            reason.refusing(4096 * MIB).to_string(),
            "refused 4096 MiB of GPU memory: 530 MiB of the 4096 MiB limit are in use. The program \
             may free cached memory and carry on. If it fails instead, raise the pod's \
             tranche.dev/gpu-memory annotation."
        );
    }
}
