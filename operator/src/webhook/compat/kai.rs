//! KAI Scheduler, whose pods ask for GPU memory in annotations.

use serde_json::Value;
use tranche_api::names::{CONTAINERS, GPU_MEMORY, GPU_MEMORY_LIMIT, GPUS, PoolKeys};

use super::{translation::Translation, variables};
use crate::webhook::json::CONTAINER_LISTS;

/// An amount. Without a unit it is in MiB.
const MEMORY: &str = "gpu-memory";
const FRACTION: &str = "gpu-fraction";
const CONTAINER_NAME: &str = "gpu-fraction-container-name";
const DEVICES: &str = "gpu-fraction-num-devices";
/// What comes before and after a container's name in the keys of its own sizes.
const CONTAINER_REQUEST: (&str, &str) = ("nvidia.com/container.", ".gpu-memory.request");
const CONTAINER_LIMITS: [(&str, &str); 2] = [
    ("nvidia.com/container.", ".gpu-memory.limit"),
    ("kai.scheduler/container.", ".gpu-memory.portion.limit"),
];

/// One of those keys, and what it says.
struct ContainerSize {
    key: String,
    container: String,
    size: String,
}

/// Returns whether the pod was written for KAI.
pub fn translate(translation: &mut Translation) -> bool {
    let pod_size = match (
        value_of(translation, MEMORY),
        value_of(translation, FRACTION),
    ) {
        (Some(size), None) => Some((with_unit(&size, "Mi"), MEMORY)),
        (None, Some(fraction)) => Some((fraction, FRACTION)),
        (Some(_), Some(_)) => {
            translation.refuse(format!(
                "the pod has both {MEMORY} and {FRACTION}; remove one of the two"
            ));
            return false;
        }
        (None, None) => None,
    };
    let requests = container_sizes(translation, &[CONTAINER_REQUEST]);
    let limits = container_sizes(translation, &CONTAINER_LIMITS);
    refuse_unknown_sizes(translation);
    match pod_size {
        Some((size, key)) => translate_pod_pool(translation, &size, key, &requests, &limits),
        None if requests.is_empty() && limits.is_empty() => return false,
        None => translate_container_pools(translation, &requests, &limits),
    }
    if let Some(count) = value_of(translation, DEVICES) {
        translation.annotate(GPUS, &count, DEVICES);
    }
    true
}

/// KAI gives the share to the container that the pod names, or else to its first.
fn translate_pod_pool(
    translation: &mut Translation,
    size: &str,
    key: &str,
    requests: &[ContainerSize],
    limits: &[ContainerSize],
) {
    let named = value_of(translation, CONTAINER_NAME);
    let first = translation.pod["spec"]["containers"][0]["name"].as_str();
    let holder = named
        .clone()
        .unwrap_or_else(|| first.unwrap_or_default().into());
    translation.annotate(GPU_MEMORY, size, key);
    if named.is_some() || !limits.is_empty() {
        translation.annotate(CONTAINERS, &holder, CONTAINER_NAME);
    }
    for request in requests {
        translation.refuse(format!(
            "the pod has both {key} and {}; remove one of the two",
            request.key
        ));
    }
    for limit in limits {
        if limit.container == holder {
            translation.annotate(GPU_MEMORY_LIMIT, &limit.size, &limit.key);
        } else {
            translation.refuse(format!(
                "{}: {key} is for container {holder:?}; name the same container in both",
                limit.key
            ));
        }
    }
    set_variables(translation, &holder);
}

/// A limit with no request is the share, as for any resource of Kubernetes.
fn translate_container_pools(
    translation: &mut Translation,
    requests: &[ContainerSize],
    limits: &[ContainerSize],
) {
    let has_request = |limit: &&ContainerSize| {
        requests
            .iter()
            .any(|request| request.container == limit.container)
    };
    let (limits, alone): (Vec<_>, Vec<_>) = limits.iter().partition(has_request);
    for share in requests.iter().chain(alone) {
        translation.annotate(
            &PoolKeys::new(Some(&share.container)).share,
            &share.size,
            &share.key,
        );
        set_variables(translation, &share.container);
    }
    for limit in limits {
        translation.annotate(
            &PoolKeys::new(Some(&limit.container)).limit,
            &limit.size,
            &limit.key,
        );
    }
}

fn container_sizes(translation: &Translation, forms: &[(&str, &str)]) -> Vec<ContainerSize> {
    let mut sizes = Vec::new();
    for (key, value) in &translation.original_annotations {
        let name_in =
            |(before, after): &(&str, &str)| key.strip_prefix(before)?.strip_suffix(after);
        if let Some(container) = forms.iter().find_map(name_in) {
            // A portion is a fraction, even 1. The others are quantities of Kubernetes.
            let unit = if key.contains(".portion.") { ".0" } else { "B" };
            sizes.push(ContainerSize {
                key: key.clone(),
                container: container.into(),
                size: with_unit(value.trim(), unit),
            });
        }
    }
    sizes
}

/// Adds the unit to a bare whole number.
fn with_unit(size: &str, unit: &str) -> String {
    let is_bare = size.bytes().all(|byte| byte.is_ascii_digit());
    format!("{size}{}", if is_bare { unit } else { "" })
}

fn set_variables(translation: &mut Translation, name: &str) {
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

/// Whether a key gives the request or the limit of one container.
pub fn is_container_size(key: &str) -> bool {
    let mut forms = CONTAINER_LIMITS.iter().chain([&CONTAINER_REQUEST]);
    forms.any(|(before, after)| {
        key.strip_prefix(before)
            .is_some_and(|rest| rest.ends_with(after))
    })
}

/// Ignoring a misspelt size would leave the pod no card.
fn refuse_unknown_sizes(translation: &mut Translation) {
    let (before, after) = CONTAINER_REQUEST;
    let is_unknown = |key: &&String| {
        key.starts_with(before) && key.contains(".gpu-memory.") && !is_container_size(key)
    };
    if let Some(key) = translation.original_annotations.keys().find(is_unknown) {
        translation.refuse(format!(
            "{key} is not supported; write {before}<container>{after}"
        ));
    }
}
