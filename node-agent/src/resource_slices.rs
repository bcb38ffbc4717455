//! The node's `ResourceSlice`s: publishing the agent's own, and finding cards in other drivers'.
//!
//! The agent's devices are slots that stand for nothing. A claim for one only makes the kubelet call the
//! agent, and the operator still chooses the card.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, Client, CustomResource, Resource, ResourceExt,
    api::{ListParams, Patch, PatchParams},
    runtime::watcher,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::{sync::watch, time::sleep};
use tranche_api::names::DRA_DRIVER;
use tranche_device_plugin::Devices;
use tranche_runtime::{Change, watch_objects};

use crate::channels::changed;

/// The most that one `ResourceSlice` can have. Each container with a share takes one.
const SLOTS: usize = 128;
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// The fields that the agent reads.
#[derive(CustomResource, Clone, Debug, Deserialize, Serialize)]
#[kube(
    group = "resource.k8s.io",
    version = "v1",
    kind = "ResourceSlice",
    schema = "disabled"
)]
pub struct ResourceSliceSpec {
    driver: String,
    #[serde(default)]
    devices: Vec<Value>,
}

/// What the node's slices show.
#[derive(Clone, Default)]
pub struct Published {
    pub is_listed: bool,
    /// By the slice's UID: its driver, and the UUIDs of the cards that it offers.
    slices: BTreeMap<String, Devices>,
}

impl Published {
    /// The cards that other drivers offer.
    pub fn by_others(&self) -> Vec<Devices> {
        let all = self.slices.values();
        all.filter(|slice| slice.resource_name != DRA_DRIVER && !slice.device_ids.is_empty())
            .cloned()
            .collect()
    }

    fn has_own(&self) -> bool {
        let mut all = self.slices.values();
        all.any(|slice| slice.resource_name == DRA_DRIVER)
    }
}

pub async fn watch(client: Client, node: &str, published: &watch::Sender<Published>) -> Infallible {
    let on_node = watcher::Config::default().fields(&format!("spec.nodeName={node}"));
    let on_change = |change: Change<ResourceSlice>| {
        published.send_modify(|published| match change {
            Change::Apply(slice) => {
                let devices = Devices {
                    device_ids: card_uuids(&slice.spec),
                    resource_name: slice.spec.driver.clone(),
                };
                let uid = slice.uid().unwrap_or_default();
                published.slices.insert(uid, devices);
            }
            Change::Delete(slice) => drop(published.slices.remove(&slice.uid)),
            Change::InitDone { .. } => published.is_listed = true,
        });
    };
    watch_objects(Api::all(client), on_node, on_change).await
}

/// Drivers choose their attributes' names. NVIDIA's has `uuid`, and `parentUUID` for a MIG device.
fn card_uuids(spec: &ResourceSliceSpec) -> Vec<String> {
    let devices = spec.devices.iter();
    let attributes = devices.filter_map(|device| device["attributes"].as_object());
    let texts =
        attributes.flat_map(|all| all.values().filter_map(|value| value["string"].as_str()));
    let uuids = texts.filter(|text| text.starts_with("GPU-"));
    uuids.map(String::from).collect()
}

/// The kubelet deletes the slice as it starts, and 30 s after the agent has gone.
pub async fn keep_slots_published(
    client: &Client,
    node: &str,
    mut published: watch::Receiver<Published>,
) -> Infallible {
    loop {
        let is_missing = {
            let published = published.borrow_and_update();
            published.is_listed && !published.has_own()
        };
        if !is_missing {
            changed(&mut published).await;
            continue;
        }
        if let Err(error) = publish_slots(client, node).await {
            tracing::warn!(%error, "cannot publish the node's ResourceSlice");
        }
        sleep(RETRY_INTERVAL).await;
    }
}

async fn publish_slots(client: &Client, node: &str) -> kube::Result<()> {
    // The slice goes with its node.
    let by_name = ListParams::default().fields(&format!("metadata.name={node}"));
    let nodes = Api::<Node>::all(client.clone()).list(&by_name).await?;
    let owners = nodes
        .iter()
        .filter_map(|node| node.controller_owner_ref(&()));
    let slots = (0..SLOTS).map(|number| json!({"name": format!("slot-{number}")}));
    let name = format!("{node}-{DRA_DRIVER}");
    let slice = json!({
        "apiVersion": ResourceSlice::api_version(&()),
        "kind": ResourceSlice::kind(&()),
        "metadata": {"name": name, "ownerReferences": Vec::from_iter(owners)},
        "spec": {
            "driver": DRA_DRIVER,
            "nodeName": node,
            "pool": {"name": node, "generation": 1, "resourceSliceCount": 1},
            "devices": Vec::from_iter(slots),
        },
    });
    let api = Api::<ResourceSlice>::all(client.clone());
    let params = PatchParams::apply("tranche-node").force();
    api.patch(&name, &params, &Patch::Apply(slice)).await?;
    Ok(())
}
