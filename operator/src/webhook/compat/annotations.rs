//! What a pod for another project says besides its size: its cards, its policy and its scheduler.

use std::collections::BTreeMap;

use tranche_api::names::{GPU_MODEL, GPU_UUIDS, POLICY};

use super::{
    kai,
    settings::{CompatSettings, Peer},
    translation::Translation,
};
use crate::webhook::json::entries;

const MAX_IGNORED_KEY_WARNINGS: usize = 16;

/// Translates the settings of a pod that is known to be for `peer`, and warns of the rest.
pub fn translate(translation: &mut Translation, peer: Peer, settings: &CompatSettings) {
    let mut remaining = translation.original_annotations.clone();
    remaining.retain(|key, _| peer.owns_key(key) && !kai::is_container_size(key));
    translate_card_lists(translation, peer, &mut remaining);
    translate_policy(translation, &mut remaining);
    let scheduler = translation.pod["spec"]["schedulerName"].as_str();
    if scheduler == scheduler_of(peer) && scheduler.is_some() && settings.keeps(scheduler) {
        // The other keys are for that scheduler.
        return;
    }

    let labels = entries(&translation.pod["metadata"]["labels"]);
    let label_keys: Vec<_> = labels
        .map(|(key, _)| key.clone())
        .filter(|key| peer.owns_key(key))
        .collect();
    for key in remaining
        .keys()
        .chain(&label_keys)
        .take(MAX_IGNORED_KEY_WARNINGS)
    {
        let reason = if key.contains("queue") {
            "Tranche has no queues; to limit a team, use a GpuMemoryQuota"
        } else {
            "Tranche has no equivalent"
        };
        translation.ignore(key, reason);
    }
    reset_scheduler(translation, peer);
}

/// HAMi and Volcano have an allow list and a deny list, which become one list in which `!` marks the
/// denied.
fn translate_card_lists(
    translation: &mut Translation,
    peer: Peer,
    remaining: &mut BTreeMap<String, String>,
) {
    let (allow_uuids, deny_uuids) = match peer {
        Peer::Volcano => (
            "volcano.sh/vgpu-use-gpuuuid",
            "volcano.sh/vgpu-nouse-gpuuuid",
        ),
        _ => ("nvidia.com/use-gpuuuid", "nvidia.com/nouse-gpuuuid"),
    };
    for (ours, allow_key, deny_key) in [
        (
            GPU_MODEL,
            "nvidia.com/use-gputype",
            "nvidia.com/nouse-gputype",
        ),
        (GPU_UUIDS, allow_uuids, deny_uuids),
    ] {
        let mut merged = Vec::new();
        for (key, mark) in [(allow_key, ""), (deny_key, "!")] {
            let list = remaining.remove(key).unwrap_or_default();
            let names = list
                .split(',')
                .map(str::trim)
                .filter(|name| !name.is_empty());
            merged.extend(names.map(|name| format!("{mark}{name}")));
        }
        if !merged.is_empty() {
            translation.annotate(ours, &merged.join(","), allow_key);
        }
    }
}

/// HAMi has a policy for cards and one for nodes. Tranche has one, so the first of them wins.
fn translate_policy(translation: &mut Translation, remaining: &mut BTreeMap<String, String>) {
    for key in [
        "hami.io/gpu-scheduler-policy",
        "hami.io/node-scheduler-policy",
    ] {
        if let Some(policy @ ("binpack" | "spread")) = remaining.get(key).map(String::as_str) {
            translation.annotate(POLICY, policy, key);
            remaining.remove(key);
        }
    }
}

fn scheduler_of(peer: Peer) -> Option<&'static str> {
    match peer {
        Peer::Hami => Some("hami-scheduler"),
        Peer::Kai => Some("kai-scheduler"),
        Peer::Volcano => Some("volcano"),
        Peer::Aliyun => None,
    }
}

/// Takes the pod from the project's own scheduler, so that admission can give it to Tranche's.
fn reset_scheduler(translation: &mut Translation, peer: Peer) {
    let Some(scheduler) = scheduler_of(peer) else {
        return;
    };
    if translation.pod["spec"]["schedulerName"] != scheduler {
        return;
    }
    translation.pod["spec"]["schedulerName"] = "default-scheduler".into();
    if matches!(peer, Peer::Kai | Peer::Volcano) {
        translation.ignore(
            &format!("schedulerName {scheduler}"),
            "Tranche's scheduler places this pod, so that scheduler's queues and gangs do not apply",
        );
    }
}
