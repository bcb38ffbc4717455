//! Keeps the node's `GpuNode` in step with what the agent finds.

use std::{collections::BTreeMap, convert::Infallible, net::SocketAddr, time::Duration};

use anyhow::Result;
use k8s_openapi::{
    api::core::v1::Node, apimachinery::pkg::apis::meta::v1::Condition, jiff::Timestamp,
};
use kube::{
    Api, Client, Resource,
    api::{Patch, PatchParams, PostParams},
};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tranche_api::{
    AwayCard, Card, GpuNode, GpuNodeSpec, GpuNodeStatus, NodeReadiness, StuckResize, WithheldCard,
    condition,
};
use tranche_core::Bytes;
use tranche_runtime::{
    http::{self, Limits, Server},
    metrics,
};

use crate::{audit::Uses, metrics::Metrics};

/// How often the `GpuNode` is checked for having been deleted or edited.
const RESYNC: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(1);
/// How long a stop waits for the API server.
const PATIENCE: Duration = Duration::from_secs(5);

/// Why no pod can be placed here.
#[derive(Clone, Debug, PartialEq)]
pub struct Unready {
    pub reason: &'static str,
    pub message: String,
}

impl Unready {
    pub fn because<E: Into<anyhow::Error>>(reason: &'static str) -> impl FnOnce(E) -> Self {
        move |error| Self {
            reason,
            message: format!("{:#}", error.into()),
        }
    }
}

#[derive(Clone, PartialEq)]
pub struct Offer {
    pub driver_version: String,
    pub injection: &'static str,
    pub cards: Vec<Card>,
    pub withheld: Vec<WithheldCard>,
}

#[derive(Clone, PartialEq)]
pub struct Finding {
    pub offer: Option<Offer>,
    pub unready: Option<Unready>,
    /// Whether the agent has done all that it can.
    pub is_final: bool,
}

#[derive(Clone, Default, PartialEq)]
struct State {
    finding: Option<Finding>,
    /// By card.
    unbooked_use: BTreeMap<String, Bytes>,
    uses: Uses,
    stuck_resizes: Vec<StuckResize>,
    /// The operator closes a node that is not ready, so any change in this calls for a write.
    node: NodeReadiness,
    /// Why the agent is about to go.
    closed: Option<Unready>,
}

pub struct Reporter {
    client: Client,
    node: String,
    wanted: watch::Sender<State>,
    published: watch::Sender<State>,
    /// Why the agent should start afresh.
    pub restart: watch::Sender<Option<Unready>>,
    pub metrics: Metrics,
}

impl Reporter {
    pub fn new(client: Client, node: &str) -> Self {
        Self {
            client,
            node: node.into(),
            wanted: Default::default(),
            published: Default::default(),
            restart: Default::default(),
            metrics: Metrics::default(),
        }
    }

    pub fn found(&self, finding: Finding) {
        self.wanted
            .send_if_modified(|state| state.finding.replace(finding) != state.finding);
    }

    pub fn found_unbooked_use(&self, found: BTreeMap<String, Bytes>) {
        self.wanted.send_if_modified(|state| {
            std::mem::replace(&mut state.unbooked_use, found) != state.unbooked_use
        });
    }

    pub fn found_use(&self, uses: Uses) {
        self.wanted.send_modify(|state| state.uses = uses);
    }

    pub fn found_stuck_resizes(&self, found: Vec<StuckResize>) {
        self.wanted.send_if_modified(|state| {
            std::mem::replace(&mut state.stuck_resizes, found) != state.stuck_resizes
        });
    }

    pub fn found_node(&self, found: NodeReadiness) {
        self.wanted
            .send_if_modified(|state| std::mem::replace(&mut state.node, found) != state.node);
    }

    pub fn start_afresh(&self, why: Unready) {
        self.restart.send_replace(Some(why));
    }

    /// Has the operator stop placing pods here, since the kubelet fails them while we are away.
    pub async fn close(&self, why: Unready) {
        self.wanted.send_modify(|state| state.closed = Some(why));
        let _ = timeout(
            PATIENCE,
            self.published
                .subscribe()
                .wait_for(|state| state.closed.is_some()),
        )
        .await;
    }

    pub async fn publish(&self) -> Infallible {
        let mut wanted = self.wanted.subscribe();
        loop {
            let state = wanted.borrow_and_update().clone();
            if let Err(error) = self.write(&state).await {
                tracing::warn!(error = format!("{error:#}"), "cannot write the GpuNode");
                sleep(RETRY).await;
                continue;
            }
            self.published.send_replace(state);
            let _ = timeout(RESYNC, wanted.changed()).await;
        }
    }

