//! The reasons that Tranche writes in conditions, statuses and events.
//!
//! Users and alerts match on their text, so it never changes. Objects store a reason as a string,
//! because a later release may write one that this release does not know.

use std::fmt;

/// Defines an enum, and the text that stands for each variant in Kubernetes objects.
macro_rules! reasons {
    (
        $(#[$enum_doc:meta])*
        pub enum $name:ident {
            $($(#[$variant_doc:meta])* $variant:ident = $text:literal,)*
        }
    ) => {
        $(#[$enum_doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum $name {
            $($(#[$variant_doc])* $variant,)*
        }

        impl $name {
            /// Every reason of this kind.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The text that is written in Kubernetes objects.
            pub const fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                }
            }

            /// The reason with this text, if this release knows it.
            pub fn parse(text: &str) -> Option<Self> {
                match text {
                    $($text => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.as_str())
            }
        }
    };
}

reasons! {
    /// The reason of a `GpuNode`'s `Ready` condition. The condition is false for all but the first.
    pub enum ReadyReason {
        /// Pods can be placed on the node.
        Ready = "Ready",
        /// The agent has found no working NVIDIA driver.
        NoDriver = "NoDriver",
        /// The guard cannot enforce limits under this version of the driver.
        UnsupportedDriver = "UnsupportedDriver",
        /// The driver lists no cards.
        NoCards = "NoCards",
        /// The container runtime offers no way to give a container its cards and the driver.
        NoInjection = "NoInjection",
        /// The agent is testing the guard against the driver.
        SelfTesting = "SelfTesting",
        /// That test failed.
        SelfTestFailed = "SelfTestFailed",
        /// The agent cannot reach the kubelet.
        KubeletUnreachable = "KubeletUnreachable",
        /// The device plugin is not registered with the kubelet.
        NotRegistered = "NotRegistered",
        /// The agent cannot use its state directory.
        StateUnusable = "StateUnusable",
        /// One of the node's Tranche annotations cannot be read.
        InvalidSetting = "InvalidSetting",
        /// The administrator has chosen none of the node's cards for sharing.
        NoCardsChosen = "NoCardsChosen",
        /// Another device plugin offers the cards.
        CardsContested = "CardsContested",
        /// The cards have failed.
        CardsFailed = "CardsFailed",
        /// The node has the maintenance annotation.
        Maintenance = "Maintenance",
        /// NVIDIA's GPU Operator is working on the driver.
        DriverChange = "DriverChange",
        /// The agent is restarting in order to read the cards again.
        Restarting = "Restarting",
        /// The agent was asked to stop. The rest of the status is stale.
        AgentStopped = "AgentStopped",
        /// The kubelet has lost contact with the agent. The rest of the status is stale.
        AgentAway = "AgentAway",
        /// The `Node` itself is not ready. The rest of the status may be stale.
        NodeNotReady = "NodeNotReady",
    }
}

reasons! {
    /// Why no pod is placed on a card.
    pub enum WithheldReason {
        /// The administrator has not chosen the card for sharing.
        NotChosen = "NotChosen",
        /// Another device plugin offers the card, or has given it to a pod.
        Contested = "Contested",
        /// The card is in MIG mode.
        Mig = "Mig",
        /// The card has had a fatal error.
        Unhealthy = "Unhealthy",
        /// The card does not respond.
        Lost = "Lost",
    }
}

impl WithheldReason {
    /// Whether something is wrong with the card itself.
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Unhealthy | Self::Lost)
    }
}

reasons! {
    /// The reason of the pod condition [`LIMITED`](crate::names::LIMITED). The condition is true
    /// for the first two.
    pub enum LimitReason {
        /// The guard enforces the limit.
        Guard = "Guard",
        /// The guard enforces the limit, and so does the driver.
        GuardAndDriver = "GuardAndDriver",
        /// The pod holds more memory than it has booked.
        OverLimit = "OverLimit",
        /// The files of the pod's pool cannot be used.
        NoPool = "NoPool",
        /// The pod holds memory that the guard has not counted.
        Uncounted = "Uncounted",
    }
}

reasons! {
    /// The reason of the pod condition [`RESIZED`](crate::names::RESIZED). The condition is false
    /// for all but the first.
    pub enum ResizeReason {
        /// The new size is in force.
        Resized = "Resized",
        /// The new size is booked, and the node has yet to report that it is in force.
        Applying = "Applying",
        /// The pod's card does not have enough unbooked memory.
        NoRoom = "NoRoom",
        /// A quota does not allow the new size.
        OverQuota = "OverQuota",
        /// On the pod's card, the new size is below the smallest share.
        TooSmall = "TooSmall",
    }
}

reasons! {
    /// The reason of the pod condition [`PARKED`](crate::names::PARKED), from the least urgent to
    /// the most. The condition is false for the first two.
    pub enum ParkedReason {
        /// The pod's memory is on its cards.
        Awake = "Awake",
        /// It is on its cards, and cannot be moved off them. The message says why.
        CannotPark = "CannotPark",
        /// It is in host memory, and the pod has made no CUDA call since.
        Parked = "Parked",
        /// The pod has made a CUDA call, and waits for its turn on the card.
        Waking = "Waking",
        /// The pod has made a CUDA call, and parking other pods would not make room for it.
        NoRoom = "NoRoom",
    }
}

impl ParkedReason {
    /// Whether some of the pod's GPU memory is in host memory.
    pub fn is_parked(self) -> bool {
        self >= Self::Parked
    }
}

reasons! {
    /// The reason of an event on a pod.
    pub enum EventReason {
        /// An allocation was refused because of the pod's limit.
        Refused = "GpuMemoryRefused",
        /// The pod's new size is in force.
        Resized = "GpuMemoryResized",
        /// The pod is waiting for its new size.
        ResizePending = "GpuMemoryResizePending",
        /// The pod is held by a scheduling gate until its quotas have room.
        QuotaFull = "GpuMemoryQuotaFull",
        /// The pod's card has failed.
        CardFailed = "GpuFailed",
        /// The pod was evicted because it kept using more than it had booked.
        OverLimit = "GpuMemoryOverLimit",
        /// The pod was evicted so that a quota's guarantee could be kept.
        Reclaimed = "GpuMemoryReclaimed",
        /// The pod was evicted for one of higher priority.
        Preempted = "GpuMemoryPreempted",
        /// The pod was evicted so that its node's driver could be replaced.
        DriverUpgrade = "GpuDriverUpgrade",
        /// The pod keeps its node's driver from being replaced.
        DriverUpgradeBlocked = "GpuDriverUpgradeBlocked",
        /// The pod was evicted because its card failed and did not recover.
        CardEvicted = "GpuFailedEviction",
        /// The pod was left on a card that failed and did not recover.
        CardNotEvicted = "GpuFailedNotEvicted",
        /// The pod was evicted because it was parked, and there had long been no room to wake it.
        NoRoomEvicted = "GpuMemoryNoRoomEviction",
        /// The pod was left parked, though there has long been no room to wake it.
        NoRoomNotEvicted = "GpuMemoryNoRoomNotEvicted",
        /// The API server refuses every change that the operator makes to the pod.
        NotWritable = "GpuMemoryPodNotWritable",
        /// The pod has no share, but holds memory on a shared card.
        WithoutShare = "GpuMemoryWithoutShare",
        /// The pod had no share, and was evicted from memory that other pods had booked.
        TakenWithoutShare = "GpuMemoryTakenWithoutShare",
        /// The API server refused the agent's eviction of the pod. The agent will try again.
        EvictionFailed = "GpuMemoryEvictionFailed",
        /// The pod's GPU memory was moved to host memory.
        Parked = "GpuMemoryParked",
        /// The pod's GPU memory cannot be moved to host memory.
        CannotPark = "GpuMemoryCannotPark",
        /// The pod is parked, and no room can be made for it to wake.
        NoRoom = "GpuMemoryNoRoom",
        /// The pod could not be parked, and was evicted from memory that another pod had booked.
        BurstEvicted = "GpuMemoryBurstEvicted",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reason_is_read_back_from_its_text() {
        for &reason in EventReason::ALL {
            assert_eq!(EventReason::parse(&reason.to_string()), Some(reason));
        }
    }

    #[test]
    fn a_later_releases_reason_is_not_mistaken_for_a_known_one() {
        assert_eq!(ReadyReason::parse("ReadySoon"), None);
    }
}
