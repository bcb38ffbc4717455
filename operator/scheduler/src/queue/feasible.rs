//! The nodes on which a queued pod may run.

use std::sync::Arc;

use crate::cache::{node_info::NodeIndex, nodes::Nodes};

/// The nodes that passed kube-scheduler's own filters for a pod.
#[derive(Clone)]
pub struct FeasibleNodes {
    /// A bit for each node index.
    bits: Arc<[u64]>,
    /// The nodes' revision then. Nodes that have appeared since may pass too.
    revision: u64,
}

impl FeasibleNodes {
    pub fn new(feasible: &[NodeIndex], nodes: &Nodes) -> Self {
        let mut bits = vec![0; nodes.all().len().div_ceil(64)];
        for index in feasible {
            bits[index / 64] |= 1 << (index % 64);
        }
        Self {
            bits: bits.into(),
            revision: nodes.revision,
        }
    }

    /// Takes the other's list if it is the same. A scan of the queue then reads little memory.
    pub fn share_with(&mut self, other: &Self) -> bool {
        let is_same = self.bits == other.bits;
        if is_same {
            self.bits = other.bits.clone();
        }
        is_same
    }

    pub fn contains(&self, index: NodeIndex, nodes: &Nodes) -> bool {
        let word = self.bits.get(index / 64).copied().unwrap_or(0);
        word >> (index % 64) & 1 == 1 || nodes[index].appeared_at > self.revision
    }

    pub fn indices(&self, nodes: &Nodes) -> Vec<NodeIndex> {
        let all = 0..nodes.all().len();
        all.filter(|index| self.contains(*index, nodes)).collect()
    }
}
