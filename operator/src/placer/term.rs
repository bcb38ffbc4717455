//! One leader's time in office.

use std::{
    fmt::Debug,
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use kube::{
    Api, Client, Resource,
    api::{Patch, PatchParams},
    runtime::watcher::Config,
};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::sync::{Semaphore, watch};
use tranche_api::names::{SCHEDULER, TOUCHED};
use tranche_runtime::{Change, Events, Lenient, ObjectRef, metrics::Counts, watch_objects};

use super::fence::Tenure;
use tranche_scheduler::{Books, Cause, Time};

use crate::{Options, metrics::Metrics};

pub const TICK: Duration = Duration::from_millis(100);
pub const RETRY: Duration = Duration::from_secs(1);
/// How many writes the leader has in flight for one chore.
pub const PARALLEL: usize = 16;
/// Each bind in flight has a connection of its own.
const BINDS: usize = 32;

pub fn now() -> Time {
    Timestamp::now().as_second()
}

pub struct Term {
    pub client: Client,
    pub books: Mutex<Books>,
    pub events: Events,
    pub evictions: Counts,
    pub binds: Semaphore,
    pub options: Options,
    pub serves_autoscaler: bool,
    /// The name of the Lease, and of the release's other objects.
    pub lease: String,
    pub tenure: Tenure,
    /// When the API server was last asked about the term, and said that it was current.
    pub confirmed: tokio::sync::Mutex<Option<Instant>>,
}

impl Term {
    pub fn new(client: Client, options: &Options, metrics: &Metrics, tenure: Tenure) -> Arc<Self> {
        for cause in Cause::ALL {
            metrics.evictions.add(&[("cause", cause.reason())], 0);
        }
        Arc::new(Self {
            events: Events::new(client.clone(), "tranche.dev/operator", &options.identity),
            client,
            books: Books::new(options.pod_policy).into(),
            evictions: metrics.evictions.clone(),
            binds: Semaphore::new(BINDS),
            options: options.clone(),
            serves_autoscaler: options.admission.autoscaler,
            lease: options.name.clone(),
            tenure,
            confirmed: None.into(),
        })
    }

    /// Builds the books, takes office, and keeps them until it is dropped.
    pub async fn serve(self: Arc<Self>, office: &watch::Sender<Option<Arc<Self>>>) {
        let [quotas, rest] = [(); 2].map(|()| watch::Sender::new(0));
        let listed = async |lists: &watch::Sender<u8>, count| {
            let _ = lists.subscribe().wait_for(|listed| *listed == count).await;
        };
        let pods = async {
            // A quota that comes after the pods has to go through them all.
            listed(&quotas, 1).await;
            let ours = Config::default().fields(&format!("spec.schedulerName={SCHEDULER}"));
            self.keep(ours, Books::pod_changed, &rest).await;
        };
        let lead = async {
            listed(&rest, 4).await;
            self.fence().await;
            tracing::info!("leading");
            office.send_replace(Some(self.clone()));
            self.do_chores().await;
        };
        tokio::join!(
            self.keep(Config::default(), Books::quota_changed, &quotas),
            self.keep(Config::default(), Books::node_changed, &rest),
            self.keep(Config::default(), Books::cards_changed, &rest),
            self.keep(Config::default(), Books::budget_changed, &rest),
            pods,
            lead,
        );
    }

    pub fn pods(&self, pod: &ObjectRef) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &pod.namespace)
    }

    /// Changes a pod's `resourceVersion`, which makes the scheduler try it again and voids any write
    /// in flight. Gives the pod, unless it has gone.
    ///
    /// It goes through `pods/status`, which others' admission rules for `pods` do not see.
    pub async fn touch(&self, pod: &ObjectRef) -> kube::Result<Option<Pod>> {
        let patch = json!({"metadata": {"annotations": {TOUCHED: Timestamp::now()}}});
        let (pods, params) = (Lenient::api(self.pods(pod)), PatchParams::default());
        match pods
            .patch_status(&pod.name, &params, &Patch::Merge(patch))
            .await
        {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            result => Ok(result?
                .into_readable()
                .filter(|touched| ObjectRef::of(touched) == *pod)),
        }
    }

    /// Tells the books of one kind of object for ever, and adds one to `lists` once they have all.
    async fn keep<K>(
        &self,
        config: Config,
        tell: fn(&mut Books, Change<K>),
        lists: &watch::Sender<u8>,
    ) where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let mut is_whole = false;
        let changed = |change| {
            let completes = !is_whole && matches!(change, Change::InitDone { .. });
            tell(&mut self.books.lock(), change);
            if completes {
                is_whole = true;
                lists.send_modify(|count| *count += 1);
            }
        };
        watch_objects(Api::all(self.client.clone()), config, changed).await;
    }
}
