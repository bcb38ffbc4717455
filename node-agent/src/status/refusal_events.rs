//! An event for each pod that hits its limit.

use std::{
    collections::HashMap,
    convert::Infallible,
    time::{Duration, Instant},
};

use tokio::sync::watch;
use tranche_api::{PodUse, names::events::REFUSED};
use tranche_core::Bytes;
use tranche_runtime::{EventType, Events, ObjectRef};

use crate::provider::Pools;

/// The least time between two of one pod's.
const QUIET: Duration = Duration::from_secs(300);

/// `refused` has the pods that have ever been refused.
pub async fn tell(
    pools: &Pools,
    events: &Events,
    mut refused: watch::Receiver<Vec<PodUse>>,
) -> Infallible {
    let mut told = HashMap::<String, Instant>::new();
    while refused.changed().await.is_ok() {
        told.retain(|_, then| then.elapsed() < QUIET);
        let pods = refused.borrow_and_update().clone();
        for PodUse {
            namespace,
            name,
            uid,
            grants,
            ..
        } in pods
        {
            let count = grants
                .iter()
                .fold(0, |sum: u64, grant| sum.saturating_add(grant.refusals));
            let worst = grants.iter().max_by_key(|grant| grant.refusals);
            if let Some((limit, last)) =
                worst.and_then(|it| Some((Bytes(it.limit_bytes), it.last_refusal?)))
                && !told.contains_key(&uid)
                && is_news(pools, &uid, count)
            {
                told.insert(uid.clone(), Instant::now());
                let note = format!(
                    "the pod has hit its GPU memory limit, now {limit}: it was refused {last} (refusals so far: {count})"
                );
                events
                    .publish(
                        &ObjectRef {
                            namespace,
                            name,
                            uid,
                        },
                        EventType::Warning,
                        REFUSED,
                        &note,
                    )
                    .await;
            }
        }
    }
    std::future::pending().await
}

fn is_news(pools: &Pools, uid: &str, count: u64) -> bool {
    let mut store = pools.store.lock();
    let is_news = store
        .pods
        .get_mut(uid)
        .is_some_and(|it| std::mem::replace(&mut it.refusals_told, count) != count);
    if is_news {
        // At worst the next agent tells of them again.
        let _ = store.save(uid);
    }
    is_news
}
