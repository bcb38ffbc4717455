//! The cards and quotas that the webhook knows of, kept current by watches.
//!
//! This is separate from the scheduler's cache, because every replica serves the webhook and only
//! the leader has a scheduler. It holds no pods.

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    sync::Arc,
};

use k8s_openapi::api::core::v1::ResourceQuota;
use kube::{Api, Client, runtime::watcher::Config};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use tranche_api::{Card, GpuNode};
use tranche_runtime::{Change, ObjectRef, watch_objects};

use super::{cards::CardSummary, directory::Directory, resource_quotas};

#[derive(Default)]
pub struct Index {
    cards: Mutex<CardsByNode>,
    are_cards_listed: watch::Sender<bool>,
    directory: Mutex<Directory>,
    /// The `ResourceQuota`s that count slices.
    slice_quotas: Mutex<HashSet<ObjectRef>>,
}

/// The cards of each node. Their summary is computed only when it is stale and is asked for.
#[derive(Default)]
struct CardsByNode {
    nodes: HashMap<ObjectRef, Vec<Card>>,
    summary: Option<Arc<CardSummary>>,
    is_summary_stale: bool,
}

impl Index {
    /// Keeps the index current for as long as it is polled.
    pub async fn watch(&self, client: Client) -> Infallible {
        let gpu_nodes = watch_objects(Api::all(client.clone()), Config::default(), |change| {
            self.gpu_node_changed(change);
        });
        let quotas = watch_objects(Api::all(client.clone()), Config::default(), |change| {
            self.directory().quota_changed(change);
        });
        let cluster_quotas = watch_objects(Api::all(client.clone()), Config::default(), |change| {
            self.directory().cluster_quota_changed(change);
        });
        let namespaces = watch_objects(Api::all(client.clone()), Config::default(), |change| {
            self.directory().namespace_changed(change);
        });
        let resource_quotas = watch_objects(Api::all(client), Config::default(), |change| {
            self.resource_quota_changed(change);
        });
        tokio::select! {
            never = gpu_nodes => never,
            never = quotas => never,
            never = cluster_quotas => never,
            never = namespaces => never,
            never = resource_quotas => never,
        }
    }

    /// Waits until the first list of `GpuNode`s is complete.
    pub async fn cards_listed(&self) {
        // This fails only if the sender is dropped, and `self` owns the sender.
        let _ = self
            .are_cards_listed
            .subscribe()
            .wait_for(|is_listed| *is_listed)
            .await;
    }

    /// The summary of all shared cards, or `None` if there are none.
    pub fn cards(&self) -> Option<Arc<CardSummary>> {
        let mut cards = self.cards.lock();
        if cards.is_summary_stale {
            cards.summary = CardSummary::of(cards.nodes.values()).map(Arc::new);
            cards.is_summary_stale = false;
        }
        cards.summary.clone()
    }

    pub fn directory(&self) -> MutexGuard<'_, Directory> {
        self.directory.lock()
    }

    /// Whether a namespace has a `ResourceQuota` that counts slices.
    pub fn has_slice_quota(&self, namespace: &str) -> bool {
        self.slice_quotas
            .lock()
            .iter()
            .any(|id| id.namespace == namespace)
    }

    fn gpu_node_changed(&self, change: Change<GpuNode>) {
        let mut cards = self.cards.lock();
        match change {
            Change::Apply(node) => {
                // Usage changes all the time, and the summary does not depend on it.
                let without_usage = |card: &Card| Card {
                    booked_bytes: 0,
                    used_bytes: 0,
                    unbooked_use_bytes: 0,
                    utilization_percent: None,
                    ..card.clone()
                };
                let current: Vec<_> = node.cards().iter().map(without_usage).collect();
                let previous = cards.nodes.insert(ObjectRef::of(&node), current.clone());
                if previous != Some(current) {
                    cards.is_summary_stale = true;
                }
            }
            Change::Delete(id) => {
                if cards.nodes.remove(&id).is_some() {
                    cards.is_summary_stale = true;
                }
            }
            Change::InitDone { .. } => {
                self.are_cards_listed.send_replace(true);
            }
        }
    }

    fn resource_quota_changed(&self, change: Change<ResourceQuota>) {
        let (id, counts_slices) = match change {
            Change::Apply(quota) => (
                ObjectRef::of(&quota),
                resource_quotas::counts_slices(&quota),
            ),
            Change::Delete(id) => (id, false),
            Change::InitDone { .. } => return,
        };
        if counts_slices {
            self.slice_quotas.lock().insert(id);
        } else {
            self.slice_quotas.lock().remove(&id);
        }
    }
}
