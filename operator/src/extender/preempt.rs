//! `preempt`: which of `kube-scheduler`'s plans to evict pods, for CPU or memory, would help?

use std::collections::HashMap;

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tranche_scheduler::NodeVictims;

use crate::{
    index,
    leader::{Context, now},
};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct PreemptionArgs {
    pod: Pod,
    node_name_to_meta_victims: HashMap<String, MetaVictims>,
}

#[derive(Deserialize, Serialize)]
struct MetaVictims {
    #[serde(rename = "Pods")]
    pods: Option<Vec<MetaPod>>,
    #[serde(rename = "NumPDBViolations")]
    pdb_violations: i64,
}

#[derive(Deserialize, Serialize)]
struct MetaPod {
    #[serde(rename = "UID")]
    uid: String,
}

/// Keeps only the nodes on which the pod would also find a card, and adds the pods that must go for that.
pub fn preempt(ctx: &Context, args: PreemptionArgs) -> Result<Value> {
    let info = index::pod_info(&args.pod)?;
    let mut proposed = args.node_name_to_meta_victims;
    let mut plans = Vec::new();
    for (node, victims) in &mut proposed {
        let pods = victims.pods.take().unwrap_or_default();
        plans.push(NodeVictims {
            node: node.clone(),
            victims: pods.into_iter().map(|pod| pod.uid).collect(),
        });
    }

    let plans = ctx.scheduler.lock().preempt(&info, plans, now());

    let mut accepted = HashMap::new();
    for NodeVictims {
        node,
        victims: uids,
    } in plans
    {
        if let Some(mut victims) = proposed.remove(&node) {
            victims.pods = Some(uids.into_iter().map(|uid| MetaPod { uid }).collect());
            accepted.insert(node, victims);
        }
    }
    Ok(json!({"NodeNameToMetaVictims": accepted}))
}
