//! Keeps Kueue from counting pods of different sizes as alike.
//!
//! Kueue counts a group of plain pods by role: each pod as the first one with the same hash of its
//! spec. Its webhook is called before Tranche's, so it takes that hash before the pod has slices.

use serde_json::Value;
use tranche_api::names::SLICE_RESOURCES;

use crate::webhook::json::{CONTAINER_LISTS, items};

const ROLE: &str = "kueue.x-k8s.io/role-hash";
const HASH_LENGTH: usize = 8;

/// Adds the pod's slices to its role. A role that is a name, such as `worker`, is left as it is.
pub fn add_slices_to_role(pod: &mut Value) {
    let role = pod["metadata"]["annotations"][ROLE].as_str();
    let is_hash = |role: &&str| {
        role.len() == HASH_LENGTH && role.bytes().all(|byte| byte.is_ascii_hexdigit())
    };
    let Some(hash) = role.filter(is_hash) else {
        return;
    };
    let containers = CONTAINER_LISTS
        .iter()
        .flat_map(|list| items(&pod["spec"][list]));
    let slices = containers
        .flat_map(|container| SLICE_RESOURCES.map(|name| &container["resources"]["limits"][name]))
        .filter_map(|count| count.as_str()?.parse().ok())
        .fold(0, u64::saturating_add);
    pod["metadata"]["annotations"][ROLE] = format!("{hash}-{slices}").into();
}
