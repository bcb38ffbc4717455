//! Reaching into objects that are kept as JSON.

use serde_json::Value;

/// The list at `place`, made if there is none.
pub fn list(place: &mut Value) -> &mut Vec<Value> {
    match place {
        Value::Array(list) => list,
        other => {
            *other = Value::Array(Vec::new());
            list(other)
        }
    }
}

/// The items of a list that may be absent.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// The annotations of an object or a template.
pub fn annotations(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object["metadata"]["annotations"]
        .as_object()
        .into_iter()
        .flatten()
}

/// Takes an annotation off an object or a template.
pub fn remove_annotation(object: &mut Value, key: &str) -> Option<Value> {
    object
        .pointer_mut("/metadata/annotations")?
        .as_object_mut()?
        .remove(key)
}

/// Gives an object the field that `source` has, or none if that has none.
pub fn copy_field(object: &mut Value, source: &Value, field: &str) {
    if let Some(value) = source.get(field) {
        object[field] = value.clone();
    } else if let Some(fields) = object.as_object_mut() {
        fields.remove(field);
    }
}
