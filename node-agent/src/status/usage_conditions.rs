//! Writes each pod's use on the pod itself, where its owner can read it and where it outlasts the pod's end.
//!
//! A pod gets at most one write a minute, and none while its figures stay the same.

use std::{
    collections::HashMap,
    convert::Infallible,
    time::{Duration, Instant},
};

use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::{sync::watch, time::timeout};
use tranche_api::{PodUse, PoolUse, ReportedUsage};
use tranche_device_plugin::Kubelet;
use tranche_runtime::ObjectRef;

use crate::channels::changed;

const MIN_INTERVAL: Duration = Duration::from_secs(60);
/// A program takes most of its memory as it starts, and a first write before that would say little.
const FIRST_DELAY: Duration = Duration::from_secs(10);
/// How long a pod that is no longer measured is remembered, with any figures yet to be written.
const RETENTION: Duration = Duration::from_secs(300);
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);

struct Entry {
    written: Vec<PoolUse>,
    latest: Vec<PoolUse>,
    next_write: Instant,
    seen_at: Instant,
}

#[derive(Default)]
struct Schedule(HashMap<ObjectRef, Entry>);

impl Schedule {
    /// Takes in what an earlier agent wrote, this long ago.
    fn restore(&mut self, pod: ObjectRef, written: Vec<PoolUse>, age: Duration, now: Instant) {
        let entry = Entry {
            latest: written.clone(),
            written,
            next_write: now + MIN_INTERVAL.saturating_sub(age),
            seen_at: now,
        };
        self.0.insert(pod, entry);
    }

    fn observe(&mut self, pods: &[PodUse], now: Instant) {
        for pod in pods {
            let id = ObjectRef {
                namespace: pod.namespace.clone(),
                name: pod.name.clone(),
                uid: pod.uid.clone(),
            };
            let entry = self.0.entry(id).or_insert_with(|| Entry {
                written: Vec::new(),
                latest: Vec::new(),
                next_write: now + FIRST_DELAY,
                seen_at: now,
            });
            entry.seen_at = now;
            entry.latest.clone_from(&pod.grants);
            // An earlier agent may have seen a peak that the ledger did not.
            for (latest, written) in entry.latest.iter_mut().zip(&entry.written) {
                if (latest.pool, &latest.uuid) == (written.pool, &written.uuid) {
                    latest.peak_bytes = latest.peak_bytes.max(written.peak_bytes);
                }
            }
        }
        self.0.retain(|_, entry| now - entry.seen_at < RETENTION);
    }

    fn due(&mut self, now: Instant) -> impl Iterator<Item = (&ObjectRef, &mut Entry)> {
        let entries = self.0.iter_mut();
        entries.filter(move |(_, entry)| entry.next_write <= now && entry.latest != entry.written)
    }
}

pub async fn run(
    client: &Client,
    kubelet: &Kubelet,
    mut pods: watch::Receiver<Vec<PodUse>>,
) -> Infallible {
    let mut schedule = Schedule::default();
    for pod in kubelet.pods().await.unwrap_or_default() {
        if let Some(ReportedUsage { grants, at }) = ReportedUsage::of(&pod) {
            // The time was rounded down to a second.
            let age = Duration::try_from(Timestamp::now().duration_since(at)).unwrap_or_default();
            let age = age.saturating_sub(Duration::from_secs(1));
            schedule.restore(ObjectRef::of(&pod), grants, age, Instant::now());
        }
    }
    loop {
        changed(&mut pods).await;
        schedule.observe(&pods.borrow_and_update(), Instant::now());
        for (pod, entry) in schedule.due(Instant::now()) {
            if write(client, pod, &entry.latest).await {
                entry.written.clone_from(&entry.latest);
            }
            entry.next_write = Instant::now() + MIN_INTERVAL;
        }
    }
}

/// Says whether it need not be tried again.
async fn write(client: &Client, pod: &ObjectRef, grants: &[PoolUse]) -> bool {
    let usage = ReportedUsage {
        grants: grants.into(),
        at: Timestamp::now(),
    };
    // A UID cannot be changed, so naming it keeps this off a successor of the same name.
    let patch =
        json!({"metadata": {"uid": pod.uid}, "status": {"conditions": [usage.to_condition()]}});
    let api = Api::<Pod>::namespaced(client.clone(), &pod.namespace);
    let (params, patch) = (PatchParams::default(), Patch::Strategic(patch));
    match timeout(WRITE_TIMEOUT, api.patch_status(&pod.name, &params, &patch)).await {
        Ok(Ok(_)) => true,
        // The pod has been deleted or replaced, or can take no update at all.
        Ok(Err(kube::Error::Api(status))) if [404, 422].contains(&status.code) => true,
        Ok(Err(error)) => {
            tracing::warn!(pod.namespace, pod.name, %error, "cannot write a pod's use");
            false
        }
        Err(_) => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn using(peak_bytes: u64) -> PodUse {
        let pool = PoolUse {
            peak_bytes,
            ..PoolUse::default()
        };
        PodUse {
            grants: vec![pool],
            ..PodUse::default()
        }
    }

    /// The second and the peak of each write, given the peak in each second in which the pod is measured.
    fn writes(
        mut schedule: Schedule,
        start: Instant,
        peak: fn(u64) -> Option<u64>,
    ) -> Vec<(u64, u64)> {
        let mut writes = Vec::new();
        for second in 0..600 {
            let now = start + Duration::from_secs(second);
            schedule.observe(peak(second).map(using).as_slice(), now);
            for (_, entry) in schedule.due(now) {
                writes.push((second, entry.latest[0].peak_bytes));
                entry.written.clone_from(&entry.latest);
                entry.next_write = now + MIN_INTERVAL;
            }
        }
        writes
    }

    #[test]
    fn a_pod_is_written_once_a_minute_while_it_changes_and_its_last_peak_is_not_lost() {
        let of_new_pod = |peak| writes(Schedule::default(), Instant::now(), peak);
        assert_eq!(of_new_pod(|_| Some(5)), [(10, 5)]);
        assert_eq!(
            of_new_pod(|second| (second <= 80).then_some(second)),
            [(10, 10), (70, 70), (130, 80)]
        );
    }

    #[test]
    fn a_restart_brings_no_write_forward_and_lowers_no_peak() {
        let after_restart = |peak| {
            let (mut schedule, now) = (Schedule::default(), Instant::now());
            let pod = ObjectRef::of(&Pod::default());
            schedule.restore(pod, using(5).grants, Duration::from_secs(20), now);
            writes(schedule, now, peak)
        };
        assert_eq!(after_restart(|second| (second > 3).then_some(4)), []);
        assert_eq!(after_restart(|_| Some(6)), [(40, 6)]);
    }
}
