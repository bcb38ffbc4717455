//! An event for each pod that hits its limit.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::watch;
use tranche_api::{PodUse, reasons::EventReason};
use tranche_core::Bytes;
use tranche_runtime::{EventType, Events, ObjectRef};

use crate::{allocations::Manager, blocking::unblock, channels::changed, messages::RefusalEvent};

/// The least time between two events of one pod.
const MIN_INTERVAL: Duration = Duration::from_secs(300);

/// The manager stores the count in each event, so that a later agent does not repeat it.
pub async fn run(
    events: &Events,
    manager: &Arc<Manager>,
    mut pods: watch::Receiver<Vec<PodUse>>,
) -> Infallible {
    let mut published_at = HashMap::<String, Instant>::new();
    loop {
        changed(&mut pods).await;
        published_at.retain(|_, then| then.elapsed() < MIN_INTERVAL);
        let refused: Vec<_> = pods
            .borrow_and_update()
            .iter()
            .filter_map(last_refusal)
            .collect();
        for (pod, count, note) in refused {
            if published_at.contains_key(&pod.uid) || !mark_reported(manager, &pod.uid, count).await
            {
                continue;
            }
            published_at.insert(pod.uid.clone(), Instant::now());
            let reason = EventReason::Refused.as_str();
            events
                .publish(&pod, EventType::Warning, reason, &note)
                .await;
        }
    }
}

/// The pod's count of refusals, and a note on the last of the pool which has been refused most often.
fn last_refusal(pod: &PodUse) -> Option<(ObjectRef, u64, String)> {
    let worst = pod.grants.iter().max_by_key(|pool| pool.refusals)?;
    let counts = pod.grants.iter().map(|pool| pool.refusals);
    let event = RefusalEvent {
        limit: Bytes(worst.limit_bytes),
        request: worst.last_refusal?,
        count: counts.fold(0, u64::saturating_add),
    };
    let id = ObjectRef {
        namespace: pod.namespace.clone(),
        name: pod.name.clone(),
        uid: pod.uid.clone(),
    };
    let note = match worst.elastic {
        Some(_) => event.for_elastic_pool(),
        None => event.to_string(),
    };
    Some((id, event.count, note))
}

/// Says whether the count is a new one.
async fn mark_reported(manager: &Arc<Manager>, uid: &str, count: u64) -> bool {
    // Most counts are old ones, and the snapshot shows that without waiting for the lock.
    let reported = manager
        .snapshot()
        .records
        .get(uid)
        .map(|record| record.refusals_reported);
    if reported == Some(count) {
        return false;
    }
    let manager = manager.clone();
    let uid = uid.to_owned();
    unblock(move || manager.mark_refusals_reported(&uid, count)).await
}
