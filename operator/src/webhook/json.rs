//! Reading and editing Kubernetes objects that are kept as JSON.

use serde_json::Value;

/// The fields of a pod's spec that list containers, in the order in which they start.
pub const CONTAINER_LISTS: [&str; 2] = ["initContainers", "containers"];
/// The fields of a container's `resources` that map a resource to an amount.
pub const RESOURCE_LISTS: [&str; 2] = ["limits", "requests"];

/// The list at `place`. If there is none, an empty one is put there.
pub fn ensure_list(place: &mut Value) -> &mut Vec<Value> {
    match place {
        Value::Array(list) => list,
        other => {
            *other = Value::Array(Vec::new());
            ensure_list(other)
        }
    }
}

/// The items of a list that may be absent.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// The entries of a map that may be absent.
pub fn entries(map: &Value) -> impl Iterator<Item = (&String, &Value)> {
    map.as_object().into_iter().flatten()
}

/// The annotations of an object or a template.
pub fn annotations(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    entries(&object["metadata"]["annotations"])
}

/// Removes an annotation from an object or a template, and returns its value.
pub fn remove_annotation(object: &mut Value, key: &str) -> Option<Value> {
    object
        .pointer_mut("/metadata/annotations")?
        .as_object_mut()?
        .remove(key)
}

/// A pod's container by its index in `containers::all`, where init containers come first.
pub fn container_mut(pod: &mut Value, index: usize) -> &mut Value {
    let init_count = items(&pod["spec"]["initContainers"]).len();
    if index < init_count {
        &mut pod["spec"]["initContainers"][index]
    } else {
        &mut pod["spec"]["containers"][index - init_count]
    }
}

/// Copies a field from `source` to `object`, or removes it from `object` if `source` lacks it.
pub fn copy_field(object: &mut Value, source: &Value, field: &str) {
    if let Some(value) = source.get(field) {
        object[field] = value.clone();
    } else if let Some(fields) = object.as_object_mut() {
        fields.remove(field);
    }
}
