//! What the rest of the agent is told of the elastic pools.

use std::collections::BTreeMap;

use tranche_api::{names::GPU_MEMORY, reasons::ParkedReason};
use tranche_core::Bytes;
use tranche_ledger::Obstacle;
use tranche_runtime::ObjectRef;

use super::planner::{Failure, Pool};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ElasticReport {
    /// By UID.
    pub pods: BTreeMap<String, PodReport>,
    /// How many pools this agent has parked.
    pub parkings: u64,
    /// How often one could not be.
    pub failures: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PodReport {
    pub id: ObjectRef,
    pub has_ended: bool,
    /// The most urgent state of its pools.
    pub state: ParkedReason,
    /// Why some pool cannot be parked. It completes a sentence that ends in "because".
    pub why_not_parked: Option<String>,
    /// Whether it must be evicted, to make room for a booking.
    pub is_to_be_evicted: bool,
    /// By the pool's number and the card's UUID.
    pub parts: BTreeMap<(usize, String), PartReport>,
}

/// One card of one pool.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PartReport {
    pub granted: Bytes,
    /// The most that it may be found to hold. After a grant is lowered, that is still the old one.
    pub reserved: Bytes,
    pub parked: Bytes,
    pub state: ParkedReason,
}

impl PodReport {
    pub(super) fn new(id: ObjectRef, has_ended: bool) -> Self {
        Self {
            id,
            has_ended,
            state: ParkedReason::Awake,
            why_not_parked: None,
            is_to_be_evicted: false,
            parts: BTreeMap::new(),
        }
    }

    /// `uuids` are those of the pool's cards.
    pub(super) fn add(&mut self, number: usize, uuids: &[String], pool: &Pool) {
        let state = pool.state();
        self.state = self.state.max(state);
        if let Some(failure) = pool.failure() {
            self.why_not_parked = Some(explain(failure));
        }
        for (index, (uuid, card)) in uuids.iter().zip(pool.grant.cards).enumerate() {
            let part = PartReport {
                granted: Bytes(card.granted),
                reserved: Bytes(card.reserved),
                parked: Bytes(pool.parked(index)),
                state,
            };
            self.parts.insert((number, uuid.clone()), part);
        }
    }

    /// The message of its condition.
    pub fn message(&self) -> String {
        match (self.state, &self.why_not_parked) {
            (ParkedReason::CannotPark, Some(why)) => format!(
                "the pod cannot be parked, because {why}. If another pod books the memory of its \
                 burst, it may be evicted"
            ),
            (ParkedReason::Awake | ParkedReason::CannotPark, _) => {
                "the pod's GPU memory is on the card".into()
            }
            (ParkedReason::Parked, _) => {
                "the pod's GPU memory is in host memory, and its next CUDA call brings it back"
                    .into()
            }
            (ParkedReason::Waking, _) => {
                "the pod is parked, and waits for its turn on the card".into()
            }
            (ParkedReason::NoRoom, _) => format!(
                "the pod is parked and cannot wake, because too much of its card is booked, or held \
                 by pods that cannot be parked. Free some of the card, or create the pod again with a \
                 larger {GPU_MEMORY}"
            ),
        }
    }
}

fn explain(failure: Failure) -> String {
    match failure {
        Failure::NoHostMemory(why) => return why,
        Failure::Refused(Obstacle::Busy) => "its CUDA calls or kernels did not end in time",
        Failure::Refused(Obstacle::Driver) => "the NVIDIA driver gave an error",
        Failure::Refused(Obstacle::SharedMemory) => {
            "it shares GPU memory between processes, as CUDA IPC and NCCL do"
        }
        Failure::Refused(Obstacle::ManagedMemory) => "it uses managed (unified) memory",
        Failure::Refused(Obstacle::Unsupported) => {
            "it uses a kind of memory that the NVIDIA driver cannot move, such as managed memory"
        }
        Failure::Refused(Obstacle::OldDriver) => "parking needs NVIDIA driver 570 or later",
        Failure::Refused(Obstacle::NoThread) => {
            "the guard could not start a thread in it, or hook its CUDA functions"
        }
        Failure::TimedOut => "one of its processes did not answer in time, and may be stopped",
        Failure::MemoryRemains => "it holds GPU memory other than CUDA's, as of Vulkan or OpenGL",
        Failure::DamagedLedger => "its ledger is damaged",
    }
    .into()
}
