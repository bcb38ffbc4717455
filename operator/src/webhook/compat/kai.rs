//! KAI Scheduler, whose pods ask for GPU memory in annotations.

use serde_json::Value;
use tranche_api::names::{CONTAINER_GPU_MEMORY, CONTAINERS, GPU_MEMORY, GPUS};

use super::{translation::Translation, variables};
use crate::webhook::json::CONTAINER_LISTS;

/// An amount. Without a unit it is in MiB.
const MEMORY: &str = "gpu-memory";
const FRACTION: &str = "gpu-fraction";
const CONTAINER_NAME: &str = "gpu-fraction-container-name";
/// KAI's annotations whose values mean the same in one of Tranche's.
const EQUIVALENTS: [(&str, &str); 2] = [
    ("gpu-fraction-num-devices", GPUS),
    (CONTAINER_NAME, CONTAINERS),
];

/// Returns whether the pod was written for KAI.
pub fn translate(translation: &mut Translation) -> bool {
    match (
        value_of(translation, MEMORY),
        value_of(translation, FRACTION),
    ) {
        (Some(mib), None) if mib.bytes().all(|byte| byte.is_ascii_digit()) => {
            translation.annotate(GPU_MEMORY, &format!("{mib}Mi"), MEMORY);
        }
        (Some(size), None) => translation.annotate(GPU_MEMORY, &size, MEMORY),
        (None, Some(fraction)) => translation.annotate(GPU_MEMORY, &fraction, FRACTION),
        (Some(_), Some(_)) => {
            translation.refuse(format!(
                "the pod has both {MEMORY} and {FRACTION}; remove one of the two"
            ));
            return false;
        }
        (None, None) => {
            refuse_container_sizes(translation);
            return false;
        }
    }
    for (theirs, ours) in EQUIVALENTS {
        if let Some(value) = value_of(translation, theirs) {
            translation.annotate(ours, &value, theirs);
        }
    }
    set_variables(translation);
    true
}

/// KAI gives the share to the container that the pod names, or else to its first.
fn set_variables(translation: &mut Translation) {
    let named = value_of(translation, CONTAINER_NAME);
    let name = named.map_or_else(
        || translation.pod["spec"]["containers"][0]["name"].clone(),
        Value::from,
    );
    for list in CONTAINER_LISTS {
        let containers = translation.pod.pointer_mut(&format!("/spec/{list}"));
        let containers = containers
            .and_then(Value::as_array_mut)
            .into_iter()
            .flatten();
        containers
            .filter(|container| container["name"] == name)
            .for_each(variables::set_for_kai);
    }
}

fn value_of(translation: &Translation, key: &str) -> Option<String> {
    let value = translation.original_annotations.get(key)?;
    Some(value.trim().to_owned())
}

/// KAI's sizes for single containers are not translated. Ignoring one would leave the pod no card.
fn refuse_container_sizes(translation: &mut Translation) {
    let is_size =
        |key: &&String| key.starts_with("nvidia.com/container.") && key.contains(".gpu-memory.");
    if let Some(key) = translation.original_annotations.keys().find(is_size) {
        translation.refuse(format!(
            "{key} is not supported; write {CONTAINER_GPU_MEMORY}<container>"
        ));
    }
}
