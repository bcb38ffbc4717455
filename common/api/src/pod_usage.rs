//! The condition in which a node's agent tells a pod's owner what the pod uses.
//!
//! A `GpuNode` has the same figures, but it names every team's pods, and forgets a pod that has ended.
//! The condition's message is JSON. Pods keep it across upgrades, so every later release must read it.

use k8s_openapi::{
    api::core::v1::{Pod, PodCondition},
    jiff::Timestamp,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    condition::{as_stored, pod_condition},
    gpu_node::PoolUse,
    names::USAGE,
};

const VERSION: u32 = 1;

#[derive(Deserialize, Serialize)]
struct Message {
    version: u32,
    grants: Vec<PoolUse>,
}

/// What a pod's condition says.
#[derive(Clone, Debug, PartialEq)]
pub struct ReportedUsage {
    /// One entry for each card of each of the pod's pools.
    pub grants: Vec<PoolUse>,
    /// When it was written.
    pub at: Timestamp,
}

impl ReportedUsage {
    /// None if the pod has no such condition, or one that this release cannot read.
    pub fn of(pod: &Pod) -> Option<Self> {
        let condition = pod_condition(pod, USAGE)?;
        let message: Message = serde_json::from_str(condition.message.as_ref()?).ok()?;
        (message.version == VERSION).then_some(Self {
            grants: message.grants,
            at: condition.last_probe_time.as_ref()?.0,
        })
    }

    /// The condition to write.
    pub fn to_condition(&self) -> PodCondition {
        let message = Message {
            version: VERSION,
            grants: self.grants.clone(),
        };
        PodCondition {
            type_: USAGE.into(),
            status: "True".into(),
            reason: Some("Measured".into()),
            message: Some(json!(message).to_string()),
            last_probe_time: Some(as_stored(self.at)),
            ..PodCondition::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(message: &str) -> Option<ReportedUsage> {
        let condition = json!({
            "type": USAGE, "status": "True", "message": message, "lastProbeTime": "1970-01-01T00:01:00Z",
        });
        let pod = json!({"metadata": {}, "status": {"conditions": [condition]}});
        ReportedUsage::of(&serde_json::from_value(pod).unwrap())
    }

    #[test]
    fn version_1_is_read_and_another_is_not_guessed_at() {
        let text = r#"{"version":1,"grants":[{"pool":0,"uuid":"GPU-1","limitBytes":4,"usedBytes":1,"peakBytes":3,"refusals":2}]}"#;
        let usage = read(text).unwrap();
        assert_eq!((usage.grants[0].peak_bytes, usage.at.as_second()), (3, 60));
        assert_eq!(read(&usage.to_condition().message.unwrap()), Some(usage));
        assert_eq!(
            read(&text.replace(r#""version":1"#, r#""version":2"#)),
            None
        );
    }
}
