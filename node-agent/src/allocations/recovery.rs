//! Rebuilding the record of a pod that the kubelet has already admitted.
//!
//! The placement has its pools and bookings, and the kubelet's checkpoint has the rest. A running
//! container keeps the folders that it was given, deleted or not, so a pool's files are made again
//! only as a container starts.

use std::{path::Path, time::SystemTime};

use k8s_openapi::api::core::v1::Pod;
use tranche_ledger::POD_LIBRARIES;

use super::{
    placed_pod::PlacedPod,
    record::{Allocation, PodRecord, Slices},
};
use crate::edits::{CONTROL_DEVICE, ContainerEdits, Injector, PreloadSource, is_own_device};

/// What the kubelet remembers being told to give a container.
pub struct DeliveredEdits {
    pub container: String,
    pub slices: Slices,
    pub edits: ContainerEdits,
}

/// `None` until the kubelet says that it has admitted the pod. `libraries` is the folder of builds.
pub fn rebuild(
    pod: &Pod,
    placed: &PlacedPod,
    injector: &Injector,
    libraries: &Path,
    read_delivered: impl FnOnce(&str) -> Vec<DeliveredEdits>,
) -> Option<PodRecord> {
    let mut record = from_placement(pod, placed)?;
    // The kubelet has claims prepared only after it has admitted their pod.
    if !placed.claims.is_empty() && !record.admitted {
        return None;
    }
    // With the links to the driver in place, a mount that is missing is of another driver.
    if injector.link_driver().is_err() {
        return Some(record);
    }
    for delivered in read_delivered(&placed.id.uid) {
        if let Some(allocation) = record.containers.get_mut(&delivered.container) {
            allocation.mounted_driver = injector.mounted_driver(&delivered.edits);
            complete(allocation, delivered, libraries);
        }
    }
    Some(record)
}

/// The kubelet sets a pod's start time after it has asked for slices. The revision is 0, because
/// the limit files may be older than the placement.
fn from_placement(pod: &Pod, placed: &PlacedPod) -> Option<PodRecord> {
    let status = pod.status.as_ref()?;
    let allocated_at = SystemTime::from(status.start_time.as_ref()?.0);
    let mut record = PodRecord {
        namespace: placed.id.namespace.clone(),
        name: placed.id.name.clone(),
        booked: placed.booked.clone(),
        admitted: !placed.running.is_empty() || status.phase.as_deref() == Some("Running"),
        ..PodRecord::default()
    };
    for (number, pool) in placed.placement.pools.iter().enumerate() {
        for container in &pool.containers {
            let allocation = Allocation {
                allocated_at,
                slices: Slices::new(),
                pool: number,
                cards: pool.cards.clone(),
                rejection: None,
                digest: String::new(),
                own_control_device: false,
                uses_cdi: false,
                mounted_driver: None,
                preload_source: PreloadSource::of(pod, container),
            };
            record.containers.insert(container.clone(), allocation);
        }
    }
    Some(record)
}

/// Adds what a container needs in order to start again. One whose guard is not under `libraries`
/// is of another state folder, and must not start: nothing would see to its files.
fn complete(allocation: &mut Allocation, delivered: DeliveredEdits, libraries: &Path) {
    let DeliveredEdits { slices, edits, .. } = delivered;
    allocation.slices = slices;
    allocation.own_control_device = edits
        .source_of(&format!("/dev/{CONTROL_DEVICE}"))
        .is_some_and(|source| {
            libraries
                .parent()
                .is_some_and(|root| source.starts_with(root))
        });
    allocation.uses_cdi = edits.cdi_devices.iter().any(|name| is_own_device(name));
    if let Some(build) = edits.source_of(POD_LIBRARIES)
        && let Ok(digest) = build.strip_prefix(libraries)
    {
        allocation.digest = digest.to_string_lossy().into();
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use tranche_api::names::PLACEMENT;

    use super::*;
    use crate::edits::Mount;

    fn record_of_pod_with(status: Value) -> Option<PodRecord> {
        let cards = json!([{"uuid": "GPU-1", "limit": 4, "booked": 6}]);
        let pools = json!([{"containers": ["app"], "share": "4", "cards": cards}]);
        let placement = json!({"version": 1, "revision": 3, "pools": pools}).to_string();
        let pod = json!({
            "metadata": {"namespace": "n", "name": "p", "annotations": {PLACEMENT: placement}},
            "spec": {"containers": [{"name": "app"}]},
            "status": status,
        });
        let pod = serde_json::from_value(pod).unwrap();
        from_placement(&pod, &PlacedPod::of(&pod).unwrap())
    }

    #[test]
    fn a_running_pod_keeps_its_booking_and_has_its_limit_written_again() {
        let status = json!({"phase": "Running", "startTime": "2020-01-01T00:00:00Z"});
        let record = record_of_pod_with(status).unwrap();
        assert!(record.is_live());
        assert_eq!(
            (
                record.booked["GPU-1"],
                record.limit_on("GPU-1").0,
                record.revision
            ),
            (6, 4, 0)
        );
    }

    #[test]
    fn a_guard_is_recovered_only_from_this_state_folder() {
        for (source, guard) in [("/state/lib/ab12", "ab12"), ("/former/lib/ab12", "")] {
            let record = record_of_pod_with(json!({"startTime": "2020-01-01T00:00:00Z"}));
            let mut allocation = record.unwrap().containers.remove("app").unwrap();
            let delivered = DeliveredEdits {
                container: "app".into(),
                slices: [4, 5].into(),
                edits: ContainerEdits {
                    mounts: vec![Mount::read_only(source.as_ref(), POD_LIBRARIES)],
                    ..ContainerEdits::default()
                },
            };
            complete(&mut allocation, delivered, "/state/lib/".as_ref());
            assert_eq!(allocation.digest, guard);
            assert_eq!(allocation.slices, [4, 5].into());
        }
    }

    #[test]
    fn a_pod_that_has_not_started_is_still_checked_for_room() {
        assert!(record_of_pod_with(json!({"phase": "Pending"})).is_none());
        let status = json!({"phase": "Pending", "startTime": "2020-01-01T00:00:00Z"});
        assert!(!record_of_pod_with(status).unwrap().admitted);
    }
}
