//! Cards that cannot be used.

use tranche_api::{WithheldCard, reasons::WithheldReason};

/// What is wrong with a card.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub reason: WithheldReason,
    /// What to tell people after "GPU N".
    description: String,
}

impl Fault {
    pub fn new(reason: WithheldReason, description: impl Into<String>) -> Self {
        Self {
            reason,
            description: description.into(),
        }
    }

    pub fn mig() -> Self {
        Self::new(WithheldReason::Mig, "is in MIG mode")
    }

    pub fn unresponsive(error: &str) -> Self {
        Self::new(WithheldReason::Lost, format!("does not answer ({error})"))
    }

    /// The `GpuNode`'s entry for a card with this fault.
    pub fn withhold(&self, index: u32, uuid: String) -> WithheldCard {
        WithheldCard {
            uuid,
            reason: self.reason.as_str().into(),
            message: format!("GPU {index} {}", self.description),
        }
    }
}

/// A card that the node has, or had, and that the driver did not offer as the agent started.
#[derive(Clone, PartialEq)]
pub struct AbsentCard {
    pub index: u32,
    pub withheld: WithheldCard,
}
