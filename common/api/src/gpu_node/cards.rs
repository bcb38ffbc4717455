//! The cards in a `GpuNode`'s status.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tranche_core::Bytes;

use super::schema::unsigned;
use crate::reasons::WithheldReason;

/// One physical GPU that pods can share.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Card {
    /// The card's UUID, as `nvidia-smi -L` shows it.
    pub uuid: String,
    /// The card's product name, such as `NVIDIA H100 80GB HBM3`.
    pub model: String,
    /// All the memory that the card has.
    #[schemars(schema_with = "unsigned")]
    pub total_bytes: u64,
    /// The memory that pods can book: the total, less what the driver and the administrator
    /// reserve. A share such as `25%` is a fraction of this.
    #[schemars(schema_with = "unsigned")]
    pub capacity_bytes: u64,
    /// The memory booked by the pods that have started on this card.
    #[serde(default)]
    #[schemars(schema_with = "unsigned")]
    pub booked_bytes: u64,
    /// The memory in use by all processes, to the nearest 64 MiB.
    #[serde(default)]
    #[schemars(schema_with = "unsigned")]
    pub used_bytes: u64,
    /// The memory in use that no pod has booked, rounded up to 64 MiB. It is not offered to new
    /// pods.
    #[serde(default)]
    #[schemars(schema_with = "unsigned")]
    pub unbooked_use_bytes: u64,
    /// How much of the recent time the card has been at work. Absent if that is not known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "unsigned")]
    pub utilization_percent: Option<u8>,
}

impl Card {
    /// The memory that pods can book.
    pub fn capacity(&self) -> Bytes {
        Bytes(self.capacity_bytes)
    }
}

/// A card on which no new pod is placed.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct WithheldCard {
    /// The card's UUID, as `nvidia-smi -L` shows it.
    pub uuid: String,
    /// Why the card is withheld: `NotChosen` (the administrator has not chosen it for sharing),
    /// `Contested` (another device plugin offers it), `Mig` (it is in MIG mode), `Unhealthy` (it
    /// has had a fatal error) or `Lost` (it does not respond).
    pub reason: String,
    /// The details of the reason.
    pub message: String,
}

impl WithheldCard {
    /// The reason, unless it is one that only a later release knows.
    pub fn known_reason(&self) -> Option<WithheldReason> {
        WithheldReason::parse(&self.reason)
    }

    /// Whether something is wrong with the card itself.
    pub fn has_failed(&self) -> bool {
        self.known_reason().is_some_and(WithheldReason::is_failure)
    }
}

/// A card that is out of service, and is expected to be shared again.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AwayCard {
    /// The card's UUID, as `nvidia-smi -L` shows it.
    pub uuid: String,
    /// The card's product name.
    pub model: String,
    /// The memory that pods could book while the card was in service.
    #[schemars(range(min = 0))]
    pub capacity_bytes: i64,
    /// When the card went out of service.
    pub since: Time,
}

impl AwayCard {
    /// The card as it was in service, with no memory booked or used.
    pub fn card(&self) -> Card {
        Card {
            uuid: self.uuid.clone(),
            model: self.model.clone(),
            capacity_bytes: self.capacity_bytes.try_into().unwrap_or(0),
            ..Card::default()
        }
    }
}
