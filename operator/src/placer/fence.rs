//! Keeping a deposed leader from overbooking. A Lease alone does not stop its writes.
//!
//! Each write that books memory names a `resourceVersion` of its pod, and is sent only if the API
//! server has confirmed the term since that version was seen. A new leader changes every pod that
//! such a write could be for, and waits until its watch shows that. By then each of them has either
//! landed, and is in its books, or never will.
//!
//! A pod that refuses every change cannot be fenced so, and must not stop the others. A confirmation
//! therefore expires, and the new leader waits that out instead.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::{StreamExt, stream};
use k8s_openapi::{
    api::{coordination::v1::Lease, core::v1::Pod},
    jiff::Timestamp,
};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::time::sleep;
use tranche_api::{
    condition,
    names::{TOUCHED, events},
};
use tranche_runtime::{EventType, Lenient, ObjectRef};

use super::term::{PARALLEL, RETRY, TICK, Term};

/// How long the API server's word that a term is current is good for.
const CONFIRMATION: Duration = Duration::from_secs(5);
/// The answers of an API server that is busy, and has nothing against the pod.
const BUSY: [u16; 3] = [429, 503, 504];

/// Who holds the Lease, and how many times it has changed hands.
pub type Tenure = (String, i32);

pub fn tenure(lease: &Lease) -> Option<Tenure> {
    let spec = lease.spec.as_ref()?;
    Some((
        spec.holder_identity.clone()?,
        spec.lease_transitions.unwrap_or(0),
    ))
}

impl Term {
    /// Fails unless this term was still the current one lately, and at some time after `seen`. One
    /// question to the API server serves all who saw their pods before it was asked.
    pub async fn confirm(&self, seen: Instant) -> Result<()> {
        let mut confirmed = self.confirmed.lock().await;
        while confirmed.is_none_or(|then| then <= seen || then.elapsed() > CONFIRMATION) {
            let asked = Instant::now();
            let lease = Api::<Lease>::default_namespaced(self.client.clone())
                .get(&self.lease)
                .await?;
            ensure!(
                tenure(&lease).as_ref() == Some(&self.tenure),
                "this replica no longer leads"
            );
            *confirmed = Some(asked);
        }
        Ok(())
    }

    /// Ends once no write of an earlier leader can land unseen. The pods must be being followed.
    pub async fn fence(&self) {
        let expiry = Instant::now() + CONFIRMATION + RETRY;
        let exposed = self.books.lock().exposed();
        let changed: Vec<_> = stream::iter(&exposed)
            .map(async |(pod, version)| {
                self.fence_pod(pod, version, expiry)
                    .await
                    .then_some((pod, version))
            })
            .buffer_unordered(PARALLEL)
            .collect()
            .await;
        for (pod, version) in changed.into_iter().flatten() {
            while self.books.lock().is_exposed(&pod.uid, version) {
                sleep(TICK).await;
            }
        }
    }

    /// Says whether the pod has left `version`. It gives up on one that is refused after `expiry`.
    async fn fence_pod(&self, pod: &ObjectRef, version: &str, expiry: Instant) -> bool {
        while self.books.lock().is_exposed(&pod.uid, version) {
            let refusal = match self.void(pod).await {
                Ok(Some(same)) if same.resource_version().as_deref() == Some(version) => {
                    Some("a webhook undid the change".into())
                }
                Ok(_) => break,
                Err(kube::Error::Api(status)) if !BUSY.contains(&status.code) => {
                    Some(status.message)
                }
                Err(error) => {
                    tracing::warn!(pod.namespace, pod.name, %error, "cannot fence off the last leader");
                    None
                }
            };
            if let Some(why) = refusal.filter(|_| Instant::now() > expiry) {
                tracing::warn!(pod.namespace, pod.name, why, "a pod refuses every change");
                let note = format!("Tranche cannot update the pod, so it may wait for long: {why}");
                self.events
                    .publish(pod, EventType::Warning, events::NOT_WRITABLE, &note)
                    .await;
                return false;
            }
            sleep(RETRY).await;
        }
        true
    }

    /// As [`Self::touch`], for when only the new `resourceVersion` matters. A pod that has no room for
    /// the annotation, or may not have it, gets a condition of that name.
    pub async fn void(&self, pod: &ObjectRef) -> kube::Result<Option<Pod>> {
        if let Ok(touched) = self.touch(pod).await {
            return Ok(touched);
        }
        let condition = condition(&[], TOUCHED, true, "Touched", Timestamp::now().to_string());
        let patch = Patch::Strategic(json!({"status": {"conditions": [condition]}}));
        let pods = Lenient::api(self.pods(pod));
        match pods
            .patch_status(&pod.name, &PatchParams::default(), &patch)
            .await
        {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            result => Ok(result?
                .into_readable()
                .filter(|touched| ObjectRef::of(touched) == *pod)),
        }
    }
}
