//! The leader's part for pods that keep their own scheduler. `tranche_api::own_scheduler` has the steps.
//!
//! One loop both answers and labels, so that no label is on its way to a node as a pod gets room there.

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{
    StreamExt,
    stream::{self, FuturesUnordered},
};
use k8s_openapi::api::core::v1::Node;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};
use tranche_api::{names::NO_ROOM_FOR, own_scheduler::Reservation};
use tranche_core::unschedulable::Unschedulable;
use tranche_runtime::Lenient;
use tranche_scheduler::Prospect;

use super::{late_placement, trigger::Trigger};
use crate::{
    index::UnplacedPod,
    leader::{Context, MAX_PARALLEL_WRITES, now},
};

/// A scheduler's bind waits for the answer.
const MIN_INTERVAL: Duration = Duration::from_millis(20);
/// How often the waiting pods are looked at. kube-scheduler waits for a second after a refusal.
const SURVEY_INTERVAL: Duration = Duration::from_millis(500);
/// The most nodes that one survey relabels, so that answers do not wait for long.
const MAX_NODES_PER_SURVEY: usize = 64;

pub async fn run(ctx: &Context) {
    tokio::join!(guide_unbound_pods(ctx), place_bound_pods(ctx));
}

/// The pods whose quotas are known.
fn unplaced_pods(ctx: &Context) -> Vec<Arc<UnplacedPod>> {
    let mut pods = ctx.unplaced_pods.lock().all();
    pods.retain(|pod| !ctx.scheduler.lock().awaits_namespace(&pod.id.namespace));
    pods
}

/// A write is repeated until its outcome is known, so no pod waits for another's.
async fn place_bound_pods(ctx: &Context) {
    let mut trigger =
        Trigger::new(&ctx.scheduler_changed, MIN_INTERVAL).with_resync_period(SURVEY_INTERVAL);
    let mut under_way = FuturesUnordered::new();
    loop {
        for pod in unplaced_pods(ctx) {
            if let Some(node) = pod.node.clone() {
                under_way.push(async move {
                    if let Err(reason) = late_placement::place(ctx, &pod, &node).await {
                        refuse(ctx, &pod, &reason).await;
                    }
                });
            }
        }
        let mut next_pass = pin!(trigger.next_change());
        loop {
            tokio::select! {
                () = &mut next_pass => break,
                Some(()) = under_way.next() => {}
            }
        }
    }
}

async fn guide_unbound_pods(ctx: &Context) {
    let mut trigger =
        Trigger::new(&ctx.scheduler_changed, MIN_INTERVAL).with_resync_period(SURVEY_INTERVAL);
    let mut next_survey = Instant::now();
    loop {
        let mut pods = unplaced_pods(ctx);
        pods.retain(|pod| pod.node.is_none());
        stream::iter(&pods)
            .for_each_concurrent(MAX_PARALLEL_WRITES, |pod| answer(ctx, pod))
            .await;
        if next_survey <= Instant::now() {
            let began = Instant::now();
            let Survey { labels, conditions } = survey(ctx, &pods);
            // However many pods wait, the scheduler's lock is free for most of the time.
            next_survey = Instant::now() + SURVEY_INTERVAL.max(began.elapsed() * 4);
            relabel(ctx, &labels).await;
            stream::iter(&conditions)
                .for_each_concurrent(MAX_PARALLEL_WRITES, |(pod, state)| tell(ctx, pod, state))
                .await;
        }
        trigger.next_change().await;
    }
}

/// Answers the webhook, if it is waiting.
async fn answer(ctx: &Context, pod: &UnplacedPod) {
    let Some(Reservation::Asked(node)) = &pod.reservation else {
        return;
    };
    let reserved = ctx.scheduler.lock().reserve_on(&pod.info, node, now());
    match reserved {
        Ok(()) => tell(ctx, pod, &Reservation::Reserved(node.clone())).await,
        Err(reason) => refuse(ctx, pod, &reason).await,
    }
}

async fn refuse(ctx: &Context, pod: &UnplacedPod, reason: &Unschedulable) {
    if *reason != Unschedulable::AlreadyBinding
        && let Some(state) = no_room_if_new(pod, reason)
    {
        tell(ctx, pod, &state).await;
    }
}

/// A change of the figures alone is not worth a write.
fn no_room_if_new(pod: &UnplacedPod, reason: &Unschedulable) -> Option<Reservation> {
    let is_known = matches!(&pod.reservation, Some(Reservation::NoRoom(said)) if said.starts_with(reason.token()));
    (!is_known).then(|| Reservation::NoRoom(reason.to_string()))
}

#[derive(Default)]
struct Survey<'a> {
    /// Each node's name with each label that should keep a pod away from it.
    labels: BTreeSet<(String, String)>,
    /// The conditions that are out of date.
    conditions: Vec<(&'a UnplacedPod, Reservation)>,
}

/// A pod that fits nowhere needs no labels. Whichever node its scheduler chooses is refused.
fn survey<'a>(ctx: &Context, pods: &'a [Arc<UnplacedPod>]) -> Survey<'a> {
    let mut survey = Survey::default();
    for pod in pods.iter().filter(|pod| pod.has_waited) {
        let prospect = ctx.scheduler.lock().prospect(&pod.info);
        let news = match prospect {
            Prospect::Reserved => None,
            Prospect::NoRoom(reason) => no_room_if_new(pod, &reason),
            Prospect::Room { misleading } => {
                let labels = misleading
                    .into_iter()
                    .map(|node| (node, pod.no_room_label.clone()));
                survey.labels.extend(labels);
                (pod.reservation != Some(Reservation::Waiting)).then_some(Reservation::Waiting)
            }
        };
        // An answer must stay until the webhook has read it.
        let is_asked = matches!(pod.reservation, Some(Reservation::Asked(_)));
        if !is_asked && pod.seen.elapsed() >= SURVEY_INTERVAL {
            survey.conditions.extend(news.map(|state| (&**pod, state)));
        }
    }
    survey
}

async fn relabel(ctx: &Context, wanted: &BTreeSet<(String, String)>) {
    let present = ctx.scheduler.lock().node_labels_with_prefix(NO_ROOM_FOR);
    let mut changes = BTreeMap::<_, Value>::new();
    for entry @ (node, key) in wanted.symmetric_difference(&present) {
        changes.entry(node).or_default()[key] = json!(wanted.contains(entry).then_some("true"));
    }
    let nodes = Lenient::api(Api::<Node>::all(ctx.client.clone()));
    let write = async |(node, labels): (&String, Value)| {
        let patch = Patch::Merge(json!({"metadata": {"labels": labels}}));
        if let Err(error) = nodes.patch(node, &PatchParams::default(), &patch).await {
            tracing::warn!(node, %error, "cannot label a node for pods that keep their own scheduler");
        }
    };
    stream::iter(changes)
        .take(MAX_NODES_PER_SURVEY)
        .for_each_concurrent(MAX_PARALLEL_WRITES, write)
        .await;
}

/// It fails on a later version of the pod, which may have another question.
async fn tell(ctx: &Context, pod: &UnplacedPod, state: &Reservation) {
    let patch = json!({
        "metadata": {"resourceVersion": pod.info.version},
        "status": {"conditions": [state.to_condition()]},
    });
    match ctx
        .pods
        .patch_status(&pod.id, &Patch::Strategic(patch))
        .await
    {
        Ok(_) => {}
        Err(kube::Error::Api(status)) if status.code == 409 => {}
        Err(error) => {
            tracing::warn!(pod.id.namespace, pod.id.name, %error, "cannot tell a pod whether it has room");
        }
    }
}
