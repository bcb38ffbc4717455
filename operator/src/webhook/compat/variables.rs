//! The environment variables by which programs size themselves under Aliyun and KAI.
//!
//! A program multiplies the card's total memory by what they say. Under Tranche that total is
//! already the share, so they say that the container has all of it.

use serde_json::{Value, json};

use crate::webhook::json::ensure_list;

const ALIYUN: [&str; 2] = ["ALIYUN_COM_GPU_MEM_CONTAINER", "ALIYUN_COM_GPU_MEM_DEV"];
const KAI: &str = "GPU_PORTION";

/// `units` is the container's amount of Aliyun's resource.
pub fn set_for_aliyun(container: &mut Value, units: &str) {
    for name in ALIYUN {
        set_default(container, name, units);
    }
}

pub fn set_for_kai(container: &mut Value) {
    set_default(container, KAI, "1");
}

/// Whether an entry of a container's `env` defines one of them.
pub fn is_size_variable(entry: &Value) -> bool {
    entry["name"] == KAI || ALIYUN.iter().any(|name| entry["name"] == *name)
}

/// It comes first, so that the container's own variables can refer to it.
fn set_default(container: &mut Value, name: &str, value: &str) {
    let env = ensure_list(&mut container["env"]);
    if env.iter().all(|entry| entry["name"] != name) {
        env.insert(0, json!({"name": name, "value": value}));
    }
}
