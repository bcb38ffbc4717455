//! The queued pods that could take memory as it comes free, in the order of their turns.
//!
//! Every placement searches this list, so it is compact, and is made anew only in a pass over the queue.
//! What it yields can therefore be out of date.

use std::sync::Arc;

use tranche_core::Bytes;

use super::feasible::FeasibleNodes;
use crate::{
    cache::{node_info::NodeIndex, nodes::Nodes},
    types::pod::PodInfo,
};

struct Contender {
    pod: Arc<PodInfo>,
    /// Its largest pool needs at least this much, on each of so many cards.
    size: Bytes,
    cards: usize,
    feasible: FeasibleNodes,
}

#[derive(Default)]
pub struct Contenders(Vec<Contender>);

impl Contenders {
    /// A fraction is taken to be of `smallest_card`.
    pub fn push(&mut self, pod: &Arc<PodInfo>, feasible: &FeasibleNodes, smallest_card: Bytes) {
        let requests = pod.requests.iter();
        let sizes = requests.map(|request| request.limit_on(smallest_card));
        self.0.push(Contender {
            pod: pod.clone(),
            size: sizes.max().unwrap_or_default(),
            cards: pod.card_count(),
            feasible: feasible.clone(),
        });
    }

    /// Those that may fit on a node.
    pub fn for_node<'a>(
        &'a self,
        index: NodeIndex,
        nodes: &'a Nodes,
    ) -> impl Iterator<Item = &'a PodInfo> {
        let cards = nodes[index].cards.iter();
        let mut free: Vec<_> = cards.map(|card| card.capacity - card.taken).collect();
        free.sort_by(|left, right| right.cmp(left));
        let may_fit = move |contender: &&Contender| {
            let least_free = free.get(contender.cards.saturating_sub(1));
            least_free.is_some_and(|free| *free >= contender.size)
                && contender.feasible.contains(index, nodes)
        };
        let fitting = self.0.iter().filter(may_fit);
        fitting.map(|contender| &*contender.pod)
    }
}
