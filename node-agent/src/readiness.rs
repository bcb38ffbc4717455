//! Whether pods can be placed on the node, and on which cards. It keeps that in step with the
//! administrator, other plugins, the kubelet and the state folder's disk.

use std::{convert::Infallible, sync::Arc, time::Duration};

use tokio::{sync::watch, time::sleep};
use tranche_api::{
    Card, StuckResize, WithheldCard,
    names::NODE_CARDS,
    reasons::{ReadyReason, WithheldReason},
};
use tranche_device_plugin::{DraRegistration, Kubelet};

use crate::{
    allocations::Manager,
    blocking::unblock,
    channels::{changed, publish},
    conditions::NotReady,
    inventory::{Inventory, Tracker},
    node::{NodeInfo, PLUGIN_LABEL},
    resource_slices::Published,
};

/// Far less than the kubelet takes to tell the scheduler of another plugin's devices.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The same while the kubelet does not answer.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, PartialEq)]
pub struct NodeStatus {
    /// `None` until there is a driver that the guard is known to work with.
    pub allocatable: Option<Allocatable>,
    pub not_ready: Option<NotReady>,
    pub stuck_resizes: Vec<StuckResize>,
    /// Whether the cards' time can be divided, or else why not. `None` until that is known.
    pub compute_support: Option<Result<(), String>>,
    /// Whether the agent has done all that it can.
    pub is_settled: bool,
}

/// What the node offers to pods.
#[derive(Clone, PartialEq)]
pub struct Allocatable {
    pub driver_version: String,
    pub injection: &'static str,
    pub cards: Vec<Card>,
    pub withheld: Vec<WithheldCard>,
}

impl NodeStatus {
    /// That of a node whose driver the agent cannot use, or must not.
    pub fn without_driver(why: NotReady) -> Self {
        Self {
            allocatable: None,
            not_ready: Some(why),
            stuck_resizes: Vec::new(),
            compute_support: None,
            is_settled: true,
        }
    }
}

pub struct ReadinessCheck {
    pub node_name: String,
    pub driver_version: String,
    pub injection: &'static str,
    pub tracker: Tracker,
    pub manager: Arc<Manager>,
    pub kubelet: Kubelet,
    pub published: watch::Receiver<Published>,
    /// None unless new pods get claims.
    pub dra_registration: Option<watch::Receiver<DraRegistration>>,
}

impl ReadinessCheck {
    pub async fn run(
        mut self,
        node: watch::Receiver<Option<NodeInfo>>,
        mut registration: watch::Receiver<bool>,
        status: &watch::Sender<Option<NodeStatus>>,
    ) -> Infallible {
        loop {
            let is_registered = *registration.borrow_and_update();
            let node = node.borrow().clone().unwrap_or_default();
            let kubelet_check = if is_registered {
                let published = self.published.borrow().by_others();
                let scanned = self
                    .tracker
                    .scan_plugins(&self.kubelet, &node, &published)
                    .await;
                scanned
                    .map_err(NotReady::because(ReadyReason::KubeletUnreachable))
                    .and(self.check_dra())
            } else {
                self.tracker.forget_kubelet();
                Err(NotReady::new(
                    ReadyReason::NotRegistered,
                    "the device plugin has not registered with the kubelet yet",
                ))
            };
            let pause = match kubelet_check {
                Ok(()) => CHECK_INTERVAL,
                Err(_) => RETRY_INTERVAL,
            };
            publish(status, Some(self.check(&node, kubelet_check).await));
            tokio::select! {
                () = sleep(pause) => {}
                () = changed(&mut registration) => self.tracker.forget_kubelet(),
            }
        }
    }

    fn check_dra(&self) -> Result<(), NotReady> {
        let not_registered = |why: &str| NotReady::new(ReadyReason::NotRegistered, why);
        if !self.published.borrow().is_listed {
            return Err(not_registered(
                "the agent has yet to read the node's ResourceSlices",
            ));
        }
        let registration = self.dra_registration.as_ref();
        let outcome = registration.map_or(Ok(()), |outcome| outcome.borrow().clone());
        outcome.map_err(|why| {
            not_registered(&format!(
                "the kubelet has not accepted the DRA driver: {why}"
            ))
        })
    }

