//! Sets the driver's own limit on each pod's cgroups to its booking, where the driver has one.

use std::{
    collections::{HashMap, HashSet},
    path::PathBuf,
    sync::Arc,
};

use tranche_core::Bytes;

use crate::{
    host::{cgroup_limit::CgroupLimiter, installation::Installation},
    monitor::Sample,
};

/// The last try at limiting one cgroup on one card.
struct Attempt {
    limit: Bytes,
    succeeded: bool,
}

pub struct DriverLimits {
    installation: Arc<Installation>,
    limiter: CgroupLimiter,
    /// By the pod's UID, and then by the card's index and the cgroup.
    attempts: HashMap<String, HashMap<(u32, PathBuf), Attempt>>,
}

impl DriverLimits {
    /// It is `None` if the driver has no such limit.
    pub fn new(installation: Arc<Installation>) -> Option<Self> {
        Some(Self {
            limiter: CgroupLimiter::find(&installation.nvml_path())?,
            installation,
            attempts: HashMap::new(),
        })
    }

    /// Sets the limits that are new or have changed, which blocks. It returns the UIDs of the pods
    /// that the driver limits.
    pub fn apply(&mut self, sample: &Sample) -> HashSet<String> {
        let driver = &self.installation.driver;
        self.attempts.retain(|uid, _| sample.pods.contains_key(uid));
        for card in &driver.cards {
            let uuid = card.uuid.to_string();
            for (uid, pod) in &sample.pods {
                let (Some(cgroups), Some(memory)) = (pod.cgroups.get(&uuid), pod.cards.get(&uuid))
                else {
                    continue;
                };
                let limit = memory.booked;
                let attempts = self.attempts.entry(uid.clone()).or_default();
                for cgroup in cgroups {
                    let key = (card.index, cgroup.clone());
                    // A card that does not answer is tried again with the next sample.
                    if attempts.get(&key).is_none_or(|last| last.limit != limit)
                        && let Ok(succeeded) = self.limiter.set(driver, card, cgroup, limit)
                    {
                        attempts.insert(key, Attempt { limit, succeeded });
                    }
                }
            }
        }
        self.attempts
            .iter()
            .filter(|(_, attempts)| {
                !attempts.is_empty() && attempts.values().all(|attempt| attempt.succeeded)
            })
            .map(|(uid, _)| uid.clone())
            .collect()
    }
}
