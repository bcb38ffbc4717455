//! Gives containers their slices, which make the kubelet call the device plugin. With DRA they are
//! only counted.

use k8s_openapi::api::core::v1::PodSpec;
use serde_json::Value;
use tranche_api::{
    containers,
    names::{CONTAINERS, GPU_MEMORY, SLICE_RESOURCES},
    request::Request,
};
use tranche_core::{Bytes, slices};

use crate::webhook::{
    context::Context,
    json::{RESOURCE_LISTS, container_mut},
};

/// Writes the slices of each container with a share into a pod or a template. `spec` and `request`
/// must have been read from it.
pub fn write(pod: &mut Value, spec: &PodSpec, request: &Request, context: &Context) {
    // The containers are written out, so that a sidecar injected later cannot become the default.
    if let Some(pool) = request.pools.iter().find(|pool| pool.source == GPU_MEMORY)
        && let Some(Value::Object(annotations)) = pod.pointer_mut("/metadata/annotations")
    {
        annotations
            .entry(CONTAINERS)
            .or_insert_with(|| pool.containers.join(",").into());
    }
    for (index, container) in containers::all(spec).enumerate() {
        if let Some(count) = slices_of(request, &container.name, context.smallest_card()) {
            let resources = &mut container_mut(pod, index)["resources"];
            for list in RESOURCE_LISTS {
                if let Some(amounts) = resources[list].as_object_mut() {
                    amounts.retain(|name, _| !SLICE_RESOURCES.contains(&name.as_str()));
                }
                resources[list][context.settings.delivery.resource()] = count.to_string().into();
            }
        }
    }
}

/// The slices that a container of a new pod gets, or `None` if it has no share.
pub fn slices_of(request: &Request, container: &str, smallest_card: Bytes) -> Option<u64> {
    request.pools.iter().find_map(|pool| {
        let position = pool.containers.iter().position(|name| name == container)?;
        let size = pool.need.share.of(smallest_card).times(pool.need.cards);
        slices::split(size, pool.need.containers).nth(position)
    })
}
