//! The admission webhook: prepares pods, and checks templates and quotas as they are applied.

mod cards;
mod certificates;
mod checks;
mod compat;
mod json;
mod mounts;
mod pods;
mod quotas;
mod reapply;
mod resizes;
mod resource_quotas;
mod settings;
mod templates;
mod visibility;

use std::{
    collections::{HashMap, HashSet},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use axum::{
    Json, Router,
    extract::State,
    routing::{MethodRouter, post},
};
use k8s_openapi::api::core::v1::{Pod, ResourceQuota};
use kube::{
    Api, Client,
    api::ListParams,
    core::{
        DynamicObject,
        admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
    },
    runtime::watcher,
};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::watch;
use tranche_api::{GpuMemoryQuota, Rules, names::SCHEDULER, request::Problems};
use tranche_core::Bytes;
use tranche_runtime::{
    Change, ObjectRef,
    http::{Limits, Server},
    watch_objects,
};

use self::cards::{Cards, Inventory};
pub use self::{certificates::parse_lifetime, settings::Settings};
use crate::{
    Options,
    metrics::{Metrics, timed},
};

/// There is room for the largest object that the API server stores, and its old version. The API
/// server waits 10 s for an answer, and keeps an idle connection for 90 s.
const LIMITS: Limits = Limits {
    body: 7 << 20,
    answer: Duration::from_secs(10),
    idle: Duration::from_secs(120),
    connections: 512,
};
/// How long an answer waits for the API server.
const PATIENCE: Duration = Duration::from_secs(2);

/// What admission depends on besides the object.
struct Cluster {
    /// None while there are no cards.
    cards: Option<Arc<Cards>>,
    /// Those of the object's namespace, by name.
    quotas: Vec<(String, Rules)>,
    settings: Arc<Settings>,
}

impl Cluster {
    /// The card of which a fraction is taken when its slices are counted.
    fn smallest_card(&self) -> Bytes {
        self.cards
            .as_ref()
            .map_or(Bytes::ZERO, |cards| cards.smallest)
    }
}

struct Webhook {
    client: Client,
    inventory: Mutex<Inventory>,
    /// By namespace.
    quotas: Mutex<HashMap<String, HashMap<ObjectRef, Rules>>>,
    /// The `ResourceQuota`s that count slices.
    slice_quotas: Mutex<HashSet<ObjectRef>>,
    settings: Arc<Settings>,
}

/// Changes an object in place and gives warnings, or refuses it. The last argument is its old self.
type Rule = fn(&Cluster, &mut Value, Option<&Value>) -> Result<Vec<String>, Problems>;

/// Runs until `stop`, and answers the requests that are then on their way.
pub async fn run(
    client: Client,
    options: &Options,
    metrics: &Metrics,
    ready: watch::Sender<bool>,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let webhook = Arc::new(Webhook {
        client: client.clone(),
        inventory: Mutex::default(),
        quotas: Mutex::default(),
        slice_quotas: Mutex::default(),
        settings: options.admission.clone().into(),
    });
    let routes = Router::new()
        .route("/pods", endpoint(pods::admit))
        .route("/templates", endpoint(templates::admit))
        .route("/jobs", endpoint(templates::write_slices))
        .route("/reapplied-pods", endpoint(reapply::admit_pod))
        .route("/reapplied-jobs", endpoint(reapply::admit_job))
        .route(
            "/ephemeral-containers",
            endpoint(visibility::admit_ephemeral),
        )
        .route("/resizes", endpoint(resizes::admit))
        .route("/quotas", endpoint(quotas::admit))
        .with_state(webhook.clone());

    let (set_listed, mut listed) = watch::channel(false);
    let cards = watch_objects(
        Api::all(client.clone()),
        watcher::Config::default(),
        |change| {
            if matches!(change, Change::InitDone { .. }) {
                set_listed.send_replace(true);
            }
            webhook.inventory.lock().changed(change);
        },
    );
    let quotas = watch_objects(
        Api::all(client.clone()),
        watcher::Config::default(),
        |change| {
            webhook.quota_changed(change);
        },
    );
    let slice_quotas = watch_objects(
        Api::all(client.clone()),
        watcher::Config::default(),
        |change| {
            webhook.resource_quota_changed(change);
        },
    );
    let serve = async {
        let (mut rotator, mut stop) = (
            certificates::CertRotator::new(client, options, metrics),
            pin!(stop),
        );
        let start = async {
            let _ = listed.wait_for(|listed| *listed).await;
            rotator.first().await
        };
        let tls = tokio::select! {
            tls = start => tls,
            () = &mut stop => return Ok(()),
        };
        let port = Server::open(options.webhook_address, LIMITS)?;
        ready.send_replace(true);
        tokio::select! {
            result = port.serve_tls(timed(routes, &metrics.webhook), tls.clone(), stop) => result,
            never = rotator.renew(tls) => match never {},
        }
    };
    tokio::select! {
        result = serve => result,
        never = cards => match never {},
        never = quotas => match never {},
        never = slice_quotas => match never {},
    }
}

fn endpoint(rule: Rule) -> MethodRouter<Arc<Webhook>> {
    post(
        async move |State(webhook): State<Arc<Webhook>>,
                    Json(review): Json<AdmissionReview<DynamicObject>>| {
            let response = match review.try_into() {
                Ok(request) => webhook.review(rule, &request).await,
                Err(error) => AdmissionResponse::invalid(error),
            };
            Json(response.into_review())
        },
    )
}

impl Webhook {
    async fn review(
        &self,
        rule: Rule,
        request: &AdmissionRequest<DynamicObject>,
    ) -> AdmissionResponse {
        let mut response = AdmissionResponse::from(request);
        // Objects stay JSON: a typed round trip would drop the fields of newer Kubernetes.
        let (before, old) = (
            json!(request.object),
            request.old_object.as_ref().map(|old| json!(old)),
        );
        let namespace = request.namespace.clone().unwrap_or_default();
        let mut cluster = self.cluster(&namespace);
        let mut after = before.clone();
        let mut verdict = rule(&cluster, &mut after, old.as_ref());
        // A quota that was applied a moment ago, in the same file, may not have been seen yet.
        if (!verdict.as_ref().is_ok_and(Vec::is_empty) || quotas::takes_default(&before))
            && let Some(quotas) = self.read_quotas(&namespace).await
        {
            (cluster.quotas, after) = (quotas, before.clone());
            verdict = rule(&cluster, &mut after, old.as_ref());
        }
        if verdict.is_ok()
            && request.kind.kind == "Pod"
            && let Some(problem) = self
                .over_resource_quota(&cluster, &namespace, &after, old.as_ref())
                .await
        {
            verdict = Err(Problems(vec![problem]));
        }
        match verdict {
            Err(problems) => response.deny(problems),
            Ok(warnings) => {
                response.warnings = Some(warnings);
                if after == before {
                    return response;
                }
                let patched = response
                    .clone()
                    .with_patch(json_patch::diff(&before, &after));
                patched.unwrap_or_else(|error| response.deny(error))
            }
        }
    }

    fn cluster(&self, namespace: &str) -> Cluster {
        let quotas = self
            .quotas
            .lock()
            .get(namespace)
            .cloned()
            .unwrap_or_default();
        Cluster {
            cards: self.inventory.lock().cards(),
            quotas: quotas
                .into_iter()
                .map(|(id, rules)| (id.name, rules))
                .collect(),
            settings: self.settings.clone(),
        }
    }

    async fn read_quotas(&self, namespace: &str) -> Option<Vec<(String, Rules)>> {
        let (api, all) = (
            Api::<GpuMemoryQuota>::namespaced(self.client.clone(), namespace),
            ListParams::default(),
        );
        let quotas = tokio::time::timeout(PATIENCE, api.list(&all))
            .await
            .ok()?
            .ok()?;
        let named =
            |quota: GpuMemoryQuota| Some((quota.metadata.name?, Rules::read(&quota.spec).ok()?));
        Some(quotas.into_iter().filter_map(named).collect())
    }

    /// Says so if a new or raised pod would pass a `ResourceQuota` on slices.
    async fn over_resource_quota(
        &self,
        cluster: &Cluster,
        namespace: &str,
        pod: &Value,
        old: Option<&Value>,
    ) -> Option<String> {
        // A raise is rare, and is checked even against a quota that has not been seen yet.
        if old.is_none()
            && !self
                .slice_quotas
                .lock()
                .iter()
                .any(|id| id.namespace == namespace)
        {
            return None;
        }
        let smallest_card = cluster.smallest_card();
        let raised_by = |pod: &Pod| resource_quotas::raised_by(pod, smallest_card);
        let pod = Pod::deserialize(pod).ok()?;
        if let Some(old) = old
            && raised_by(&pod) <= raised_by(&Pod::deserialize(old).ok()?)
        {
            return None;
        }
        match tokio::time::timeout(PATIENCE, self.read_slice_quotas(namespace)).await {
            Ok(Ok((quotas, pods))) => quotas
                .iter()
                .find_map(|quota| resource_quotas::refusal(&pod, &pods, quota, smallest_card)),
            // Kubernetes itself still holds a new pod to the slices that it counts.
            _ if old.is_none() => None,
            _ => Some("the namespace's ResourceQuotas could not be checked; try again".into()),
        }
    }

    /// A namespace's `ResourceQuota`s that count slices, and its pods with shares if there are any.
    async fn read_slice_quotas(
        &self,
        namespace: &str,
    ) -> kube::Result<(Vec<ResourceQuota>, Vec<Pod>)> {
        let quotas = Api::<ResourceQuota>::namespaced(self.client.clone(), namespace);
        let mut quotas = quotas.list(&ListParams::default()).await?.items;
        quotas.retain(|quota| resource_quotas::hard_limit(quota).is_some());
        if quotas.is_empty() {
            return Ok((quotas, Vec::new()));
        }
        let ours = ListParams::default().fields(&format!("spec.schedulerName={SCHEDULER}"));
        let pods = Api::namespaced(self.client.clone(), namespace)
            .list(&ours)
            .await?;
        Ok((quotas, pods.items))
    }

    fn resource_quota_changed(&self, change: Change<ResourceQuota>) {
        let mut counting = self.slice_quotas.lock();
        match change {
            Change::Apply(quota) if resource_quotas::hard_limit(&quota).is_some() => {
                counting.insert(ObjectRef::of(&quota));
            }
            Change::Apply(quota) => _ = counting.remove(&ObjectRef::of(&quota)),
            Change::Delete(id) => _ = counting.remove(&id),
            Change::InitDone { .. } => {}
        }
    }

    fn quota_changed(&self, change: Change<GpuMemoryQuota>) {
        let (id, rules) = match change {
            Change::Apply(quota) => (ObjectRef::of(&quota), Rules::read(&quota.spec).ok()),
            Change::Delete(id) => (id, None),
            Change::InitDone { .. } => return,
        };
        let (mut all, namespace) = (self.quotas.lock(), id.namespace.clone());
        let near = all.entry(namespace.clone()).or_default();
        near.remove(&id);
        near.extend(rules.map(|rules| (id, rules)));
        if near.is_empty() {
            all.remove(&namespace);
        }
    }
}
