//! Keeps what the node offers in step with the administrator, other plugins, the kubelet and the
//! state folder's disk.

use std::{
    convert::Infallible,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use tokio::{sync::watch, time::sleep};
use tranche_api::{WithheldCard, names::NODE_CARDS};
use tranche_device_plugin::Kubelet;

use crate::{
    Options,
    driver_trial::{DriverTrial, TESTING},
    neighbours::Neighbours,
    own_node::{OwnNode, PLUGIN_LABEL},
    provider::Pools,
    report::{Finding, Reporter, Unready},
};

/// Far less than the kubelet takes to tell the scheduler of another plugin's devices.
const PERIOD: Duration = Duration::from_secs(1);

pub async fn run(
    pools: &Arc<Pools>,
    node: watch::Receiver<Option<OwnNode>>,
    kubelet: &Kubelet,
    options: &Options,
    reporter: &Reporter,
    mut connected: watch::Receiver<bool>,
) -> Infallible {
    let node = || node.borrow().clone().unwrap_or_default();
    let cards = &pools.installation.driver.cards;
    let mut neighbours =
        Neighbours::recall(&options.state_dir, cards, node().runs_plugin == Some(true));
    let (mut is_checked, mut applied, mut trial) = (false, None, DriverTrial::default());
    loop {
        let is_connected = *connected.borrow_and_update();
        let OwnNode {
            runs_plugin,
            annotations,
            ..
        } = node();
        let chosen = options.choice().with(&annotations, cards, &pools.absent);
        let is_patient = runs_plugin != Some(false)
            && options.cards.is_empty()
            && !annotations.contains_key(NODE_CARDS);
        let look = async {
            if !is_connected {
                return Ok(());
            } else if !is_checked {
                kubelet.check().await?;
            }
            neighbours
                .look(kubelet, cards, !is_checked, is_patient)
                .await
        };
        let looked = look.await;
        is_checked = is_connected && looked.is_ok();
        pools.allotment.lock().contested = neighbours.contested();
        let chosen = chosen.map(|choice| pools.allotment.lock().choice = choice);
        let allotment = pools.allotment.lock().clone();
        if applied.replace(allotment) != applied || !pools.stuck_resizes().is_empty() {
            pools.reconcile(&mut pools.store.lock());
        }
        reporter.found_stuck_resizes(pools.stuck_resizes());
        let (offer, disk) = (pools.offer(), pools.store.lock().check());
        let unready = match (chosen, looked, disk) {
            (Err(message), ..) => Some(Unready {
                reason: "InvalidSetting",
                message,
            }),
            _ if !is_connected => Some(Unready {
                reason: "NotRegistered",
                message: "the kubelet has not taken the device plugin".into(),
            }),
            (_, Err(error), _) => Some(Unready::because("KubeletUnreachable")(error)),
            (.., Err(error)) => Some(Unready::because("StateUnusable")(error)),
            _ if offer.cards.is_empty() => Some(all_withheld(&offer.withheld, &options.node_name)),
            _ => trial.poll(pools).await,
        };
        let is_trusted = pools.trusts_driver.load(Ordering::Relaxed);
        let offer = Some(offer).filter(|offer| is_trusted || offer.cards.is_empty());
        let is_final = is_checked && unready.as_ref().is_none_or(|why| why.reason != TESTING);
        reporter.found(Finding {
            offer,
            unready,
            is_final,
        });
        tokio::select! {
            () = sleep(if is_checked { PERIOD } else { PERIOD / 4 }) => {}
            Ok(()) = connected.changed() => is_checked = false,
        }
    }
}

/// What to do about contested cards, if there are any.
pub fn contest(withheld: &[WithheldCard], node: &str) -> Option<String> {
    let contested = withheld
        .iter()
        .filter(|card| card.reason == WithheldCard::CONTESTED);
    let each: Vec<_> = contested.map(|card| card.message.as_str()).collect();
    (!each.is_empty()).then(|| format!(
        "{}. To share these, stop the other device plugin here; under NVIDIA's GPU Operator, run: kubectl label \
         node {node} {PLUGIN_LABEL}=false --overwrite. Without that label, a plugin that is away \
         keeps its cards for two minutes. To leave them to it, list the \
         cards to share in the node's annotation {NODE_CARDS}, or write none there",
        each.join("; ")
    ))
}

fn all_withheld(withheld: &[WithheldCard], node: &str) -> Unready {
    let failed: Vec<_> = withheld
        .iter()
        .filter(|it| it.has_failed())
        .map(|it| &*it.message)
        .collect();
    match contest(withheld, node) {
        Some(message) => Unready {
            reason: "CardsContested",
            message,
        },
        None if !failed.is_empty() => Unready {
            reason: "CardsFailed",
            message: failed.join("; "),
        },
        None => Unready {
            reason: "NoCardsChosen",
            message: "no card of this node is to be shared".into(),
        },
    }
}
