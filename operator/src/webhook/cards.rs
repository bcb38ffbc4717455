//! What admission knows of the cluster's cards.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use tranche_api::{
    Card, GpuNode,
    names::{GPU_MODEL, GPU_UUIDS, GPUS},
    request::Request,
};
use tranche_controller::{Change, Id};
use tranche_core::Bytes;

/// All the cards, summed up.
pub struct Cards {
    pub smallest: Bytes,
    pub largest: Bytes,
    most_on_a_node: usize,
    models: BTreeSet<String>,
    uuids: BTreeSet<String>,
}

impl Cards {
    /// None if the nodes have no cards.
    pub fn of<'a>(nodes: impl Iterator<Item = &'a Vec<Card>> + Clone) -> Option<Self> {
        let all = || nodes.clone().flatten();
        Some(Self {
            smallest: all().map(Card::capacity).min()?,
            largest: all().map(Card::capacity).max()?,
            most_on_a_node: nodes.clone().map(Vec::len).max()?,
            models: all().map(|card| card.model.clone()).collect(),
            uuids: all().map(|card| card.uuid.clone()).collect(),
        })
    }

    /// What the pod wishes for that no card offers today.
    pub fn warnings(&self, request: &Request) -> Vec<String> {
        let (wishes, mut warnings) = (&request.wishes, Vec::new());
        if request.pools.iter().any(|pool| pool.need.cards > self.most_on_a_node) {
            let most = self.most_on_a_node;
            warnings.push(format!("{GPUS}: no node has more than {most}, so the pod will wait"));
        }
        if !self.models.iter().any(|model| wishes.accepts_model(model)) {
            let known: Vec<_> = self.models.iter().take(8).collect();
            warnings.push(format!(
                "{GPU_MODEL}: no card matches, so the pod will wait; there are {known:?}"
            ));
        }
        let unknown = wishes.uuids.wanted.iter().find(|uuid| !self.uuids.contains(*uuid));
        warnings.extend(unknown.map(|uuid| format!("{GPU_UUIDS}: no node has {uuid}")));
        warnings
    }
}

/// The cards of each node. They are summed up only when they have changed and are asked for.
#[derive(Default)]
pub struct Inventory {
    nodes: HashMap<Id, Vec<Card>>,
    summary: Option<Option<Arc<Cards>>>,
}

impl Inventory {
    pub fn changed(&mut self, change: Change<GpuNode>) {
        let changed = match change {
            Change::Present(node) => {
                let steady = |card: &Card| Card { unbooked_use_bytes: 0, ..card.clone() };
                let cards: Vec<_> = node.cards().iter().map(steady).collect();
                self.nodes.insert(Id::of(&node), cards.clone()) != Some(cards)
            }
            Change::Gone(id) => self.nodes.remove(&id).is_some(),
            Change::Listed { .. } => false,
        };
        self.summary.take_if(|_| changed);
    }

    pub fn cards(&mut self) -> Option<Arc<Cards>> {
        self.summary.get_or_insert_with(|| Cards::of(self.nodes.values()).map(Arc::new)).clone()
    }
}