    /// The agent is ready once it has told the cluster either that the node is, or why it cannot
    /// be. A node with no GPU must not hold up a rollout.
    pub async fn serve_status(&self, address: SocketAddr) -> Result<()> {
        let published = self.published.subscribe();
        let is_ready = move || {
            published
                .borrow()
                .finding
                .as_ref()
                .is_some_and(|it| it.is_final)
        };
        let (node, wanted, figures) = (
            self.node.clone(),
            self.wanted.subscribe(),
            self.metrics.clone(),
        );
        let scrape = metrics::route(move |page| {
            let state = wanted.borrow().clone();
            let found = state
                .finding
                .as_ref()
                .map(|finding| status(&node, finding, &state, &[]));
            figures.fill(page, &node, &found.unwrap_or_default());
        });
        Server::open(address, Limits::STATUS)?
            .serve(http::health(is_ready).merge(scrape))
            .await
    }

    async fn write(&self, state: &State) -> Result<()> {
        let Some(finding) = &state.finding else {
            return Ok(());
        };
        let api = Api::<GpuNode>::all(self.client.clone());
        let mut object = match api.get_opt(&self.node).await? {
            Some(object) => object,
            None => {
                let node = Api::<Node>::all(self.client.clone())
                    .get(&self.node)
                    .await?;
                let mut object = GpuNode::new(&self.node, GpuNodeSpec {});
                object.metadata.owner_references = node.owner_ref(&()).map(|owner| vec![owner]);
                api.create(&PostParams::default(), &object).await?
            }
        };
        let before = object.status.take().unwrap_or_default();
        let mut status = status(&self.node, finding, state, &before.conditions);
        status.away = AwayCard::list(&before, &status, Timestamp::now());
        if status != before {
            let ready = &status.conditions[0];
            if status.conditions != before.conditions {
                tracing::info!(
                    ready = ready.status,
                    reason = ready.reason,
                    detail = ready.message,
                    "the node's state"
                );
            }
            let whole = serde_json::json!([{"op": "add", "path": "/status", "value": status}]);
            api.patch_status(
                &self.node,
                &PatchParams::default(),
                &Patch::<()>::Json(serde_json::from_value(whole)?),
            )
            .await?;
        }
        Ok(())
    }
}

fn status(node: &str, finding: &Finding, state: &State, before: &[Condition]) -> GpuNodeStatus {
    let offer = finding.offer.as_ref();
    let (ready, reason, message) = match state.closed.as_ref().or(finding.unready.as_ref()) {
        Some(Unready { reason, message }) => (false, *reason, message.clone()),
        None => match &state.node.complaint {
            Some(message) => (false, GpuNode::NODE_NOT_READY, message.clone()),
            None => (true, "Ready", String::new()),
        },
    };
    let mut cards = offer.map(|offer| offer.cards.clone()).unwrap_or_default();
    for card in &mut cards {
        card.unbooked_use_bytes = state
            .unbooked_use
            .get(&card.uuid)
            .map_or(0, |bytes| bytes.0);
        (card.booked_bytes, card.used_bytes) = state
            .uses
            .cards
            .get(&card.uuid)
            .copied()
            .unwrap_or_default();
    }
    let runs = cards.chunk_by(|a, b| a.capacity_bytes == b.capacity_bytes);
    let summary = runs
        .map(|run| format!("{}x{}", run.len(), run[0].capacity()))
        .collect::<Vec<_>>()
        .join(",");
    let withheld = offer
        .map(|offer| offer.withheld.clone())
        .unwrap_or_default();
    let exclusive = offer.map(|_| match crate::offer::contest(&withheld, node) {
        Some(message) => condition(before, "Exclusive", false, "CardsContested", message),
        None => condition(before, "Exclusive", true, "Exclusive", String::new()),
    });
    let ready = condition(before, GpuNode::READY, ready, reason, message);
    GpuNodeStatus {
        driver_version: offer.map(|offer| offer.driver_version.clone()),
        injection: offer.map(|offer| offer.injection.into()),
        summary: offer.map(|_| summary),
        cards,
        pods: state.uses.pods.clone(),
        pods_without_share: state.uses.pods_without_share.clone(),
        away: Vec::new(),
        stuck_resizes: state.stuck_resizes.clone(),
        withheld,
        conditions: [ready].into_iter().chain(exclusive).collect(),
    }
}
