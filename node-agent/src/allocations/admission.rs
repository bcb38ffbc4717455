//! The node's own check that a booking fits its card.
//!
//! The operator never overbooks a card. The node makes sure, since a pod that is let in cannot be
//! taken back without harm.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use tranche_core::Bytes;

use super::record::PodRecords;
use crate::{host::cgroup::pods_with_processes, inventory::Inventory};

/// How much each pod may book of each card as far as bursts go, by the pod's UID and the card's UUID.
pub type Clearances = HashMap<(String, String), Bytes>;

/// A booking fits only once others have left its memory, which takes seconds.
#[derive(Debug, thiserror::Error)]
pub enum MemoryStillHeld {
    #[error(
        "the pod needs {wanted} of {card}, but a deleted pod still runs there; this pod gets the \
         memory when that one has exited"
    )]
    ByDeletedPod { wanted: Bytes, card: String },
    #[error(
        "the pod needs {wanted} of {card}, but elastic pods are using that memory; this pod gets it \
         when they have been parked or have ended"
    )]
    ByBursts { wanted: Bytes, card: String },
}

/// Fails unless the pod `uid` can book `wanted` of a card, beside the other admitted pods.
pub fn check_capacity(
    records: &PodRecords,
    clearances: &Clearances,
    inventory: &Inventory,
    uid: &str,
    card_uuid: &str,
    wanted: Bytes,
) -> Result<()> {
    // A card that is not on the node is an error where the pool's limit is written.
    let Ok(card) = inventory.card(card_uuid) else {
        return Ok(());
    };
    if let Some(withheld) = inventory.withheld(card) {
        bail!("{}", withheld.message);
    }
    let mut free = inventory.capacity(card);
    let mut ended = Vec::new();
    for (other_uid, other) in records {
        if other_uid == uid || !other.admitted {
            continue;
        }
        if other.is_live() {
            free -= other.booked_on(card_uuid);
        } else {
            ended.push((other_uid, other.booked_on(card_uuid)));
        }
    }
    ensure!(
        wanted <= free,
        "the pod's placement books {wanted} of {card_uuid}, which has only {free} free"
    );

    // An elastic pool that comes later gets only the grants that leave room for this booking.
    let may_have_bursts = records
        .values()
        .any(|it| it.admitted && it.is_elastic_on(card_uuid));
    let cleared = clearances.get(&(uid.into(), card_uuid.into()));
    if may_have_bursts && cleared.copied().unwrap_or_default() < wanted {
        bail!(MemoryStillHeld::ByBursts {
            wanted,
            card: card_uuid.into(),
        });
    }

    // A pod that is deleted by force leaves the API server before its processes exit, and until
    // they do they can take all of their share.
    let booked_by_ended: Bytes = ended.iter().map(|(_, booked)| *booked).sum();
    if wanted <= free - booked_by_ended {
        return Ok(());
    }
    let running = pods_with_processes();
    let still_held: Bytes = ended
        .iter()
        .filter(|(uid, _)| running.contains(*uid))
        .map(|(_, booked)| *booked)
        .sum();
    if wanted > free - still_held {
        bail!(MemoryStillHeld::ByDeletedPod {
            wanted,
            card: card_uuid.into(),
        });
    }
    Ok(())
}
