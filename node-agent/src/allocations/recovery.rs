//! Rebuilding the record of a pod that the kubelet has already taken.
//!
//! The placement has its pools and bookings, and the kubelet's checkpoint has the rest. A running
//! container keeps the folders that it was given, deleted or not, so a pool's files are made again
//! only as a container starts.

use std::{path::Path, time::SystemTime};

use k8s_openapi::api::core::v1::Pod;
use tranche_device_plugin::{Allocation, ContainerAllocateResponse, allocations};
use tranche_ledger::POD_LIBRARIES;

use crate::{
    PLUGIN_FOLDER,
    injection::PodList,
    placements::Placed,
    provider::{CONTROL_DEVICE, Pools},
    store::{Assignment, PodRecord, Store},
};

impl Pools {
    /// Gives a pod its record, if it should have one and has none that can be read.
    pub fn recover(&self, store: &mut Store, pod: &Pod, placed: &Placed) {
        let uid = &placed.id.uid;
        let has_record = store
            .pods
            .get(uid)
            .is_some_and(|record| !record.containers.is_empty());
        if has_record {
            return;
        }
        let Some(mut record) = from_placement(pod, placed) else {
            return;
        };
        // With the links to the driver in place, a mount that is missing is of another driver.
        if self
            .injection
            .prepare(&store.root, &self.installation.files)
            .is_ok()
        {
            let known = allocations(PLUGIN_FOLDER.as_ref());
            for allocation in known
                .into_iter()
                .filter(|allocation| allocation.pod_uid == *uid)
            {
                if let Some(assignment) = record.containers.get_mut(&allocation.container) {
                    assignment.mounted_driver = if self.has_driver_files(&allocation.edit, store) {
                        self.mounted_driver(pod, &allocation.container)
                    } else {
                        Some("unknown".into())
                    };
                    complete(assignment, allocation, &store.library_folder(""));
                }
            }
        }
        tracing::warn!(
            record.namespace,
            record.name,
            "rebuilt a pod's record from its placement"
        );
        let before = store.pods.remove(uid).unwrap_or_default();
        record.is_of_later_version = before.is_of_later_version;
        store.pods.insert(uid.clone(), record);
        // `Store::check` tries again.
        let _ = store.save(uid);
    }

    /// Whether the node still has all that a container mounts of the driver.
    fn has_driver_files(&self, edit: &ContainerAllocateResponse, store: &Store) -> bool {
        let checked_at_start = [store.pods_folder(), store.library_folder("")];
        let sources = edit.mounts.iter().map(|mount| Path::new(&mount.host_path));
        let mut of_driver = sources.filter(|source| {
            checked_at_start
                .iter()
                .all(|folder| !source.starts_with(folder))
        });
        of_driver.all(|source| self.host.has(source))
    }
}

/// None until the kubelet says that it has taken the pod, which is after it has asked for slices.
/// The revision is 0, because the limit files may be older than the placement.
fn from_placement(pod: &Pod, placed: &Placed) -> Option<PodRecord> {
    let status = pod.status.as_ref()?;
    let at = SystemTime::from(status.start_time.as_ref()?.0);
    let mut record = PodRecord {
        namespace: placed.id.namespace.clone(),
        name: placed.id.name.clone(),
        booked: placed.booked.clone(),
        admitted: !placed.running.is_empty() || status.phase.as_deref() == Some("Running"),
        ..PodRecord::default()
    };
    for (number, pool) in placed.placement.pools.iter().enumerate() {
        for container in &pool.containers {
            let assignment = Assignment {
                at,
                slices: Default::default(),
                pool: number,
                cards: pool.cards.clone(),
                refusal: None,
                guard: String::new(),
                own_control_device: false,
                mounted_driver: None,
                pod_list: PodList::of(pod, container),
            };
            record.containers.insert(container.clone(), assignment);
        }
    }
    Some(record)
}

/// Adds what a container needs in order to start again. One whose guard is not under `libraries`
/// is of another state folder, and must not start: nothing would see to its files.
fn complete(assignment: &mut Assignment, allocation: Allocation, libraries: &Path) {
    let Allocation { slices, edit, .. } = allocation;
    let source_of = |path: &str| {
        let mount = edit
            .mounts
            .iter()
            .find(|mount| mount.container_path == path)?;
        Some(Path::new(&mount.host_path))
    };
    assignment.slices = slices;
    assignment.own_control_device = source_of(&format!("/dev/{CONTROL_DEVICE}")).is_some();
    if let Some(digest) =
        source_of(POD_LIBRARIES).and_then(|path| path.strip_prefix(libraries).ok())
    {
        assignment.guard = digest.to_string_lossy().into();
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use tranche_api::names::PLACEMENT;

    use super::*;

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
        from_placement(&pod, &Placed::of(&pod).unwrap())
    }

    #[test]
    fn a_running_pod_keeps_its_booking_and_has_its_limit_written_again() {
        let status = json!({"phase": "Running", "startTime": "2020-01-01T00:00:00Z"});
        let record = record_of_pod_with(status).unwrap();
        assert!(record.is_live());
        assert_eq!(
            (
                record.booked["GPU-1"],
                record.limit_on("GPU-1"),
                record.revision
            ),
            (6, 4, 0)
        );
    }

    #[test]
    fn a_guard_is_recovered_only_from_this_state_folder() {
        for (source, guard) in [("/state/lib/ab12", "ab12"), ("/former/lib/ab12", "")] {
            let record = record_of_pod_with(json!({"startTime": "2020-01-01T00:00:00Z"}));
            let mut assignment = record.unwrap().containers.remove("app").unwrap();
            let mounts = vec![crate::injection::mount(
                source.as_ref(),
                POD_LIBRARIES,
                true,
            )];
            let allocation = Allocation {
                pod_uid: String::new(),
                container: "app".into(),
                slices: [4, 5].into(),
                edit: ContainerAllocateResponse {
                    mounts,
                    ..ContainerAllocateResponse::default()
                },
            };
            complete(&mut assignment, allocation, "/state/lib/".as_ref());
            assert_eq!(
                (assignment.guard.as_str(), assignment.slices),
                (guard, [4, 5].into())
            );
        }
    }

    #[test]
    fn a_pod_that_has_not_started_is_still_checked_for_room() {
        assert!(record_of_pod_with(json!({"phase": "Pending"})).is_none());
        let status = json!({"phase": "Pending", "startTime": "2020-01-01T00:00:00Z"});
        assert!(!record_of_pod_with(status).unwrap().admitted);
    }
}
