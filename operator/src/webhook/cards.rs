//! A summary of the cluster's cards, from which admission tells whether a request can ever be met.

use std::collections::{BTreeMap, BTreeSet};

use tranche_api::{
    Card, Rules,
    names::{GPU_MODEL, GPU_UUIDS, GPUS},
    request::Request,
};
use tranche_core::{Bytes, model};

/// The most models that one message lists.
const MAX_MODELS_LISTED: usize = 8;

pub struct CardSummary {
    pub smallest: Bytes,
    pub largest: Bytes,
    most_on_a_node: usize,
    capacities_by_model: BTreeMap<String, Vec<Bytes>>,
    uuids: BTreeSet<String>,
}

impl CardSummary {
    /// Summarises the cards of each node. Returns `None` if there are no cards.
    pub fn of<'a>(nodes: impl Iterator<Item = &'a Vec<Card>> + Clone) -> Option<Self> {
        let cards = || nodes.clone().flatten();
        let mut capacities_by_model = BTreeMap::<_, Vec<_>>::new();
        for card in cards() {
            let capacities = capacities_by_model.entry(card.model.clone()).or_default();
            capacities.push(card.capacity());
        }
        Some(Self {
            smallest: cards().map(Card::capacity).min()?,
            largest: cards().map(Card::capacity).max()?,
            most_on_a_node: nodes.clone().map(Vec::len).max()?,
            capacities_by_model,
            uuids: cards().map(|card| card.uuid.clone()).collect(),
        })
    }

    /// Warns of what a pod asks for that no node has at present.
    pub fn warnings(&self, request: &Request) -> Vec<String> {
        let mut warnings = Vec::new();
        let most = self.most_on_a_node;
        if request.pools.iter().any(|pool| pool.need.cards > most) {
            let cards = if most == 1 { "card" } else { "cards" };
            warnings.push(format!(
                "{GPUS}: no node has more than {most} shared {cards}, so the pod will stay Pending"
            ));
        }
        let selector = &request.selector;
        if !self.models().any(|model| selector.accepts_model(model)) {
            warnings.push(format!(
                "{GPU_MODEL}: no card matches, so the pod will stay Pending; the cluster has {:?}",
                self.models_to_list()
            ));
        }
        let mut wanted_uuids = selector.uuids.wanted.iter();
        if let Some(uuid) = wanted_uuids.find(|uuid| !self.uuids.contains(*uuid)) {
            warnings.push(format!(
                "{GPU_UUIDS}: no node shares the card {uuid}; kubectl get gpunodes -o yaml lists the cards"
            ));
        }
        warnings
    }

    pub fn has_model(&self, wanted: &str) -> bool {
        self.models().any(|model| model::matches(wanted, model))
    }

    /// The first few models, for a message.
    pub fn models_to_list(&self) -> Vec<&String> {
        self.models().take(MAX_MODELS_LISTED).collect()
    }

    /// The capacities of the cards that a quota may count. The labels of nodes are not known here,
    /// so only the models of its `gpuSelector` are considered.
    pub fn capacities_under(&self, quota: &Rules) -> Vec<Bytes> {
        self.capacities_by_model
            .iter()
            .filter(|(model, _)| quota.gpus.selects(None, Some(model)))
            .flat_map(|(_, capacities)| capacities)
            .copied()
            .collect()
    }

    fn models(&self) -> impl Iterator<Item = &String> {
        self.capacities_by_model.keys()
    }
}
