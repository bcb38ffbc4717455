//! Making and updating the files that a pod's containers mount.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use tranche_api::placement::PlacedCard;
use tranche_ledger::{
    GRANT_FILE, LIMIT_FILE,
    grant::{CardGrant, Grant},
    limit::Limit,
};

use super::record::{Allocation, ContainerKey};
use crate::{
    config::ManagedMemory,
    edits::{CONTROL_DEVICE, reset_image_list},
    host::{installation::Installation, ledger_volume, pool_files},
    inventory::Inventory,
    state_dir::layout::StateDir,
};

/// How long a new elastic pool waits for its first grant, should the agent stop before it gives one.
const FIRST_WAIT_MS: u64 = 60_000;

/// What became of an attempt to change a pool's limit file.
pub enum LimitUpdate {
    Applied,
    Missing,
    Damaged,
}

pub struct PodFiles {
    pub state: StateDir,
    pub installation: Arc<Installation>,
    /// Where the agent finds the kubelet's folder for each pod.
    pub kubelet_pods: PathBuf,
    /// For new pools. An existing one keeps what it was made with.
    pub managed_memory: ManagedMemory,
}

impl PodFiles {
    /// Makes whatever is missing of a container's pool, and its list of libraries to preload.
    pub fn create(
        &self,
        key: &ContainerKey,
        allocation: &Allocation,
        inventory: &Inventory,
    ) -> Result<()> {
        let uid = &key.pod_uid;
        let mut limit = limit_of(&allocation.cards, inventory)?;
        limit.managed_exempt = self.managed_memory == ManagedMemory::Exempt;
        let folder = self.state.pool(uid, allocation.pool);
        pool_files::make_folder(&folder)?;
        let pod_folder = self.state.pod(uid);
        if let Some(source) = &allocation.preload_source {
            let kubelet_folder = self.kubelet_pods.join(uid);
            source.write(&self.installation.host, &kubelet_folder, &pod_folder)?;
        } else if allocation.uses_cdi {
            reset_image_list(&pod_folder, &key.container)?;
        }
        // The ledger comes after the limit, so that a pool with one is complete.
        create_grant(&folder, &allocation.cards)
            .and_then(|()| pool_files::create_limit(&folder, &limit))
            .and_then(|()| ledger_volume::create(&folder, limit.is_elastic))
            .with_context(|| format!("cannot make a pool in {}", folder.display()))?;
        if allocation.own_control_device {
            let original = self.installation.device_path(CONTROL_DEVICE);
            let copy =
                ledger_volume::device_folder(&folder, self.state.root(), &self.installation.host)
                    .join(CONTROL_DEVICE);
            pool_files::copy_device(&original, &copy)
                .with_context(|| format!("cannot make the pool's own /dev/{CONTROL_DEVICE}"))?;
        }
        Ok(())
    }

    /// An earlier release would start the container without making its list of libraries to
    /// preload, so it gets one with the guard as soon as it is allocated.
    pub fn create_fallback_preload_list(&self, uid: &str, container: &str, of: &Allocation) {
        let pod_folder = self.state.pod(uid);
        // `create` tries again, and reports a failure.
        if let Some(source) = &of.preload_source {
            let _ = source.write_guard_only(&pod_folder);
        } else if of.uses_cdi {
            let _ = reset_image_list(&pod_folder, container);
        }
    }

    /// Gives an existing pool these limits.
    pub fn update_limit(
        &self,
        uid: &str,
        pool: usize,
        cards: &[PlacedCard],
        inventory: &Inventory,
    ) -> Result<LimitUpdate> {
        let folder = self.state.pool(uid, pool);
        let file = folder.join(LIMIT_FILE);
        let Some(current) = pool_files::read_limit(&folder) else {
            return Ok(if file.exists() {
                LimitUpdate::Damaged
            } else {
                LimitUpdate::Missing
            });
        };
        let mut limit = limit_of(cards, inventory)?;
        limit.managed_exempt = current.managed_exempt;
        if limit != current {
            pool_files::replace(&file, limit.to_string().as_bytes(), 0o444)
                .with_context(|| format!("cannot write {}", file.display()))?;
        }
        Ok(LimitUpdate::Applied)
    }
}

/// An elastic pool starts with its share. From then on `elastic` writes the file.
fn create_grant(folder: &Path, cards: &[PlacedCard]) -> io::Result<()> {
    if !cards.iter().any(PlacedCard::is_elastic) {
        return Ok(());
    }
    let mut grant = Grant {
        wait_ms: FIRST_WAIT_MS,
        ..Grant::default()
    };
    for (first, card) in grant.cards.iter_mut().zip(cards) {
        *first = CardGrant {
            granted: card.share(),
            reachable: card.limit,
            reserved: card.share(),
            peak: card.share(),
        };
    }
    pool_files::write_once(
        &folder.join(GRANT_FILE),
        grant.to_string().as_bytes(),
        0o444,
    )
}

fn limit_of(cards: &[PlacedCard], inventory: &Inventory) -> Result<Limit> {
    let mut limit = Limit::default();
    limit.is_elastic = cards.iter().any(PlacedCard::is_elastic);
    for card in cards {
        limit = limit
            .with(inventory.card(&card.uuid)?.uuid, card.limit)
            .context("the pod's placement has more cards than a pool can have")?;
    }
    Ok(limit)
}
