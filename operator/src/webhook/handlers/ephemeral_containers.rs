//! Gives no card to the containers that `kubectl debug` adds to a pod with a share.

use k8s_openapi::api::core::v1::Container;
use serde::Deserialize;
use serde_json::Value;
use tranche_api::{names::VISIBLE_DEVICES, request::Problems};

use crate::webhook::{
    context::{Context, Outcome},
    json::items,
    pod::visible_devices::{self, Access},
};

pub fn admit(_: &Context, pod: &mut Value, old: Option<&Value>) -> Outcome {
    let Some(Value::Array(containers)) = pod.pointer_mut("/spec/ephemeralContainers") else {
        return Ok(Vec::new());
    };
    let existing = old
        .map(|old| items(&old["spec"]["ephemeralContainers"]))
        .unwrap_or_default();
    let mut warnings = Vec::new();
    for container in containers {
        // An ephemeral container cannot be changed once it exists.
        if existing.iter().any(|old| old["name"] == container["name"]) {
            continue;
        }
        let parsed = Container::deserialize(&*container).map_err(Problems::one)?;
        if visible_devices::asks_for_cards(&parsed) {
            warnings.push(format!(
                "{VISIBLE_DEVICES} is ignored: an ephemeral container gets no card; to use the GPU, run kubectl exec"
            ));
        }
        visible_devices::confine(container, &parsed, Access::Nothing);
    }
    Ok(warnings)
}
