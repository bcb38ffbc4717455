//! `prioritize`: which of the nodes that a pod likes equally does its policy prefer?
//!
//! This is called only for a pod with node preferences, since any other is offered one node. The nodes
//! come back in the order in which `filter` gave them, which is best first. The chart weighs the pod's
//! own preferences far above these scores.

use serde::Deserialize;
use serde_json::{Value, json};

/// A node scores one for each of these that its rank is within. The protocol allows scores only up to
/// 10, so most of them go to telling the first nodes apart.
const RANKS: [usize; 10] = [1, 2, 3, 4, 6, 9, 16, 32, 64, 128];

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct PrioritizeArgs {
    node_names: Vec<String>,
}

pub fn prioritize(args: &PrioritizeArgs) -> Value {
    let score = |rank| RANKS.iter().filter(|last| rank <= **last).count();
    let by_rank = args.node_names.iter().zip(1..);
    by_rank
        .map(|(node, rank)| json!({"Host": node, "Score": score(rank)}))
        .collect()
}
