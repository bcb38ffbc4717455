//! Keeps a deposed leader from overbooking. A Lease alone does not stop its writes.
//!
//! Every write that books memory carries its pod's `resourceVersion` as a precondition. It is sent only
//! if the API server has confirmed, since that version was seen, that this replica holds the Lease. This
//! file is that check. The other half is in `takeover.rs`: a new leader changes every pod that such a
//! write could be for, so a late write from the old leader fails with a conflict.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client};
use tokio::sync::Mutex;

use super::config::Config;

/// One holder's unbroken time with the Lease.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeaseEpoch {
    pub holder: String,
    /// How many times the Lease has changed hands.
    pub transitions: i32,
}

impl LeaseEpoch {
    /// `None` if nobody holds the Lease.
    pub fn of(lease: &Lease) -> Option<Self> {
        let spec = lease.spec.as_ref()?;
        Some(Self {
            holder: spec.holder_identity.clone()?,
            transitions: spec.lease_transitions.unwrap_or(0),
        })
    }
}

pub struct Fence {
    leases: Api<Lease>,
    lease_name: String,
    epoch: LeaseEpoch,
    confirmation_ttl: Duration,
    /// When the last request was sent whose response showed `epoch`. The lock is held during a request,
    /// so that one request serves all the callers that are waiting.
    confirmed_at: Mutex<Option<Instant>>,
}

impl Fence {
    pub fn new(client: Client, config: &Config, epoch: LeaseEpoch) -> Self {
        Self {
            leases: Api::default_namespaced(client),
            lease_name: config.name.clone(),
            epoch,
            confirmation_ttl: config.timing.confirmation_ttl,
            confirmed_at: Mutex::new(None),
        }
    }

    /// Fails unless this replica held the Lease both recently and at some time after `seen`.
    pub async fn confirm(&self, seen: Instant) -> Result<()> {
        let is_valid = |at: Instant| at > seen && at.elapsed() <= self.confirmation_ttl;
        let mut confirmed_at = self.confirmed_at.lock().await;
        while !confirmed_at.is_some_and(is_valid) {
            let asked_at = Instant::now();
            let lease = self.leases.get(&self.lease_name).await?;
            ensure!(
                LeaseEpoch::of(&lease).as_ref() == Some(&self.epoch),
                "this replica of Tranche's operator is no longer the leader"
            );
            *confirmed_at = Some(asked_at);
        }
        Ok(())
    }
}
