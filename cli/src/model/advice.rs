//! Advice that several commands give, most of it about the size of a pool.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tranche_api::{
    PoolUse, containers, has_ended,
    names::{PoolKeys, SLICES},
    placement::{PlacedCard, PlacedPool},
};
use tranche_core::{
    Bytes,
    slices::{self, SLICE},
};

use crate::terminal::format_bytes;

/// The smallest size that is suggested, because a CUDA context fills most of anything less.
const MIN_SUGGESTED_SIZE: Bytes = Bytes::gib(1);
/// The least saving for which a smaller size is suggested.
const MIN_SAVING: Bytes = Bytes::gib(1);
/// Agents round the use that they report up to this.
const USAGE_GRANULARITY: Bytes = Bytes::mib(64);
/// The settings of PyTorch's allocator that make it read the card's size only once.
const FIXED_SIZE_SETTINGS: [&str; 2] = ["expandable_segments:True", "backend:cudaMallocAsync"];

/// For a pod that uses a shared card without a share.
pub const GIVE_IT_A_SHARE: &str = "Give the pod a share with the annotation tranche.dev/gpu-memory. \
    If it needs no GPU, set NVIDIA_VISIBLE_DEVICES=void in its containers.";

/// A smaller size for a pool whose peak is under half of its limit. It is a quarter above the peak.
///
/// There is none for a pool that has not used its card yet, or has ever hit its limit. Nor is there
/// for an elastic pool, whose limit books nothing.
pub fn smaller_size(usage: &[&PoolUse]) -> Option<Bytes> {
    let peak = usage.iter().map(|card| card.peak_bytes).max()?;
    let limit = usage.iter().map(|card| card.limit_bytes).min()?;
    let has_hit_limit = usage.iter().any(|card| card.refusals > 0);
    let is_elastic = usage.iter().any(|card| card.elastic.is_some());
    if peak == 0 || peak >= limit / 2 || has_hit_limit || is_elastic {
        return None;
    }
    let size = round_up(Bytes(peak) + Bytes(peak / 4));
    (Bytes(limit) - size >= MIN_SAVING).then_some(size)
}

/// The next size that a person would write.
pub fn round_up(size: Bytes) -> Bytes {
    let step = rounding_step(size).0;
    Bytes(size.0.div_ceil(step).saturating_mul(step)).max(MIN_SUGGESTED_SIZE)
}

/// A round size that fits in `available`, unless that is less than half of what was `requested`.
pub fn size_within(available: Bytes, requested: Bytes) -> Option<Bytes> {
    let size = Bytes(available.0 - available.0 % rounding_step(available).0);
    let is_useful = size >= MIN_SUGGESTED_SIZE && size.times(2) >= requested && size != requested;
    is_useful.then_some(size)
}

fn rounding_step(size: Bytes) -> Bytes {
    if size > Bytes::gib(4) {
        Bytes::gib(1)
    } else {
        SLICE.times(2)
    }
}

/// Whether a running pod's program must restart to use a higher limit. CUDA's total stays what it
/// was when a process started.
pub fn restart_after_raise(pod: &Pod, container_names: &[String]) -> Option<String> {
    if has_ended(pod) {
        return None;
    }
    let setting = containers::all(pod.spec.as_ref()?)
        .filter(|container| container_names.contains(&container.name))
        .flat_map(|container| container.env.iter().flatten())
        .filter(|variable| variable.name.starts_with("PYTORCH_"))
        .find_map(|variable| {
            let value = variable.value.as_ref()?.replace(' ', "");
            let mut settings = FIXED_SIZE_SETTINGS.into_iter();
            settings.find(|setting| value.contains(setting))
        });
    Some(match setting {
        Some(setting) => format!(
            "Restart the program so that it sees the higher limit. With {setting}, PyTorch reads \
             the limit only when it starts."
        ),
        None => {
            "Some programs see a higher limit only after a restart: JAX, TensorFlow, vLLM, and \
                 PyTorch with expandable_segments or cudaMallocAsync."
                .into()
        }
    })
}

/// Describes a pool whose limit was lowered, if it has not freed enough memory to be under it.
/// `usage` is None if the pool's use is not known.
pub fn describe_unfinished_shrink(part: &PlacedCard, usage: Option<&PoolUse>) -> Option<String> {
    let held = usage.map_or(part.booked, |usage| usage.used_bytes.min(part.booked));
    if held <= part.limit.checked_next_multiple_of(USAGE_GRANULARITY.0)? {
        return None;
    }
    let limit = Bytes(part.limit);
    let held = format_bytes(held);
    Some(match usage {
        Some(_) => format!("its limit was lowered to {limit}, but it still uses {held}"),
        None => format!("its limit was lowered to {limit}, but {held} is still booked for it"),
    })
}

/// The annotation that sets a pool's limit. There is none if the pod requests slices instead.
pub fn size_annotation(pod: &Pod, pool: &PlacedPool) -> Option<String> {
    let keys = pool_keys(pod, pool)?;
    Some(if pool.is_elastic() {
        keys.limit
    } else {
        keys.share
    })
}

/// The annotations that describe a pool. There are none if the pod requests slices instead.
pub fn pool_keys(pod: &Pod, pool: &PlacedPool) -> Option<PoolKeys> {
    [Some(pool.containers.first()?.as_str()), None]
        .into_iter()
        .map(PoolKeys::new)
        .find(|keys| pod.annotations().contains_key(&keys.share))
}

/// What to write in the pod's manifest for this size.
pub fn size_setting(pod: &Pod, pool: &PlacedPool, size: Bytes) -> String {
    match size_annotation(pod, pool) {
        Some(key) => format!("{key}: {size}"),
        None => format!("{SLICES}: {}", slices::count(size.times(pool.cards.len()))),
    }
}

/// The size is rounded down, so that a pod which asks for it does start.
pub fn describe_largest_share(size: Bytes) -> String {
    let step = if size > Bytes::gib(4) {
        Bytes::gib(1)
    } else {
        SLICE
    };
    match Bytes(size.0 - size.0 % step.0) {
        Bytes::ZERO => "No new pod could get a share now without evicting others.".into(),
        size => format!("The largest share that could start now is {size}."),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_smaller_size_is_suggested_only_for_a_limit_far_above_the_peak() {
        let suggestion = |limit_mib: u64, peak_mib: u64, refusals| {
            let usage = PoolUse {
                limit_bytes: limit_mib << 20,
                peak_bytes: peak_mib << 20,
                refusals,
                ..PoolUse::default()
            };
            smaller_size(&[&usage]).map(Bytes::whole_mib)
        };
        assert_eq!(suggestion(20480, 1100, 0), Some(1536));
        assert_eq!(suggestion(20480, 6000, 0), Some(8192));
        assert_eq!(suggestion(20480, 64, 0), Some(1024));
        assert_eq!(suggestion(20480, 0, 0), None);
        assert_eq!(suggestion(20480, 10240, 0), None);
        assert_eq!(suggestion(1536, 64, 0), None);
        assert_eq!(suggestion(20480, 1100, 1), None);
    }
}
