//! A placed pod's containers: those that cannot start, have failed, or have no part in its share.

use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use kube::ResourceExt;
use tranche_api::{
    containers,
    names::{CONTAINERS, SLICES, WHOLE_CARDS},
};

use super::{Finding, Topic, placed::Placed};

fn statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    let lists = pod
        .status
        .iter()
        .flat_map(|status| [&status.init_container_statuses, &status.container_statuses]);
    lists.flatten().flatten()
}

fn holders<'a>(placed: &'a Placed) -> Vec<&'a str> {
    placed
        .placement
        .pools
        .iter()
        .flat_map(|pool| &pool.containers)
        .map(String::as_str)
        .collect()
}

/// The pod's ordinary containers that have neither a share nor a whole card.
pub fn without_card<'a>(placed: &Placed<'a>) -> Vec<&'a str> {
    let holders = holders(placed);
    let all = placed.pod.spec.iter().flat_map(|spec| &spec.containers);
    let names = all
        .filter(|one| containers::count(one, WHOLE_CARDS) == 0)
        .map(|one| &*one.name);
    names.filter(|name| !holders.contains(name)).collect()
}

pub fn how_to_share(others: &[&str]) -> String {
    format!(
        "If {} needs a card, create the pod again and name that container in {CONTAINERS}.",
        others.join(" or ")
    )
}

/// A share that may have gone to the wrong container: there is another, and no use has been seen.
pub fn unused_share(placed: &Placed) -> Option<Finding> {
    let others = without_card(placed);
    let pools = 0..placed.placement.pools.len();
    let peak = pools
        .flat_map(|pool| placed.use_of(pool))
        .map(|seen| seen.peak_bytes)
        .max();
    if others.is_empty() || peak > Some(0) {
        return None;
    }
    let idle = if peak.is_some() {
        ", which has not used the card"
    } else {
        ""
    };
    let what = format!(
        "has its share in the container {}{idle}",
        holders(placed).join(" and ")
    );
    Some(Finding::new(
        Topic::Misplaced,
        what,
        &[&how_to_share(&others)],
    ))
}

pub fn not_started(placed: &Placed) -> Vec<Finding> {
    let finding = |status: &ContainerStatus| {
        let waiting = status.state.as_ref()?.waiting.as_ref()?;
        let message = waiting.message.as_ref()?;
        let fix = match waiting.reason.as_deref() {
            Some("CrashLoopBackOff") => return None,
            _ if is_from_agent(message) => {
                "The kubelet keeps trying. If this lasts, run `tranche doctor`."
            }
            _ => "GPU memory is not in its way.",
        };
        Some(Finding::new(
            Topic::Start,
            format!("cannot start {}: {message}", status.name),
            &[fix],
        ))
    };
    statuses(placed.pod).filter_map(finding).collect()
}

/// Why the node's agent does not let one of a pod's containers start.
pub fn refused_by_agent(pod: &Pod) -> Option<&str> {
    let waiting = statuses(pod).filter_map(|status| status.state.as_ref()?.waiting.as_ref());
    waiting
        .filter_map(|state| state.message.as_deref())
        .find(|message| is_from_agent(message))
}

fn is_from_agent(message: &str) -> bool {
    message.contains("PreStartContainer") || message.contains(SLICES)
}

/// The containers that have exited with an error and do not run now, when no refusal or eviction explains it.
pub fn failures(placed: &Placed) -> Vec<Finding> {
    let (pod, holders) = (placed.pod, holders(placed));
    let finding = |status: &ContainerStatus| {
        let (name, state) = (&*status.name, status.state.as_ref()?);
        let before = status
            .last_state
            .as_ref()
            .filter(|_| state.running.is_none());
        let exit = state
            .terminated
            .as_ref()
            .or(before.and_then(|last| last.terminated.as_ref()));
        let exit = exit.filter(|exit| exit.exit_code != 0)?;
        let what = format!(
            "has a container, {name}, that exited with {}",
            exit.exit_code
        );
        let logs = format!(
            "See: kubectl logs -n {} {} -c {name}",
            pod.namespace().unwrap_or_default(),
            pod.name_any()
        );
        Some(if exit.reason.as_deref() == Some("OOMKilled") {
            let fix =
                "That is the host's memory, not the card's. Raise its resources.limits.memory.";
            Finding::new(
                Topic::Exit,
                format!("{what}, killed for its memory limit"),
                &[fix],
            )
        } else if without_card(placed).contains(&name) {
            let what = format!(
                "{what} and has no card: the share is in {}",
                holders.join(" and ")
            );
            Finding::new(Topic::Exit, what, &[&logs, &how_to_share(&[name])])
        } else if holders.contains(&name) {
            let card_was_full = "If it ran out of GPU memory all the same, the card itself was full: a deleted pod that had yet to exit, or something with no share, held memory that this pod had booked. Run it again, and `tranche doctor` if it recurs.";
            let what = format!("{what}. No refusal by its limit has been reported");
            Finding::new(Topic::Exit, what, &[&logs, card_was_full])
        } else {
            Finding::new(Topic::Exit, what, &[&logs])
        })
    };
    statuses(pod).filter_map(finding).collect()
}
