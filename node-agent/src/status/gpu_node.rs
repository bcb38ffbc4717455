//! Keeps the node's `GpuNode` in step with what the agent finds.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use anyhow::Result;
use k8s_openapi::{
    api::core::v1::Node, apimachinery::pkg::apis::meta::v1::Condition, jiff::Timestamp,
};
use kube::{
    Api, Client, Resource,
    api::{Patch, PatchParams, PostParams},
};
use serde_json::json;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tranche_api::{
    AwayCard, Card, GpuNode, GpuNodeSpec, GpuNodeStatus, condition, reasons::ReadyReason,
};
use tranche_core::Bytes;

use super::usage::UsageReport;
use crate::{
    channels::changed,
    conditions::NotReady,
    node::NodeInfo,
    readiness::{NodeStatus, describe_contested},
};

/// How often the `GpuNode` is checked for having been deleted or edited.
const RESYNC_INTERVAL: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// All that goes into the `GpuNode`.
#[derive(Clone)]
pub struct StatusSources {
    pub node_name: String,
    pub node_status: watch::Receiver<Option<NodeStatus>>,
    /// The operator marks the `GpuNode` of a node that is not ready, so any change in the node's
    /// readiness calls for a write.
    pub node: watch::Receiver<Option<NodeInfo>>,
    /// Why the agent is about to stop or restart.
    pub stopping: watch::Receiver<Option<NotReady>>,
    pub usage: watch::Receiver<UsageReport>,
    pub unbooked_use: watch::Receiver<BTreeMap<String, Bytes>>,
}

/// What the cluster has been told.
#[derive(Clone, Copy, Default)]
pub struct Written {
    /// Either that the node is ready, or why it cannot be.
    pub is_settled: bool,
    /// That the agent is about to stop or restart.
    pub is_stopping: bool,
}

/// The sources at one moment.
pub struct DesiredStatus {
    node_name: String,
    node_status: Option<NodeStatus>,
    node: Option<NodeInfo>,
    stopping: Option<NotReady>,
    usage: UsageReport,
    unbooked_use: BTreeMap<String, Bytes>,
}

impl StatusSources {
    pub fn read(&mut self) -> DesiredStatus {
        DesiredStatus {
            node_name: self.node_name.clone(),
            node_status: latest(&mut self.node_status),
            node: latest(&mut self.node),
            stopping: latest(&mut self.stopping),
            usage: latest(&mut self.usage),
            unbooked_use: latest(&mut self.unbooked_use),
        }
    }

    async fn changed(&mut self) {
        tokio::select! {
            () = changed(&mut self.node_status) => {}
            () = changed(&mut self.node) => {}
            () = changed(&mut self.stopping) => {}
            () = changed(&mut self.usage) => {}
            () = changed(&mut self.unbooked_use) => {}
        }
    }
}

fn latest<T: Clone>(receiver: &mut watch::Receiver<T>) -> T {
    receiver.borrow_and_update().clone()
}

impl DesiredStatus {
    /// `before` are the conditions that the `GpuNode` has. The status is empty until the agent has
    /// found anything.
    pub fn to_status(&self, before: &[Condition]) -> GpuNodeStatus {
        let Some(node_status) = &self.node_status else {
            return GpuNodeStatus::default();
        };
        let mut status = GpuNodeStatus {
            conditions: vec![self.ready_condition(node_status, before)],
            pods: self.usage.pods.clone(),
            pods_without_share: self.usage.pods_without_share.clone(),
            stuck_resizes: node_status.stuck_resizes.clone(),
            ..GpuNodeStatus::default()
        };
        let Some(allocatable) = &node_status.allocatable else {
            return status;
        };
        status.driver_version = Some(allocatable.driver_version.clone());
        status.injection = Some(allocatable.injection.into());
        status.elastic_memory = true;
        status.compute = node_status.compute_support == Some(Ok(()));
        status.compute_problem = node_status.compute_support.clone().and_then(Result::err);
        status.summary = Some(summarize(&allocatable.cards));
        status.cards = allocatable
            .cards
            .iter()
            .map(|card| self.with_usage(card))
            .collect();
        status.withheld = allocatable.withheld.clone();
        let exclusive = match describe_contested(&allocatable.withheld, &self.node_name) {
            Some(message) => {
                let reason = ReadyReason::CardsContested.as_str();
                condition(before, GpuNode::EXCLUSIVE, false, reason, message)
            }
            None => condition(before, GpuNode::EXCLUSIVE, true, "Exclusive", String::new()),
        };
        status.conditions.push(exclusive);
        status
    }

