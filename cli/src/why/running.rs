//! The state of a placed pod's node, card and limit, and what to say when all is well.

use tranche_api::{PoolUse, has_ended, names::LIMITED, reasons::LimitReason};
use tranche_core::Bytes;

use super::{
    containers,
    finding::{Finding, LOAD_THE_GUARD, Topic},
    parking,
    placed::PlacedPod,
    resizing,
};
use crate::{
    model::{advice, nodes::shortfall, objects::false_condition},
    terminal::{format_bytes, noun_and_names},
};

/// What is wrong with a pod that has not ended, apart from hitting its limit.
pub fn problems(placed: &PlacedPod) -> Vec<Finding> {
    let problems = [
        stale_node(placed),
        failed_card(placed),
        booked_memory_taken(placed),
        parking::problem(placed),
        resizing::unfinished_resize(placed),
        resizing::unfinished_shrink(placed),
        limit_not_enforced(placed),
    ];
    let mut findings: Vec<_> = problems.into_iter().flatten().collect();
    findings.extend(containers::not_started(placed));
    findings
}

fn stale_node(placed: &PlacedPod) -> Option<Finding> {
    let node = placed.node?;
    let why = node.why_stale()?;
    let summary = format!(
        "Pod {} is on node {}, which has stopped reporting on its GPUs.",
        placed.name, node.name
    );
    let finding = Finding::new(Topic::NodeProblem, summary).quote("Reason", &why);
    Some(finding.fix("Run `tranche doctor` to see what is wrong with the node."))
}

fn failed_card(placed: &PlacedPod) -> Option<Finding> {
    let parts = placed.parts();
    let is_used = |uuid: &str| parts.iter().any(|(part, _)| part.uuid == uuid);
    let card = placed
        .node?
        .failed_cards()
        .find(|card| is_used(&card.uuid))?;
    Some(on_failed_card(&placed.name, &card.message))
}

pub fn on_failed_card(pod: &str, message: &str) -> Finding {
    Finding::new(
        Topic::FailedCard,
        format!("Pod {pod} is on a card that has failed."),
    )
    .quote("Reason", message)
    .fix("Create the pod again, and it will get another card.")
}

fn booked_memory_taken(placed: &PlacedPod) -> Option<Finding> {
    if !placed.node?.is_current() {
        return None;
    }
    let (card, missing) = placed
        .cards()
        .find_map(|card| Some((card, shortfall(card)?)))?;
    let summary = format!(
        "Pod {} can run out of GPU memory below its limit.",
        placed.name
    );
    let finding = Finding::new(Topic::Shortfall, summary)
        .detail(format!(
            "Processes that have not booked it are using {} of the booked memory on card {}.",
            format_bytes(missing.0),
            card.uuid
        ))
        .fix("Run `tranche doctor`. If those processes are in a pod, it names the pod.");
    Some(finding)
}

fn limit_not_enforced(placed: &PlacedPod) -> Option<Finding> {
    let condition = false_condition(placed.pod, LIMITED)?;
    let fix = match LimitReason::parse(condition.reason) {
        Some(LimitReason::NoPool) => "Create the pod again.",
        _ => LOAD_THE_GUARD,
    };
    let summary = format!(
        "The GPU memory limit of pod {} is not being enforced.",
        placed.name
    );
    let finding = Finding::new(Topic::LimitNotEnforced, summary);
    Some(finding.quote("Reason", condition.message).fix(fix))
}

/// For a pod with no other finding: its limits, its use, and whether a smaller share would do.
pub fn healthy(placed: &PlacedPod) -> Finding {
    let name = &placed.name;
    let summary = if has_ended(placed.pod) {
        format!("Pod {name} has ended, with no sign that it ran out of GPU memory.")
    } else {
        format!("Pod {name} has no GPU memory problem.")
    };
    let mut finding = Finding::new(Topic::Healthy, summary);
    let without_card = placed.containers_without_card();
    let names_containers = placed.placement.pools.len() > 1 || !without_card.is_empty();
    for (index, pool) in placed.placement.pools.iter().enumerate() {
        let pool_usage = placed.pool_usage(index);
        let whose = if names_containers {
            format!(
                "The limit of {}",
                noun_and_names("container", &pool.containers)
            )
        } else {
            "Its limit".into()
        };
        for part in &pool.cards {
            let usage = pool_usage.iter().find(|usage| usage.uuid == part.uuid);
            let share = part
                .share
                .map(|share| format!(", with a share of {}", Bytes(share)));
            finding = finding.detail(format!(
                "{whose} is {} on card {}{}.{}",
                Bytes(part.limit),
                part.uuid,
                share.unwrap_or_default(),
                describe_usage(placed, usage.copied())
            ));
        }
        if let Some(size) = advice::smaller_size(&pool_usage) {
            finding = finding.suggest_size(format!(
                "If that peak is typical, {size} is enough: {}",
                resizing::how_to_resize(placed, pool, size)
            ));
        }
    }
    if let Some(compute) = placed.placement.compute {
        finding = finding.detail(format!("It has {compute}."));
    }
    if !without_card.is_empty() {
        finding = finding.fix(containers::how_to_share(&without_card));
    }
    finding
}

/// A sentence with a space before it, or nothing if the use is not known.
fn describe_usage(placed: &PlacedPod, usage: Option<&PoolUse>) -> String {
    match usage {
        None => String::new(),
        Some(usage) if has_ended(placed.pod) => {
            format!(" Its peak was {}.", format_bytes(usage.peak_bytes))
        }
        Some(usage) if usage.parked() > Bytes::ZERO => format!(
            " It has {} parked in host memory, which its next CUDA call brings back.",
            format_bytes(usage.parked().0)
        ),
        Some(usage) if usage.burst() > Bytes::ZERO => format!(
            " It uses {} now, of which {} is burst, and its peak was {}.",
            format_bytes(usage.used_bytes),
            format_bytes(usage.burst().0),
            format_bytes(usage.peak_bytes)
        ),
        Some(usage) if usage.peak_bytes == 0 => " It has not used any of that yet.".into(),
        Some(usage) => format!(
            " It uses {} now, and its peak was {}.",
            format_bytes(usage.used_bytes),
            format_bytes(usage.peak_bytes)
        ),
    }
}
