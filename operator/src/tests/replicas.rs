//! Moving the operator's replicas apart.

use serde_json::{Value, json};

use super::fixtures::{cluster, context, locally};
use crate::controllers::replica_spread;

/// Both replicas are on the node `a`. Returns those that are left after one pass.
async fn after(kind: &str, name: &str, change: &Value) -> Vec<String> {
    let api = cluster();
    let tolerations = json!([
        {"key": "ours", "operator": "Exists"},
        {"key": "not-ready", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300},
    ]);
    let spec = json!({"nodeName": "a", "containers": [], "tolerations": tolerations});
    let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    for name in ["host", "other"] {
        api.put("pods", name, &json!({"spec": spec, "status": status}));
    }
    api.put(kind, name, change);
    replica_spread::reconcile(&context(&api)).await.unwrap();
    api.names("pods")
}

fn tainted(key: &str, effect: &str) -> Value {
    json!({"spec": {"taints": [{"key": key, "effect": effect}]}})
}

#[test]
fn the_follower_moves_if_another_node_would_take_it() {
    locally(async {
        for node in [
            json!({}),
            tainted("ours", "NoSchedule"),
            tainted("x", "PreferNoSchedule"),
        ] {
            assert_eq!(after("nodes", "b", &node).await, ["host"], "{node}");
        }
    });
}

#[test]
fn nothing_moves_otherwise() {
    locally(async {
        for (kind, name, change) in [
            (
                "nodes",
                "b",
                tainted("node.kubernetes.io/unschedulable", "NoSchedule"),
            ),
            ("nodes", "b", tainted("not-ready", "NoExecute")),
            ("pods", "host", json!({"spec": {"nodeName": "b"}})),
            ("pods", "host", json!({"status": {"conditions": []}})),
            (
                "pods",
                "host",
                json!({"metadata": {"labels": {"pod-template-hash": "old"}}}),
            ),
            (
                "pods",
                "host",
                json!({"metadata": {"deletionTimestamp": "2000-01-01T00:00:00Z"}}),
            ),
        ] {
            assert_eq!(
                after(kind, name, &change).await,
                ["host", "other"],
                "{change}"
            );
        }
    });
}
