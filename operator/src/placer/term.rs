//! One leader's time in office.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::{
    api::{
        coordination::v1::Lease,
        core::v1::{Node, Pod},
    },
    jiff::Timestamp,
};
use kube::{
    Api, Client,
    api::{ListParams, Patch, PatchParams},
    runtime::watcher::Config,
};
use parking_lot::Mutex;
use serde_json::json;
use tokio::{sync::watch, time::sleep};
use tranche_api::{
    GpuMemoryQuota, GpuNode,
    names::{SCHEDULER, TOUCHED},
};

use super::books::Books;
use crate::follow::{Change, Id, follow};

const TICK: Duration = Duration::from_millis(250);
pub const RETRY: Duration = Duration::from_secs(1);
/// How many writes the leader has in flight for one chore.
const PARALLEL: usize = 16;

/// Who holds the Lease, and how many times it has changed hands.
pub type Tenure = (String, i32);

pub fn tenure(lease: &Lease) -> Option<Tenure> {
    let spec = lease.spec.as_ref()?;
    Some((spec.holder_identity.clone()?, spec.lease_transitions.unwrap_or(0)))
}

pub struct Term {
    pub client: Client,
    pub books: Mutex<Books>,
    lease: String,
    tenure: Tenure,
}

impl Term {
    pub fn new(client: Client, lease: &str, tenure: Tenure) -> Arc<Self> {
        Arc::new(Self { client, books: Mutex::default(), lease: lease.into(), tenure })
    }

    /// Builds the books, takes office, and keeps them until it is dropped.
    pub async fn serve(self: Arc<Self>, office: &watch::Sender<Option<Arc<Self>>>) {
        while let Err(error) = self.fence().await {
            tracing::warn!(%error, "cannot fence off the last leader");
            sleep(RETRY).await;
        }
        let (client, books) = (|| self.client.clone(), || self.books.lock());
        let (set_listed, mut listed) = watch::channel([false; 4]);
        fn noting<K>(
            change: Change<K>,
            listed: &watch::Sender<[bool; 4]>,
            kind: usize,
        ) -> Change<K> {
            if matches!(change, Change::Listed { .. }) {
                listed.send_modify(|all| all[kind] = true);
            }
            change
        }
        let our_pods = Config::default().fields(&format!("spec.schedulerName={SCHEDULER}"));
        let chores = async {
            let _ = listed.wait_for(|all| *all == [true; 4]).await;
            tracing::info!("leading");
            office.send_replace(Some(self.clone()));
            tokio::join!(self.wake_pods(), self.report_quotas());
        };
        tokio::join!(
            follow(Api::<Pod>::all(client()), our_pods, |c| books().pod_changed(noting(
                c,
                &set_listed,
                0
            ))),
            follow(Api::<Node>::all(client()), Config::default(), |c| {
                books().fleet.node_changed(noting(c, &set_listed, 1));
            }),
            follow(Api::<GpuNode>::all(client()), Config::default(), |c| {
                books().fleet.cards_changed(noting(c, &set_listed, 2));
            }),
            follow(Api::<GpuMemoryQuota>::all(client()), Config::default(), |c| {
                books().quotas.changed(noting(c, &set_listed, 3));
            }),
            chores,
        );
    }

    /// Whether the API server still has this term as the current one.
    pub async fn is_current(&self) -> kube::Result<bool> {
        let lease = Api::<Lease>::default_namespaced(self.client.clone()).get(&self.lease).await?;
        Ok(tenure(&lease).as_ref() == Some(&self.tenure))
    }

    /// Changes a pod's `resourceVersion`, which makes the scheduler try it again and voids any bind
    /// in flight. Gives the pod, unless it has gone.
    pub async fn touch(&self, pod: &Id) -> kube::Result<Option<Pod>> {
        let patch = json!({"metadata": {"annotations": {TOUCHED: Timestamp::now()}}});
        let pods = Api::<Pod>::namespaced(self.client.clone(), &pod.namespace);
        match pods.patch(&pod.name, &PatchParams::default(), &Patch::Merge(patch)).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            result => Ok(Some(result?).filter(|touched| Id::of(touched) == *pod)),
        }
    }

    /// A Lease does not stop a deposed leader's binds, but each names a `resourceVersion` read while
    /// it led. Once every unbound pod has been touched, such a bind has landed or never will.
    async fn fence(&self) -> kube::Result<()> {
        let unbound =
            ListParams::default().fields(&format!("spec.schedulerName={SCHEDULER},spec.nodeName="));
        let pods = Api::<Pod>::all(self.client.clone()).list_metadata(&unbound).await?;
        let touch = |pod| async move { self.touch(&Id::of(&pod)).await.map(drop) };
        stream::iter(pods).map(Ok).try_for_each_concurrent(PARALLEL, touch).await
    }

    /// The scheduler cannot know that a card or a quota has room again.
    async fn wake_pods(&self) {
        loop {
            sleep(TICK).await;
            let due = self.books.lock().due_to_wake(PARALLEL, Instant::now());
            let wake = |pod: Id| async move {
                if let Err(error) = self.touch(&pod).await {
                    tracing::warn!(pod.namespace, pod.name, %error, "cannot wake a pod");
                    sleep(RETRY).await;
                    self.books.lock().waiting.try_again(&pod.uid);
                }
            };
            stream::iter(due).for_each_concurrent(None, wake).await;
        }
    }

    async fn report_quotas(&self) {
        loop {
            sleep(TICK * 2).await;
            let stale = self.books.lock().stale_quotas();
            for (quota, status) in stale {
                let quotas =
                    Api::<GpuMemoryQuota>::namespaced(self.client.clone(), &quota.namespace);
                let patch = Patch::Merge(json!({"status": status}));
                if let Err(error) =
                    quotas.patch_status(&quota.name, &PatchParams::default(), &patch).await
                {
                    tracing::warn!(quota.namespace, quota.name, %error, "cannot write a quota's status");
                }
            }
        }
    }
}
