//! Another size for a workload, from what all of its pods have used, and how to apply it.

use std::{cmp::Reverse, collections::BTreeMap};

use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use kube::ResourceExt;
use serde_json::json;
use tranche_api::{
    PoolUse, WorkloadName, has_ended,
    placement::{PlacedPool, Placement},
};
use tranche_core::Bytes;

use super::{
    advice,
    objects::{namespace_of, ready_since},
};

/// The most pods that one command names.
const MAX_PODS_NAMED: usize = 8;

/// For one pool of a workload's pods.
pub struct SizeAdvice {
    pub namespace: String,
    pub workload: WorkloadName,
    pub containers: Vec<String>,
    /// The highest of any pod.
    pub peak: Bytes,
    /// That of the newest pod.
    pub limit: Bytes,
    pub suggested: Bytes,
    /// A command, or else an instruction. It goes after a colon.
    pub how: String,
}

/// One pod's pool.
struct Member<'a> {
    pod: &'a Pod,
    pool: PlacedPool,
    usage: Vec<PoolUse>,
}

/// The advice that changes most comes first. A smaller size is suggested only if one of the pods has
/// succeeded, or became ready before `ready_before`.
pub fn size_advice<'a>(
    pods: impl IntoIterator<Item = &'a Pod>,
    usage_of: impl Fn(&Pod) -> Vec<PoolUse>,
    ready_before: Timestamp,
) -> Vec<SizeAdvice> {
    let mut groups = BTreeMap::<_, Vec<Member>>::new();
    for pod in pods {
        let Ok(placement) = Placement::of(pod) else {
            continue;
        };
        let all_usage = usage_of(pod);
        for (index, pool) in placement.pools.into_iter().enumerate() {
            let usage = all_usage.iter().filter(|usage| usage.pool == index);
            let key = (
                namespace_of(pod),
                WorkloadName::of(pod),
                pool.containers.clone(),
            );
            let usage = usage.cloned().collect();
            groups
                .entry(key)
                .or_default()
                .push(Member { pod, pool, usage });
        }
    }
    let groups = groups.into_values();
    let mut advice: Vec<_> = groups
        .filter_map(|members| advise(&members, ready_before))
        .collect();
    advice.sort_by_key(|advice| Reverse(advice.limit.0.abs_diff(advice.suggested.0)));
    advice
}

fn advise(members: &[Member], ready_before: Timestamp) -> Option<SizeAdvice> {
    let newest = members
        .iter()
        .max_by_key(|member| member.pod.creation_timestamp())?;
    let limit = Bytes(newest.pool.cards.iter().map(|part| part.limit).min()?);
    let usages = || members.iter().flat_map(|member| &member.usage);
    let worst = PoolUse {
        limit_bytes: limit.0,
        peak_bytes: usages().map(|usage| usage.peak_bytes).max()?,
        refusals: usages().map(|usage| usage.refusals).max()?,
        elastic: usages().find_map(|usage| usage.elastic.clone()),
        ..PoolUse::default()
    };
    let is_typical = |member: &Member| {
        let phase = member
            .pod
            .status
            .as_ref()
            .and_then(|status| status.phase.as_deref());
        let has_run = ready_since(member.pod).is_some_and(|since| since <= ready_before);
        !member.usage.is_empty() && (has_run || phase == Some("Succeeded"))
    };
    let needed = usages()
        .filter_map(|usage| Some(usage.last_refusal?.needed()))
        .max();
    let suggested = match needed {
        Some(needed) if needed > limit => advice::round_up(needed),
        _ if members.iter().any(is_typical) => advice::smaller_size(&[&worst])?,
        _ => return None,
    };
    let workload = WorkloadName::of(newest.pod);
    Some(SizeAdvice {
        how: how_to_apply(&workload, newest, members, suggested),
        namespace: namespace_of(newest.pod),
        workload,
        containers: newest.pool.containers.clone(),
        peak: Bytes(worst.peak_bytes),
        limit,
        suggested,
    })
}

fn how_to_apply(
    workload: &WorkloadName,
    newest: &Member,
    members: &[Member],
    size: Bytes,
) -> String {
    let again = format!(
        "create it again with {}",
        advice::size_setting(newest.pod, &newest.pool, size)
    );
    let Some(key) = advice::size_annotation(newest.pod, &newest.pool) else {
        return again;
    };
    let namespace = namespace_of(newest.pod);
    // Kubernetes does not check the name of an owner, and a command is pasted into a shell.
    let is_plain = |character: char| character.is_ascii_alphanumeric() || "-.".contains(character);
    if workload.name.chars().all(is_plain) {
        let spec =
            json!({"spec": {"template": {"metadata": {"annotations": {&key: size.to_string()}}}}});
        let patch = match workload.kind.as_str() {
            "Deployment" | "StatefulSet" | "DaemonSet" | "ReplicaSet" => Some(spec),
            "CronJob" => Some(json!({"spec": {"jobTemplate": spec}})),
            _ => None,
        };
        if let Some(patch) = patch {
            return format!("kubectl patch -n {namespace} {workload} -p '{patch}'");
        }
    }
    // No other template can be changed, or is known here, but running pods can be resized.
    let running = members.iter().filter(|member| !has_ended(member.pod));
    let names: Vec<_> = running.map(|member| member.pod.name_any()).collect();
    let pods = match newest.pod.labels().get("batch.kubernetes.io/job-name") {
        _ if names.is_empty() => return again,
        Some(job) => format!("-l batch.kubernetes.io/job-name={job}"),
        None if names.len() <= MAX_PODS_NAMED => names.join(" "),
        None => return again,
    };
    format!("kubectl annotate --overwrite -n {namespace} pod {pods} {key}={size}")
}
