//! An event for each pod whose card fails.

use std::{convert::Infallible, sync::Arc};

use tokio::sync::watch;
use tranche_api::{WithheldCard, reasons::EventReason};
use tranche_runtime::{EventType, Events, ObjectRef};

use crate::{allocations::Snapshot, channels::changed, inventory::Inventory};

/// A card that had failed before the agent started gets no events: the last agent published those.
pub async fn run(
    events: &Events,
    mut inventory: watch::Receiver<Arc<Inventory>>,
    allocations: watch::Receiver<Arc<Snapshot>>,
) -> Infallible {
    let mut known = failed_cards(&inventory.borrow_and_update());
    loop {
        changed(&mut inventory).await;
        let failed = failed_cards(&inventory.borrow_and_update());
        for card in &failed {
            let is_same =
                |other: &WithheldCard| other.uuid == card.uuid && other.reason == card.reason;
            if !known.iter().any(is_same) {
                let allocations = allocations.borrow().clone();
                warn_pods_on(card, &allocations, events).await;
            }
        }
        known = failed;
    }
}

fn failed_cards(inventory: &Inventory) -> Vec<WithheldCard> {
    let mut cards = inventory.all_withheld();
    cards.retain(WithheldCard::has_failed);
    cards
}

async fn warn_pods_on(card: &WithheldCard, allocations: &Snapshot, events: &Events) {
    let note = format!(
        "the pod's card has been withdrawn: {}. Create the pod again to give it another card",
        card.message
    );
    for (uid, record) in &allocations.records {
        if record.ended_at.is_none() && record.booked.contains_key(&card.uuid) {
            let pod = ObjectRef {
                namespace: record.namespace.clone(),
                name: record.name.clone(),
                uid: uid.clone(),
            };
            let reason = EventReason::CardFailed.as_str();
            events
                .publish(&pod, EventType::Warning, reason, &note)
                .await;
        }
    }
}
