//! What the state of nodes calls for: taints, and pods that must leave.

use crate::{
    cache::{node_info::NodeInfo, nodes::Nodes},
    types::{node::Taint, object::ObjectKey},
};

/// A write to a node's taints.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TaintChange {
    /// The node's name.
    pub node: String,
    /// The taint.
    pub taint: Taint,
    /// What to do with it.
    pub action: TaintAction,
}

/// What to do with a taint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaintAction {
    /// Put it on the node.
    Add,
    /// Take it off.
    Remove,
}

/// A pod that has yet to be told to leave a card that has failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodOnFailedCard {
    /// The pod.
    pub pod: ObjectKey,
    /// The card.
    pub uuid: String,
}

pub fn taint_changes(nodes: &Nodes) -> Vec<TaintChange> {
    let mut changes = Vec::new();
    for node in nodes.all() {
        let Some(spec) = &node.spec else {
            continue;
        };
        let mut change = |taint, action| {
            let node = node.name.clone();
            changes.push(TaintChange {
                node,
                taint,
                action,
            });
        };
        match (
            has_contested_shares(node),
            spec.taints.contains(&Taint::Contested),
        ) {
            (Some(true), false) => change(Taint::Contested, TaintAction::Add),
            (Some(false), true) => change(Taint::Contested, TaintAction::Remove),
            _ => {}
        }
        if node.is_schedulable() && spec.taints.contains(&Taint::Startup) {
            change(Taint::Startup, TaintAction::Remove);
        }
    }
    changes
}

/// Whether pods have shares of a card that another device plugin offers too, if that is known. Only a
/// taint can keep a pod that asks that plugin for a whole card off such a one.
fn has_contested_shares(node: &NodeInfo) -> Option<bool> {
    let contested = &node.report.contested;
    // An agent that is not ready may not have looked yet.
    if contested.is_empty() && !node.report.is_ready && !node.bookings.is_empty() {
        return None;
    }
    let has_shares = |uuid: &String| node.bookings().any(|pod| pod.requested.is_on(uuid));
    Some(contested.iter().any(has_shares))
}

pub fn pods_blocking_upgrades(nodes: &Nodes) -> Vec<ObjectKey> {
    let awaits_upgrade = |node: &&NodeInfo| {
        node.spec
            .as_ref()
            .is_some_and(|spec| spec.awaits_driver_upgrade)
    };
    let upgrading = nodes.all().iter().filter(awaits_upgrade);
    upgrading
        .flat_map(NodeInfo::bookings)
        .filter(|pod| pod.is_staying())
        .map(|pod| pod.meta.key.clone())
        .collect()
}

pub fn pods_on_failed_cards(nodes: &Nodes) -> Vec<PodOnFailedCard> {
    let mut found = Vec::new();
    for node in nodes.all() {
        for uuid in &node.report.failed {
            let on_card = node
                .bookings()
                .filter(|pod| pod.is_staying() && pod.requested.is_on(uuid));
            found.extend(on_card.map(|pod| PodOnFailedCard {
                pod: pod.meta.key.clone(),
                uuid: uuid.clone(),
            }));
        }
    }
    found
}

pub fn pods_with_no_room(nodes: &Nodes) -> Vec<ObjectKey> {
    // Without an agent at work, what a pod last said is stale.
    let is_watched = |node: &&NodeInfo| node.has_elastic_pods() && node.report.is_ready;
    let pods = nodes
        .all()
        .iter()
        .filter(is_watched)
        .flat_map(NodeInfo::bookings);
    pods.filter(|pod| pod.has_no_room && pod.is_staying())
        .map(|pod| pod.meta.key.clone())
        .collect()
}
