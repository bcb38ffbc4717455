//! Keeps the driver's own limit on each pod's cgroup at its booking, where the driver has one.
//!
//! The driver charges only the nearest cgroup that has a limit, and only for what is allocated after
//! that was first set. So the limit goes on the pod's cgroup alone, before its first container
//! starts. The driver never forgets a limit, and a later cgroup could inherit it, so it is lifted as
//! the pod ends.

use std::{collections::HashMap, sync::Arc};

use tranche_core::Bytes;

use super::{
    placed_pod::PlacedPod,
    record::{PodRecord, PodRecords},
};
use crate::host::{cgroup, cgroup_limit::CgroupLimiter, installation::Installation};

pub struct DriverLimits {
    installation: Arc<Installation>,
    limiter: CgroupLimiter,
}

impl DriverLimits {
    /// It is `None` if the driver has no such function.
    pub fn new(installation: Arc<Installation>) -> Option<Self> {
        Some(Self {
            limiter: CgroupLimiter::find(&installation.nvml_path())?,
            installation,
        })
    }

    /// Limits a pod that has yet to start a container, if the driver lets it.
    pub fn start(&self, uid: &str, record: &mut PodRecord) {
        self.set(uid, record, Wanted::Booking);
        record.is_limited_by_driver = !record.driver_limits.is_empty();
    }

    /// Brings the limits that have been started up to date, and tries again those that were refused.
    pub fn update(&self, records: &mut PodRecords, placements: &HashMap<String, PlacedPod>) {
        for (uid, record) in records {
            if !record.is_limited_by_driver {
                continue;
            }
            let is_ending = record.ended_at.is_some()
                || placements.get(uid).is_some_and(|pod| pod.is_terminating);
            let wanted = if is_ending {
                Wanted::WholeCard
            } else {
                Wanted::Booking
            };
            self.set(uid, record, wanted);
        }
    }

    fn set(&self, uid: &str, record: &mut PodRecord, wanted: Wanted) {
        let driver = &self.installation.driver;
        for card in &driver.cards {
            let uuid = card.uuid.to_string();
            let limit = match (record.booked.get(&uuid), wanted) {
                (None, _) => continue,
                (Some(booked), Wanted::Booking) => Bytes(*booked),
                (Some(_), Wanted::WholeCard) => card.total,
            };
            if record.driver_limits.get(&uuid) != Some(&limit.0)
                && let Some(folder) = cgroup::find_pod_folder(uid)
                && matches!(self.limiter.set(driver, card, &folder, limit), Ok(true))
            {
                record.driver_limits.insert(uuid, limit.0);
            }
        }
    }
}

#[derive(Clone, Copy)]
enum Wanted {
    Booking,
    WholeCard,
}
