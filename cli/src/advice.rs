//! What size a pool should have, and how to give it that.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tranche_api::{
    GrantUse, containers, has_ended,
    names::{CONTAINER_GPU_MEMORY, GPU_MEMORY},
    placement::{Grant, PlacedPool},
};
use tranche_core::{Bytes, slices::SLICE};

use crate::terminal::short;

/// The least that is ever advised: a CUDA context fills most of anything less.
const LEAST: Bytes = Bytes::gib(1);
/// What nodes round use up to.
const GRAIN: Bytes = Bytes::mib(64);

pub const WITHOUT_SHARE: &str =
    "Give it a share with tranche.dev/gpu-memory, or set NVIDIA_VISIBLE_DEVICES=void in it.";

/// A smaller size for a pool that has used its card and never been refused, if its peak is under half
/// of its limit and 1 GiB would be saved. It leaves a quarter to spare.
pub fn smaller(grants: &[&GrantUse]) -> Option<Bytes> {
    let peak = grants
        .iter()
        .map(|grant| grant.peak_bytes)
        .max()
        .filter(|peak| *peak > 0)?;
    let limit = Bytes(grants.iter().map(|grant| grant.limit_bytes).min()?);
    let size = rounded(Bytes(peak) + Bytes(peak / 4));
    let is_idle = peak < limit.0 / 2 && grants.iter().all(|grant| grant.refusals == 0);
    (is_idle && limit - size >= Bytes::gib(1)).then_some(size)
}

/// The next size that a person would write.
pub fn rounded(size: Bytes) -> Bytes {
    let step = step_at(size);
    Bytes(size.0.div_ceil(step.0).saturating_mul(step.0)).max(LEAST)
}

/// A size that fits in `room`, unless that is less than half of what was `asked`.
pub fn within(room: Bytes, asked: Bytes) -> Option<Bytes> {
    let size = Bytes(room.0 - room.0 % step_at(room).0);
    (size >= LEAST && size.times(2) >= asked && size != asked).then_some(size)
}

fn step_at(size: Bytes) -> Bytes {
    if size > Bytes::gib(4) {
        Bytes::gib(1)
    } else {
        SLICE.times(2)
    }
}

/// What a running pod must do to use a raise. CUDA's total stays what it was when a process started.
pub fn restart(pod: &Pod, containers: &[String]) -> Option<String> {
    if has_ended(pod) {
        return None;
    }
    let all = containers::all(pod.spec.as_ref()?);
    let own = all.filter(|container| containers.contains(&container.name));
    let mut values = own.flat_map(|container| container.env.iter().flatten());
    let setting = values.find_map(|variable| {
        let value = variable
            .value
            .as_ref()
            .filter(|_| variable.name.starts_with("PYTORCH_"))?;
        let settings = ["expandable_segments:True", "backend:cudaMallocAsync"];
        settings
            .into_iter()
            .find(|setting| value.replace(' ', "").contains(setting))
    });
    Some(match setting {
        Some(setting) => format!(
            "Restart the program to use a raise: with {setting}, PyTorch sized itself as it started."
        ),
        None => "Restart the program to use a raise if it sized itself as it started, as JAX, TensorFlow, vLLM, cudaMallocAsync and PyTorch's expandable_segments do.".into(),
    })
}

/// What to say of a pool that has not freed what a cut took from it. `seen` is None if its use is not known.
pub fn held_after_cut(grant: &Grant, seen: Option<&GrantUse>) -> Option<String> {
    let held = seen.map_or(grant.booked, |seen| seen.used_bytes.min(grant.booked));
    if held <= grant.limit.checked_next_multiple_of(GRAIN.0)? {
        return None;
    }
    let verb = if seen.is_some() {
        "still holds"
    } else {
        "still has a booking of"
    };
    Some(format!(
        "was cut to {} and {verb} {}",
        Bytes(grant.limit),
        short(held)
    ))
}

/// The annotation that sizes a pool, unless it asks for slices.
pub fn size_key(pod: &Pod, pool: &PlacedPool) -> Option<String> {
    let own = format!("{CONTAINER_GPU_MEMORY}{}", pool.containers.first()?);
    [own, GPU_MEMORY.into()]
        .into_iter()
        .find(|key| pod.annotations().contains_key(key))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_share_far_above_its_peak_is_worth_cutting() {
        let advice = |limit: u64, peak: u64, refusals| {
            let grant = GrantUse {
                limit_bytes: limit << 20,
                peak_bytes: peak << 20,
                refusals,
                ..GrantUse::default()
            };
            smaller(&[&grant]).map(Bytes::whole_mib)
        };
        assert_eq!(advice(20480, 1100, 0), Some(1536));
        assert_eq!(advice(20480, 6000, 0), Some(8192));
        assert_eq!(advice(20480, 64, 0), Some(1024));
        assert_eq!(advice(20480, 0, 0), None);
        assert_eq!(
            [
                advice(20480, 10240, 0),
                advice(1536, 64, 0),
                advice(20480, 1100, 1)
            ],
            [None; 3]
        );
    }
}
