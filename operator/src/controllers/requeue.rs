//! Has `kube-scheduler` try a waiting pod again. It cannot see for itself that a card or a quota has room.
//!
//! This controller runs on a fixed period, because it also drives the scheduler's deadlines, and because
//! one pass may get through only part of a long queue.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::sleep;
use tranche_scheduler::{ObjectKey, RequeueFailure};

use crate::{
    index,
    leader::{Context, MAX_PARALLEL_WRITES, now},
};

const PERIOD: Duration = Duration::from_millis(200);
/// About how long one pass may hold the scheduler's lock.
const TIME_BUDGET: Duration = Duration::from_millis(20);
/// The status codes with which the API server refuses an update of this pod in particular.
const REFUSAL_CODES: [u16; 4] = [400, 403, 413, 422];

pub async fn run(ctx: &Context) {
    loop {
        sleep(PERIOD).await;
        let due = ctx
            .scheduler
            .lock()
            .pods_to_requeue(MAX_PARALLEL_WRITES, TIME_BUDGET, now());
        join_all(due.iter().map(|pod| requeue(ctx, pod))).await;
    }
}

async fn requeue(ctx: &Context, pod: &ObjectKey) {
    let Err(error) = ctx.pods.bump_version(&index::object_ref(pod)).await else {
        return;
    };
    tracing::warn!(pod.namespace, pod.name, %error, "cannot update a waiting pod to have it scheduled again");
    let failure = match error {
        kube::Error::Api(status) if REFUSAL_CODES.contains(&status.code) => RequeueFailure::Refused,
        _ => RequeueFailure::Transient,
    };
    ctx.scheduler
        .lock()
        .requeue_failed(&pod.uid, failure, now());
}
