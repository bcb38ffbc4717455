//! What the audit concludes of one pod.

use tranche_runtime::ObjectRef;

#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub pod: ObjectRef,
    pub finding: Finding,
    pub message: String,
    /// Whether it has lasted long enough for the pod to be evicted.
    pub evict: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finding {
    Guard,
    GuardAndDriver,
    OverLimit,
    NoPool,
    Uncounted,
    /// It has no share, and holds memory that nobody has booked.
    WithoutShare,
    /// It has no share, and holds memory that others have booked.
    OnBookedMemory,
}

impl Finding {
    /// For a pod with a share, this is the reason of its condition.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Guard => "Guard",
            Self::GuardAndDriver => "GuardAndDriver",
            Self::OverLimit => "OverLimit",
            Self::NoPool => "NoPool",
            Self::Uncounted => "Uncounted",
            Self::WithoutShare => "WithoutShare",
            Self::OnBookedMemory => "OnBookedMemory",
        }
    }

    pub fn is_in_force(self) -> bool {
        matches!(self, Self::Guard | Self::GuardAndDriver)
    }

    pub fn has_share(self) -> bool {
        !matches!(self, Self::WithoutShare | Self::OnBookedMemory)
    }
}