    async fn check(&mut self, node: &NodeInfo, kubelet_check: Result<(), NotReady>) -> NodeStatus {
        let kubelet_answers = kubelet_check.is_ok();
        let selection_check = self.tracker.select(node);
        let disk_check = self.maintain_allocations().await;
        let allocatable = self.allocatable(&self.tracker.inventory());
        let allocations = self.manager.snapshot();

        let readiness = match selection_check.and(kubelet_check).and(disk_check) {
            Err(why) => Err(why),
            Ok(()) if allocatable.cards.is_empty() => {
                Err(why_no_cards(&allocatable.withheld, &self.node_name))
            }
            Ok(()) => self.tracker.test_driver(allocations.booked()).await,
        };
        let not_ready = readiness.err();
        let is_testing = not_ready
            .as_ref()
            .is_some_and(|why| why.reason == ReadyReason::SelfTesting);
        let may_publish =
            self.tracker.inventory().is_driver_trusted() || allocatable.cards.is_empty();
        NodeStatus {
            allocatable: may_publish.then_some(allocatable),
            not_ready,
            stuck_resizes: allocations.stuck_resizes(),
            compute_support: self.tracker.compute_support(),
            is_settled: kubelet_answers && !is_testing,
        }
    }

    /// Tries again whatever could not be written, and fails if the disk is not usable.
    async fn maintain_allocations(&self) -> Result<(), NotReady> {
        let manager = self.manager.clone();
        let repaired = unblock(move || {
            manager.retry_resizes();
            manager.repair_state_dir()
        });
        repaired
            .await
            .map_err(NotReady::because(ReadyReason::StateUnusable))
    }

    fn allocatable(&self, inventory: &Inventory) -> Allocatable {
        let cards = inventory.shared_cards().map(|card| Card {
            uuid: card.uuid.to_string(),
            model: card.model.clone(),
            total_bytes: card.total.0,
            capacity_bytes: inventory.capacity(card).0,
            ..Card::default()
        });
        Allocatable {
            driver_version: self.driver_version.clone(),
            injection: self.injection,
            cards: cards.collect(),
            withheld: inventory.all_withheld(),
        }
    }
}

/// Which cards another plugin has, and what to do about that, if there are any.
pub fn describe_contested(withheld: &[WithheldCard], node: &str) -> Option<String> {
    let contested: Vec<_> = withheld
        .iter()
        .filter(|card| card.known_reason() == Some(WithheldReason::Contested))
        .map(|card| card.message.as_str())
        .collect();
    if contested.is_empty() {
        return None;
    }
    Some(format!(
        "{}. To share these, stop the other device plugin or DRA driver here; under NVIDIA's GPU Operator, run: \
         kubectl label node {node} {PLUGIN_LABEL}=false --overwrite. Without that label, a plugin \
         that has stopped keeps its cards for two minutes. To leave them to the other plugin, list \
         the cards to share in the node's annotation {NODE_CARDS}, or write none there",
        contested.join("; ")
    ))
}

fn why_no_cards(withheld: &[WithheldCard], node: &str) -> NotReady {
    if let Some(message) = describe_contested(withheld, node) {
        return NotReady::new(ReadyReason::CardsContested, message);
    }
    let failures: Vec<_> = withheld
        .iter()
        .filter(|card| card.has_failed())
        .map(|card| card.message.as_str())
        .collect();
    if !failures.is_empty() {
        return NotReady::new(ReadyReason::CardsFailed, failures.join("; "));
    }
    let message = format!(
        "no card of this node is chosen for sharing; list some in the node's annotation {NODE_CARDS}"
    );
    NotReady::new(ReadyReason::NoCardsChosen, message)
}
