//! What admission knows of the cluster's cards.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use tranche_api::{
    Card, GpuNode, GpuSelector,
    names::{GPU_MODEL, GPU_UUIDS, GPUS},
    request::Request,
};
use tranche_core::{Bytes, model};
use tranche_runtime::{Change, ObjectRef};

/// All the cards, summed up.
pub struct Cards {
    pub smallest: Bytes,
    pub largest: Bytes,
    most_on_a_node: usize,
    /// The capacity of each card, by its model.
    models: BTreeMap<String, Vec<Bytes>>,
    uuids: BTreeSet<String>,
}

impl Cards {
    /// None if the nodes have no cards.
    pub fn of<'a>(nodes: impl Iterator<Item = &'a Vec<Card>> + Clone) -> Option<Self> {
        let all = || nodes.clone().flatten();
        let mut models = BTreeMap::<_, Vec<_>>::new();
        for card in all() {
            models
                .entry(card.model.clone())
                .or_default()
                .push(card.capacity());
        }
        Some(Self {
            smallest: all().map(Card::capacity).min()?,
            largest: all().map(Card::capacity).max()?,
            most_on_a_node: nodes.clone().map(Vec::len).max()?,
            models,
            uuids: all().map(|card| card.uuid.clone()).collect(),
        })
    }

    /// What the pod wishes for that no card offers today.
    pub fn warnings(&self, request: &Request) -> Vec<String> {
        let (wishes, mut warnings) = (&request.selector, Vec::new());
        if request
            .pools
            .iter()
            .any(|pool| pool.need.cards > self.most_on_a_node)
        {
            let most = self.most_on_a_node;
            warnings.push(format!(
                "{GPUS}: no node has more than {most}, so the pod will wait"
            ));
        }
        if !self.models.keys().any(|model| wishes.accepts_model(model)) {
            let known = self.some_models();
            warnings.push(format!(
                "{GPU_MODEL}: no card matches, so the pod will wait; there are {known:?}"
            ));
        }
        let unknown = wishes
            .uuids
            .wanted
            .iter()
            .find(|uuid| !self.uuids.contains(*uuid));
        warnings.extend(unknown.map(|uuid| format!("{GPU_UUIDS}: no node has {uuid}")));
        warnings
    }

    pub fn has_model(&self, wanted: &str) -> bool {
        self.models
            .keys()
            .any(|model| model::matches(wanted, model))
    }

    /// As many as a message should list.
    pub fn some_models(&self) -> Vec<&String> {
        self.models.keys().take(8).collect()
    }

    /// The capacities of the cards that a selector may take. Nodes' labels are not known here.
    pub fn selected_by(&self, selector: &GpuSelector) -> Vec<Bytes> {
        let selected = self
            .models
            .iter()
            .filter(|(model, _)| selector.selects(None, Some(model)));
        selected
            .flat_map(|(_, capacities)| capacities)
            .copied()
            .collect()
    }
}

/// The cards of each node. They are summed up only when they have changed and are asked for.
#[derive(Default)]
pub struct Inventory {
    nodes: HashMap<ObjectRef, Vec<Card>>,
    summary: Option<Option<Arc<Cards>>>,
}

impl Inventory {
    pub fn changed(&mut self, change: Change<GpuNode>) {
        let changed = match change {
            Change::Apply(node) => {
                let steady = |card: &Card| Card {
                    unbooked_use_bytes: 0,
                    ..card.clone()
                };
                let cards: Vec<_> = node.cards().iter().map(steady).collect();
                self.nodes.insert(ObjectRef::of(&node), cards.clone()) != Some(cards)
            }
            Change::Delete(id) => self.nodes.remove(&id).is_some(),
            Change::InitDone { .. } => false,
        };
        self.summary.take_if(|_| changed);
    }

    pub fn cards(&mut self) -> Option<Arc<Cards>> {
        self.summary
            .get_or_insert_with(|| Cards::of(self.nodes.values()).map(Arc::new))
            .clone()
    }
}
