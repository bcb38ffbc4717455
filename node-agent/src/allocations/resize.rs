//! Keeps the pools' limits in step with their pods' placements.

use std::{collections::HashMap, io};

use anyhow::{Result, bail, ensure};
use tranche_api::StuckResize;
use tranche_core::Bytes;

use super::{
    admission::{Clearances, check_capacity},
    checkpoint::Checkpoint,
    files::{LimitUpdate, PodFiles},
    library_store::LibraryStore,
    placed_pod::PlacedPod,
    record::PodRecord,
};
use crate::inventory::Inventory;

/// Gives each pod its latest sizes. One that cannot have them is marked as stuck.
pub fn apply_resizes(
    checkpoint: &mut Checkpoint,
    placements: &HashMap<String, PlacedPod>,
    clearances: &Clearances,
    inventory: &Inventory,
    files: &PodFiles,
    libraries: &LibraryStore,
) {
    let mut outdated = Vec::new();
    for (uid, placed) in placements {
        if let Some(record) = checkpoint.records.get(uid)
            && record.revision < placed.placement.revision
        {
            outdated.push((record.clone(), placed));
        }
    }
    // Pods that shrink come first, since one that grows may need their memory.
    outdated.sort_by_key(|(record, placed)| placed.booked.values().gt(record.booked.values()));
    for (record, placed) in outdated {
        let result = check_guard(&record, placed, libraries)
            .and_then(|()| resize(checkpoint, &record, placed, clearances, inventory, files));
        if let Err(error) = result
            && let Some(record) = checkpoint.records.get_mut(&placed.id.uid)
        {
            mark_stuck(record, placed, &error);
        }
    }
}

/// A weight or a limit that the pod's guard would ignore must not be reported as applied.
fn check_guard(record: &PodRecord, placed: &PlacedPod, libraries: &LibraryStore) -> Result<()> {
    let mut allocations = record.containers.values();
    ensure!(
        placed.placement.compute.is_none()
            || allocations.all(|allocation| libraries.divides_compute(&allocation.digest)),
        "the pod still has the guard of release 0.1, which knows no compute weight or limit; \
         create the pod again, or remove those annotations"
    );
    Ok(())
}

fn resize(
    checkpoint: &mut Checkpoint,
    current: &PodRecord,
    placed: &PlacedPod,
    clearances: &Clearances,
    inventory: &Inventory,
    files: &PodFiles,
) -> Result<()> {
    let uid = &placed.id.uid;
    if current.admitted {
        for (card, bytes) in &placed.booked {
            if current.booked.get(card) < Some(bytes) {
                check_capacity(
                    &checkpoint.records,
                    clearances,
                    inventory,
                    uid,
                    card,
                    Bytes(*bytes),
                )?;
            }
        }
    }
    let resized = with_sizes_of(placed, current.clone());
    // One pool may get its larger limit and the next not, so growth is booked first.
    if let Some(record) = checkpoint.records.get_mut(uid) {
        record.book_at_least(&resized);
    }
    for (pool, cards) in resized.pools() {
        let is_in_use = resized
            .containers
            .iter()
            .any(|(name, allocation)| allocation.pool == pool && placed.running.contains(name));
        match files.update_limit(uid, pool, cards, inventory)? {
            LimitUpdate::Applied => {}
            // A pool that has yet to be made will be made from the record.
            LimitUpdate::Missing if !is_in_use => {}
            LimitUpdate::Missing | LimitUpdate::Damaged => {
                bail!("the pool's limit file is missing or damaged; create the pod again")
            }
        }
    }
    checkpoint.records.insert(uid.clone(), resized);
    // The limits are in force. `Checkpoint::repair` tries the record again.
    let _ = checkpoint.save(uid);
    Ok(())
}

fn with_sizes_of(placed: &PlacedPod, mut record: PodRecord) -> PodRecord {
    for allocation in record.containers.values_mut() {
        let Some(pool) = placed.placement.pools.get(allocation.pool) else {
            continue;
        };
        // A container cannot be given other cards, and their order is that of its ledger.
        for card in &mut allocation.cards {
            if let Some(resized) = pool.cards.iter().find(|resized| resized.uuid == card.uuid) {
                card.clone_from(resized);
            }
        }
    }
    PodRecord {
        revision: placed.placement.revision,
        booked: placed.booked.clone(),
        stuck_resize: None,
        ..record
    }
}

fn mark_stuck(record: &mut PodRecord, placed: &PlacedPod, error: &anyhow::Error) {
    // The whole of an I/O error can name a new temporary file each time.
    let message = match error.downcast_ref::<io::Error>() {
        Some(cause) => format!("{error}: {}", cause.kind()),
        None => format!("{error:#}"),
    };
    let revision = placed.placement.revision;
    let stuck_revision = record.stuck_resize.as_ref().map(|stuck| stuck.revision);
    if stuck_revision != Some(revision) {
        tracing::warn!(
            namespace = record.namespace,
            name = record.name,
            error = message,
            "cannot resize a pod"
        );
    }
    record.stuck_resize = Some(StuckResize {
        uid: placed.id.uid.clone(),
        revision,
        message,
    });
}
