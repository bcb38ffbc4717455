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

pub fn check(metadata: &ObjectMeta, spec: &PodSpec) -> Vec<String> {
    let known = |key: &str| {
        names::is_size(key)
            || SETTINGS.contains(&key)
            || [CONTAINERS, PLACEMENT, TOUCHED].contains(&key)
    };
    let [annotations, labels] = [&metadata.annotations, &metadata.labels]
        .map(|all| all.iter().flatten().map(|(key, _)| key).filter(|key| names::is_ours(key)));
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

fn suggest(key: &str, spec: &PodSpec) -> String {
    let own = containers::all(spec)
        .take(MAX_HOLDERS)
        .map(|c| format!("{CONTAINER_GPU_MEMORY}{}", c.name));
    let key: String = key.to_lowercase().chars().take(128).collect();
    let known = [GPU_MEMORY, CONTAINERS].into_iter().chain(SETTINGS).map(String::from).chain(own);
    match known.map(|known| (strsim::damerau_levenshtein(&key, &known), known)).min() {
        Some((..=4, nearest)) => format!("write {nearest}"),
        _ => format!("write {GPU_MEMORY}, {CONTAINERS} or {CONTAINER_GPU_MEMORY}<container>"),
    }
}
