//! Reading objects so that one bad one does not fail the list or the watch that it is in.

use std::borrow::Cow;

use k8s_openapi::jiff::Timestamp;
use kube::{
    Api, Resource,
    core::{DeserializeGuard, DynamicResourceScope, ObjectMeta},
};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, Error},
};
use serde_json::Value;

/// As much of an object as can be read.
///
/// A time that is out of range becomes the latest that there is. A status that cannot be read is left
/// out, which errs on the safe side: such a node offers nothing, a quota keeps its limit, and a pod
/// keeps its booking.
///
/// kube's [`DeserializeGuard`] alone is not enough. It keeps only the metadata of a bad object, so a
/// running pod with a bad status would lose its booking, and it still fails on a bad time in the
/// metadata. It is used here as the last resort, for an object whose spec cannot be read.
#[derive(Clone, Debug)]
pub struct Lenient<K> {
    object: DeserializeGuard<K>,
    problem: Option<String>,
}

impl<K: Resource<DynamicType = ()>> Lenient<K> {
    /// The same objects as those of `api`.
    pub fn api(api: Api<K>) -> Api<Self> {
        match api.namespace().map(String::from) {
            Some(namespace) => Api::namespaced_with(api.into_client(), &namespace, &()),
            None => Api::all(api.into_client()),
        }
    }

    /// Why the object could not be read as it was sent.
    pub fn problem(&self) -> Option<&str> {
        self.problem.as_deref()
    }

    /// The object, unless its spec cannot be read.
    pub fn into_readable(self) -> Option<K> {
        self.object.0.ok()
    }
}

impl<'de, K: Resource + DeserializeOwned> Deserialize<'de> for Lenient<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut json = Value::deserialize(deserializer)?;
        let problem = match K::deserialize(&json) {
            Ok(object) => {
                return Ok(Self {
                    object: DeserializeGuard(Ok(object)),
                    problem: None,
                });
            }
            Err(error) => Some(error.to_string()),
        };
        clamp_times(&mut json);
        if K::deserialize(&json).is_err()
            && let Some(fields) = json.as_object_mut()
        {
            fields.remove("status");
        }
        let object = DeserializeGuard::deserialize(json).map_err(D::Error::custom)?;
        Ok(Self { object, problem })
    }
}

/// Kubernetes stores later times than a [`Timestamp`] holds. Any user can write one, and in metadata
/// it would defeat [`DeserializeGuard`] too.
fn clamp_times(json: &mut Value) {
    match json {
        Value::Array(items) => items.iter_mut().for_each(clamp_times),
        Value::Object(fields) => {
            for (key, value) in fields {
                let is_time = key.starts_with("time")
                    || ["Time", "Timestamp", "At"]
                        .iter()
                        .any(|ending| key.ends_with(ending));
                match value {
                    Value::String(text) if is_time && text.parse::<Timestamp>().is_err() => {
                        *text = Timestamp::MAX.to_string();
                    }
                    _ if ["labels", "annotations", "matchLabels"].contains(&key.as_str()) => {}
                    _ => clamp_times(value),
                }
            }
        }
        _ => {}
    }
}

impl<K: Resource> Resource for Lenient<K> {
    type DynamicType = K::DynamicType;
    type Scope = DynamicResourceScope;

    fn kind(kind: &K::DynamicType) -> Cow<'_, str> {
        K::kind(kind)
    }

    fn group(kind: &K::DynamicType) -> Cow<'_, str> {
        K::group(kind)
    }

    fn version(kind: &K::DynamicType) -> Cow<'_, str> {
        K::version(kind)
    }

    fn plural(kind: &K::DynamicType) -> Cow<'_, str> {
        K::plural(kind)
    }

    fn metadata_api() -> bool {
        K::metadata_api()
    }

    fn meta(&self) -> &ObjectMeta {
        self.object.meta()
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.object.meta_mut()
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;
    use kube::ResourceExt;
    use serde_json::json;

    use super::*;

    fn read(json: Value) -> Lenient<Pod> {
        assert!(Pod::deserialize(&json).is_err());
        let pod: Lenient<Pod> = serde_json::from_value(json).unwrap();
        assert!(pod.problem().is_some());
        pod
    }

    #[test]
    fn a_time_out_of_range_costs_nothing_else() {
        for time in ["9999-12-31T23:59:59Z", "33715-01-01T00:00:00Z"] {
            let metadata = json!({"deletionTimestamp": time, "labels": {"startTime": "noon"}});
            let conditions = json!([{"type": "A", "status": "True", "lastTransitionTime": time}]);
            let pod = read(json!({"metadata": metadata, "status": {"conditions": conditions}}));
            let pod = pod.into_readable().unwrap();
            assert_eq!(pod.labels()["startTime"], "noon");
            assert_eq!(pod.metadata.deletion_timestamp.unwrap().0, Timestamp::MAX);
            assert_eq!(pod.status.unwrap().conditions.unwrap().len(), 1);
        }
    }

    #[test]
    fn a_bad_status_is_left_out() {
        let spec = json!({"containers": [], "nodeName": "a"});
        let pod = read(json!({"metadata": {}, "spec": spec, "status": {"phase": 1}}));
        let pod = pod.into_readable().unwrap();
        assert_eq!(
            (pod.spec.unwrap().node_name.as_deref(), pod.status),
            (Some("a"), None)
        );
    }

    #[test]
    fn a_bad_spec_leaves_only_the_name() {
        let pod = read(json!({"metadata": {"name": "p"}, "spec": {"priority": 1u64 << 32}}));
        assert_eq!(pod.name_any(), "p");
        assert!(pod.into_readable().is_none());
    }
}
