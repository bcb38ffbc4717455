//! Keeping a deposed leader from overbooking. A Lease alone does not stop its writes.
//!
//! Each write that books memory names a `resourceVersion` of its pod, and is sent only if the API
//! server has confirmed the term since that version was seen. A new leader changes every pod that
//! such a write could be for, and waits until its watch shows that. By then each of them has either
//! landed, and is in its books, or never will.

use std::time::Instant;

use anyhow::{Result, ensure};
use futures::{StreamExt, stream};
use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;
use tokio::time::sleep;

use super::term::{PARALLEL, RETRY, TICK, Term};

/// Who holds the Lease, and how many times it has changed hands.
pub type Tenure = (String, i32);

pub fn tenure(lease: &Lease) -> Option<Tenure> {
    let spec = lease.spec.as_ref()?;
    Some((spec.holder_identity.clone()?, spec.lease_transitions.unwrap_or(0)))
}

impl Term {
    /// Fails unless this term was still the current one at some time after `seen`. One question to
    /// the API server serves all who saw their pods before it was asked.
    pub async fn confirm(&self, seen: Instant) -> Result<()> {
        let mut confirmed = self.confirmed.lock().await;
        if confirmed.is_none_or(|then| then <= seen) {
            let asked = Instant::now();
            let lease =
                Api::<Lease>::default_namespaced(self.client.clone()).get(&self.lease).await?;
            ensure!(tenure(&lease).as_ref() == Some(&self.tenure), "this replica no longer leads");
            *confirmed = Some(asked);
        }
        Ok(())
    }

    /// Ends once no write of an earlier leader can land unseen. The pods must be being followed.
    pub async fn fence(&self) {
        let exposed = self.books.lock().exposed();
        let is_exposed = |uid: &str, version: &str| self.books.lock().is_exposed(uid, version);
        let void = stream::iter(&exposed).for_each_concurrent(PARALLEL, async |(pod, version)| {
            while is_exposed(&pod.uid, version)
                && let Err(error) = self.touch(pod).await
            {
                tracing::warn!(pod.namespace, pod.name, %error, "cannot fence off the last leader");
                sleep(RETRY).await;
            }
        });
        void.await;
        for (pod, version) in &exposed {
            while is_exposed(&pod.uid, version) {
                sleep(TICK).await;
            }
        }
    }
}
