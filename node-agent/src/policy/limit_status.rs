//! What the audit concludes of one pod.

use std::time::Duration;

use tranche_api::reasons::LimitReason;
use tranche_runtime::ObjectRef;

/// How long a pod must hold memory that is not its own, in every sample, to be evicted.
pub const EVICT_AFTER: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq)]
pub struct LimitStatus {
    pub pod: ObjectRef,
    pub finding: Finding,
    pub message: String,
    /// Whether it has lasted long enough for the pod to be evicted.
    pub is_eviction_due: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finding {
    /// The pod has a share, and this is the reason of its condition.
    WithShare(LimitReason),
    /// It has no share, and holds memory that nobody has booked.
    WithoutShare,
    /// It has no share, and holds memory that others have booked.
    OnBookedMemory,
}

impl Finding {
    pub fn reason(self) -> &'static str {
        match self {
            Self::WithShare(reason) => reason.as_str(),
            Self::WithoutShare => "WithoutShare",
            Self::OnBookedMemory => "OnBookedMemory",
        }
    }

    pub fn is_in_force(self) -> bool {
        matches!(
            self,
            Self::WithShare(LimitReason::Guard | LimitReason::GuardAndDriver)
        )
    }

    pub fn has_share(self) -> bool {
        matches!(self, Self::WithShare(_))
    }
}
