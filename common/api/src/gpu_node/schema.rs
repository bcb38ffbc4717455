//! Schemas for field types that Kubernetes does not have.

use schemars::{Schema, SchemaGenerator, json_schema};

/// Kubernetes has no unsigned formats, so this is a signed integer that cannot be negative.
pub fn unsigned(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "integer", "format": "int64", "minimum": 0})
}