    fn ready_condition(&self, node_status: &NodeStatus, before: &[Condition]) -> Condition {
        let of_agent = self.stopping.as_ref().or(node_status.not_ready.as_ref());
        let of_node = self
            .node
            .as_ref()
            .and_then(|node| node.readiness.complaint.as_ref());
        let (reason, message) = match (of_agent, of_node) {
            (Some(why), _) => (why.reason, why.message.clone()),
            (None, Some(message)) => (ReadyReason::NodeNotReady, message.clone()),
            (None, None) => (ReadyReason::Ready, String::new()),
        };
        let is_ready = reason == ReadyReason::Ready;
        condition(before, GpuNode::READY, is_ready, reason.as_str(), message)
    }

    fn with_usage(&self, card: &Card) -> Card {
        let usage = self
            .usage
            .cards
            .get(&card.uuid)
            .copied()
            .unwrap_or_default();
        let unbooked_use = self
            .unbooked_use
            .get(&card.uuid)
            .copied()
            .unwrap_or_default();
        Card {
            booked_bytes: usage.booked.0,
            used_bytes: usage.used.0,
            unbooked_use_bytes: unbooked_use.0,
            utilization_percent: usage.utilization_percent,
            ..card.clone()
        }
    }
}

/// Such as `2x24Gi,1x80Gi`.
fn summarize(cards: &[Card]) -> String {
    let runs: Vec<_> = cards
        .chunk_by(|a, b| a.capacity_bytes == b.capacity_bytes)
        .map(|run| format!("{}x{}", run.len(), run[0].capacity()))
        .collect();
    runs.join(",")
}

pub async fn run(
    client: &Client,
    mut sources: StatusSources,
    written: &watch::Sender<Written>,
) -> Infallible {
    loop {
        let desired = sources.read();
        if let Err(error) = write(client, &desired).await {
            tracing::warn!(error = format!("{error:#}"), "cannot write the GpuNode");
            sleep(RETRY_INTERVAL).await;
            continue;
        }
        written.send_replace(Written {
            is_settled: desired.node_status.is_some_and(|status| status.is_settled),
            is_stopping: desired.stopping.is_some(),
        });
        let _ = timeout(RESYNC_INTERVAL, sources.changed()).await;
    }
}

async fn write(client: &Client, desired: &DesiredStatus) -> Result<()> {
    if desired.node_status.is_none() {
        return Ok(());
    }
    let name = &desired.node_name;
    let api = Api::<GpuNode>::all(client.clone());
    let object = match api.get_opt(name).await? {
        Some(object) => object,
        None => {
            let node = Api::<Node>::all(client.clone()).get(name).await?;
            let mut object = GpuNode::new(name, GpuNodeSpec {});
            object.metadata.owner_references = node.owner_ref(&()).map(|owner| vec![owner]);
            api.create(&PostParams::default(), &object).await?
        }
    };
    let before = object.status.unwrap_or_default();
    let mut status = desired.to_status(&before.conditions);
    status.away = AwayCard::list(&before, &status, Timestamp::now());
    if status == before {
        return Ok(());
    }
    if status.conditions != before.conditions
        && let Some(ready) = status.conditions.first()
    {
        tracing::info!(
            ready = ready.status,
            reason = ready.reason,
            detail = ready.message,
            "the GpuNode's conditions have changed"
        );
    }
    let replace_status = json!([{"op": "add", "path": "/status", "value": status}]);
    let patch = Patch::<()>::Json(serde_json::from_value(replace_status)?);
    api.patch_status(name, &PatchParams::default(), &patch)
        .await?;
    Ok(())
}
