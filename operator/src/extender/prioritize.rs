//! `prioritize`: which of the nodes that a pod likes equally does its policy prefer?
//!
//! This is called only for a pod with node preferences, since any other is offered one node. The nodes
//! come back in the order in which `filter` gave them, which is best first. The chart weighs the pod's
//! own preferences far above these scores.

use serde::Deserialize;
use serde_json::{Value, json};

/// `MaxExtenderPriority`
const MAX_SCORE: u32 = 10;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct PrioritizeArgs {
    node_names: Vec<String>,
}

pub fn prioritize(args: &PrioritizeArgs) -> Value {
    let by_rank = args.node_names.iter().zip(1u32..);
    // There are few scores, so most of them go to telling the first nodes apart.
    by_rank
        .map(|(node, rank)| json!({"Host": node, "Score": MAX_SCORE.saturating_sub(rank.ilog2())}))
        .collect()
}
