//! Finds keys that are misspelt or in the wrong place, and suggests what was meant.

use std::collections::BTreeMap;

use k8s_openapi::{api::core::v1::PodSpec, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use tranche_core::slices::SLICE;

use super::types::MAX_HOLDERS;
use crate::{
    containers,
    names::{
        self, COMPUTE_CLASS, COMPUTE_LIMIT, COMPUTE_WEIGHT, CONTAINER_GPU_MEMORY, CONTAINERS,
        ELASTIC, GPU_MEMORY, GPU_MEMORY_LIMIT, GPU_MODEL, GPU_UUIDS, GPUS, OWN_SCHEDULER,
        PARK_AFTER, PLACEMENT, PoolKeys, SETTINGS, SHARER, SLICE_RESOURCES, SLICES, TOUCHED,
    },
};

/// Prefixes of the words that people guess, each with the annotation that they mean.
const SYNONYMS: [(&[&str], &str); 6] = [
    (&["park", "idle", "sleep", "suspend"], PARK_AFTER),
    (&["limit", "max", "burst", "elastic"], GPU_MEMORY_LIMIT),
    (&["uuid"], GPU_UUIDS),
    (&["count", "num"], GPUS),
    (&["model", "product", "type"], GPU_MODEL),
    (&["fraction", "mem", "vram"], GPU_MEMORY),
];
/// How many edits a typo may be from a known key, if it is in Tranche's domain.
const MAX_EDITS_IN_DOMAIN: usize = 2;
/// The same for a key in another domain, where at least one edit goes on the domain.
const MAX_EDITS_OUTSIDE_DOMAIN: usize = 3;
/// Bounds the work that one pod can cause.
const MAX_FOREIGN_KEYS: usize = 256;

/// The problems with the keys that look like Tranche's in a pod's annotations, labels and resources.
pub fn check(metadata: &ObjectMeta, spec: &PodSpec) -> Vec<String> {
    let mut problems = Vec::new();
    for key in our_keys(&metadata.annotations).filter(|key| !is_known_annotation(key)) {
        problems.push(format!(
            "unknown annotation {key:?}; {}",
            suggest(key, spec)
        ));
    }
    for key in our_keys(&metadata.labels)
        .filter(|key| ![SHARER, ELASTIC, OWN_SCHEDULER].contains(&key.as_str()))
    {
        problems.push(format!(
            "{key:?} is under labels; write it under annotations"
        ));
    }
    for container in containers::all(spec) {
        let mut resources = containers::resources(container).map(|(name, _)| name);
        if let Some(name) =
            resources.find(|name| names::is_ours(name) && !SLICE_RESOURCES.contains(&name.as_str()))
        {
            problems.push(format!(
                "container {:?} asks for the unknown resource {name:?}; write the pod annotation \
                 {GPU_MEMORY}, or the resource {SLICES} in units of {SLICE}",
                container.name,
            ));
        }
    }
    problems
}

/// Finds the keys outside Tranche's domain that look like a typo of one of its annotations, such as
/// `tranch.dev/gpu-memory`. Each comes with the annotation that was probably meant.
///
/// The chart's `tranche.cel.isNearKey` sends the webhook the pods with no other sign of Tranche.
pub fn near_misses<'a>(
    keys: impl Iterator<Item = &'a str>,
    spec: &PodSpec,
) -> Vec<(&'a str, String)> {
    let known = writable_annotations(spec);
    keys.filter(|key| !names::is_ours(key))
        .take(MAX_FOREIGN_KEYS)
        .filter_map(|key| {
            let meant = nearest(key, &known, MAX_EDITS_OUTSIDE_DOMAIN)?;
            Some((key, meant.clone()))
        })
        .collect()
}

fn our_keys(map: &Option<BTreeMap<String, String>>) -> impl Iterator<Item = &String> {
    let keys = map.iter().flat_map(BTreeMap::keys);
    keys.filter(|key| names::is_ours(key))
}

fn is_known_annotation(key: &str) -> bool {
    PoolKeys::of(key).is_some()
        || SETTINGS.contains(&key)
        || [CONTAINERS, PLACEMENT, TOUCHED].contains(&key)
}

/// What to do about an unknown annotation.
fn suggest(key: &str, spec: &PodSpec) -> String {
    if let Some(meant) = nearest(key, &writable_annotations(spec), MAX_EDITS_IN_DOMAIN) {
        return format!("write {meant}");
    }
    let name = key.rsplit('/').next().unwrap_or_default().to_lowercase();
    if containers::all(spec).any(|container| container.name == name) {
        let keys = PoolKeys::new(Some(&name));
        let domain = key.split('/').next().unwrap_or_default().to_lowercase();
        let meant = if domain.contains("limit") {
            keys.limit
        } else if domain.contains("park") {
            keys.park_after
        } else {
            keys.share
        };
        return format!("write {meant}");
    }
    let has_word = |prefixes: &[&str]| {
        let mut words = name.split(|c: char| !c.is_alphanumeric());
        words.any(|word| {
            let word = word.trim_start_matches("gpu");
            prefixes.iter().any(|prefix| word.starts_with(prefix))
        })
    };
    if has_word(&["class", "latency"]) {
        return format!("write {COMPUTE_CLASS}");
    }
    if has_word(&["core", "compute", "util", "weight"]) {
        return format!("write {COMPUTE_WEIGHT} or {COMPUTE_LIMIT}");
    }
    match SYNONYMS.iter().find(|(prefixes, _)| has_word(prefixes)) {
        Some((_, meant)) => format!("write {meant}"),
        None => format!(
            "write one of {GPU_MEMORY}, {CONTAINER_GPU_MEMORY}<container>, {GPU_MEMORY_LIMIT}, \
             {PARK_AFTER}, {CONTAINERS}, {}",
            SETTINGS.join(", ")
        ),
    }
}

/// The annotations that a user can write on this pod.
fn writable_annotations(spec: &PodSpec) -> Vec<String> {
    let settings = [CONTAINERS].iter().chain(SETTINGS).map(ToString::to_string);
    let containers = containers::all(spec).take(MAX_HOLDERS);
    let owners = containers.map(|container| Some(container.name.as_str()));
    let pools = owners.chain([None]).map(PoolKeys::new);
    pools
        .flat_map(|keys| [keys.share, keys.limit, keys.park_after])
        .chain(settings)
        .collect()
}

/// The known key that is the fewest edits away from `key`, if that is at most `max_edits`.
fn nearest<'a>(key: &str, known: &'a [String], max_edits: usize) -> Option<&'a String> {
    let key = key.to_lowercase();
    let (edits, nearest) = known
        .iter()
        .filter(|known| known.len().abs_diff(key.len()) <= max_edits)
        .map(|known| (strsim::damerau_levenshtein(&key, known), known))
        .min()?;
    (edits <= max_edits).then_some(nearest)
}
