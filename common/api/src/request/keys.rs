//! Keys that are misspelt or in the wrong place.

use k8s_openapi::{api::core::v1::PodSpec, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use tranche_core::slices::SLICE;

use super::MAX_HOLDERS;
use crate::{
    containers,
    names::{
        self, ALLOCATOR, APART, CONTAINER_GPU_MEMORY, CONTAINERS, GPU_MEMORY, GPU_MODEL, GPU_UUIDS,
        GPUS, PLACEMENT, POLICY, SHARER, SLICES, TOUCHED,
    },
};

/// The annotations that mean something only beside a share.
pub const SETTINGS: [&str; 6] = [ALLOCATOR, GPUS, GPU_MODEL, GPU_UUIDS, POLICY, APART];

/// How the words start by which people ask for what an annotation gives.
const OTHER_WORDS: [(&[&str], &str); 4] = [
    (&["uuid"], GPU_UUIDS),
    (&["count", "num"], GPUS),
    (&["model", "product", "type"], GPU_MODEL),
    (&["fraction", "mem", "vram"], GPU_MEMORY),
];

pub fn check(metadata: &ObjectMeta, spec: &PodSpec) -> Vec<String> {
    let known = |key: &str| {
        names::is_size(key)
            || SETTINGS.contains(&key)
            || [CONTAINERS, PLACEMENT, TOUCHED].contains(&key)
    };
    let [annotations, labels] = [&metadata.annotations, &metadata.labels].map(|all| {
        all.iter()
            .flatten()
            .map(|(key, _)| key)
            .filter(|key| names::is_ours(key))
    });
    let unknown = annotations
        .filter(|key| !known(key))
        .map(|key| format!("unknown annotation {key:?}; {}", suggest(key, spec)));
    let labels = labels
        .filter(|key| *key != SHARER)
        .map(|key| format!("{key:?} is under labels; write it under annotations"));
    let resources = containers::all(spec).filter_map(|container| {
        let mut resources = containers::resources(container).map(|(name, _)| name);
        let name = resources.find(|name| names::is_ours(name) && *name != SLICES)?;
        Some(format!(
            "container {:?} asks for the unknown resource {name:?}; write the pod annotation \
             {GPU_MEMORY}, or the resource {SLICES} in units of {SLICE}",
            container.name,
        ))
    });
    unknown.chain(labels).chain(resources).collect()
}

/// The keys outside Tranche's domain that are a slip away from one of its own, as
/// `tranch.dev/gpu-memory` is, each with that one.
///
/// The chart's `tranche.isNearKey` has the webhook sent the pods that have no other sign of Tranche.
pub fn near_misses<'a>(
    keys: impl Iterator<Item = &'a str>,
    spec: &PodSpec,
) -> Vec<(&'a str, String)> {
    let known = known_keys(spec);
    let foreign = keys.filter(|key| !names::is_ours(key)).take(256);
    foreign
        .filter_map(|key| Some((key, nearest(key, &known, 3)?.clone())))
        .collect()
}

fn suggest(key: &str, spec: &PodSpec) -> String {
    if let Some(nearest) = nearest(key, &known_keys(spec), 2) {
        return format!("write {nearest}");
    }
    let name = key.rsplit('/').next().unwrap_or_default().to_lowercase();
    if containers::all(spec).any(|container| container.name == name) {
        return format!("write {CONTAINER_GPU_MEMORY}{name}");
    }
    let has_word = |starts: &[&str]| {
        let mut words = name.split(|c: char| !c.is_alphanumeric());
        words.any(|word| {
            let word = word.trim_start_matches("gpu");
            starts.iter().any(|start| word.starts_with(start))
        })
    };
    if has_word(&["core", "compute", "util"]) {
        return "remove it, because Tranche shares out memory alone".into();
    }
    match OTHER_WORDS.iter().find(|(starts, _)| has_word(starts)) {
        Some((_, meant)) => format!("write {meant}"),
        None => format!(
            "write one of {GPU_MEMORY}, {CONTAINER_GPU_MEMORY}<container>, {CONTAINERS}, {}",
            SETTINGS.join(", ")
        ),
    }
}

/// The annotations that a user can write on this pod.
fn known_keys(spec: &PodSpec) -> Vec<String> {
    let containers = containers::all(spec).take(MAX_HOLDERS);
    let own = containers.map(|container| format!("{CONTAINER_GPU_MEMORY}{}", container.name));
    [GPU_MEMORY, CONTAINERS]
        .into_iter()
        .chain(SETTINGS)
        .map(String::from)
        .chain(own)
        .collect()
}

/// The known key that the fewest edits make of `key`, if there are at most `most_edits`.
fn nearest<'a>(key: &str, known: &'a [String], most_edits: usize) -> Option<&'a String> {
    let key = key.to_lowercase();
    let similar = known
        .iter()
        .filter(|known| known.len().abs_diff(key.len()) <= most_edits);
    let (edits, nearest) = similar
        .map(|known| (strsim::damerau_levenshtein(&key, known), known))
        .min()?;
    (edits <= most_edits).then_some(nearest)
}
