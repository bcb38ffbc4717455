//! Answers an `AdmissionReview`: runs a handler, and turns its outcome into a patch or a denial.
//!
//! Everything that admission asks of the API server while it answers is in this file, or in `bindings`.

use std::{fmt::Debug, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::State,
    routing::{MethodRouter, post},
};
use k8s_openapi::api::core::v1::{Namespace, Pod, ResourceQuota};
use kube::{
    Api, Client, Resource,
    api::ListParams,
    core::{
        DynamicObject,
        admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
    },
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::time::timeout;
use tranche_api::{
    ClusterGpuMemoryQuota, GpuMemoryQuota,
    names::{OWN_SCHEDULER, SCHEDULER},
    request::Problems,
};
use tranche_core::Bytes;
use tranche_runtime::{Change, Lenient};

use super::{
    context::{Context, Outcome},
    directory::Directory,
    handlers::{Handler, ROUTES},
    index::Index,
    pod::per_pod,
    resource_quotas,
    settings::Settings,
};

/// How long an answer waits for a list from the API server.
const LIST_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Reviewer {
    client: Client,
    index: Arc<Index>,
    settings: Arc<Settings>,
}

impl Reviewer {
    pub fn new(client: Client, index: Arc<Index>, settings: Settings) -> Self {
        Self {
            client,
            index,
            settings: Arc::new(settings),
        }
    }

    pub fn into_routes(self) -> Router {
        let mut routes = Router::new();
        for &(path, handler) in ROUTES {
            routes = routes.route(path, endpoint(handler));
        }
        routes.with_state(Arc::new(self))
    }

    async fn review(
        &self,
        handler: Handler,
        request: &AdmissionRequest<DynamicObject>,
    ) -> AdmissionResponse {
        let submitted = json!(request.object);
        let mut edited = submitted.clone();
        let mut response = AdmissionResponse::from(request);
        match self.admit(handler, request, &mut edited).await {
            Ok(warnings) => response.warnings = Some(warnings),
            Err(problems) => return response.deny(problems),
        }
        if edited == submitted {
            return response;
        }
        let patch = json_patch::diff(&submitted, &edited);
        match response.clone().with_patch(patch) {
            Ok(patched) => patched,
            Err(error) => response.deny(error),
        }
    }

    /// Edits `object`, which starts as the object of the request.
    async fn admit(
        &self,
        handler: Handler,
        request: &AdmissionRequest<DynamicObject>,
        object: &mut Value,
    ) -> Outcome {
        let namespace = request.namespace.as_deref().unwrap_or_default();
        let old = request.old_object.as_ref().map(|old| json!(old));
        let is_quota = request.kind.group == GpuMemoryQuota::group(&());
        let context_with = |directory: &Directory| Context {
            cards: self.index.cards(),
            quotas: directory.quotas_of(namespace, self.settings.default_rules()),
            directory: if is_quota {
                directory.clone()
            } else {
                Directory::default()
            },
            settings: self.settings.clone(),
        };
        let mut context = context_with(&self.index.directory());
        let asks_for_default = per_pod::asks_for_default(object);
        let mut outcome = handler(&context, object, old.as_ref());

        // A quota that was applied a moment ago, from the same file, may not be in the index yet.
        // So where a quota could have changed the outcome, list the quotas and start again.
        let is_clean = outcome.as_ref().is_ok_and(Vec::is_empty);
        if (asks_for_default || !is_clean)
            && let only = (!is_quota).then_some(namespace)
            && let Ok(Ok(directory)) = timeout(LIST_TIMEOUT, self.list_directory(only)).await
        {
            context = context_with(&directory);
            *object = json!(request.object);
            outcome = handler(&context, object, old.as_ref());
        }

        if outcome.is_ok() && request.kind.kind == "Pod" {
            self.check_slice_quotas(namespace, object, old.as_ref(), context.smallest_card())
                .await?;
        }
        outcome
    }

    /// All namespaces and quotas, or those that bear on `only` one namespace.
    async fn list_directory(&self, only: Option<&str>) -> kube::Result<Directory> {
        let client = || self.client.clone();
        let all = ListParams::default();
        let (quotas, named) = match only {
            Some(name) => (
                Api::namespaced(client(), name),
                all.clone().fields(&format!("metadata.name={name}")),
            ),
            None => (Api::all(client()), all.clone()),
        };
        let (namespaces, quotas, cluster_quotas) = tokio::try_join!(
            list::<Namespace>(Api::all(client()), &named),
            list::<GpuMemoryQuota>(quotas, &all),
            list::<ClusterGpuMemoryQuota>(Api::all(client()), &all),
        )?;
        let mut directory = Directory::default();
        namespaces.for_each(|change| directory.namespace_changed(change));
        quotas.for_each(|change| directory.quota_changed(change));
        cluster_quotas.for_each(|change| directory.cluster_quota_changed(change));
        Ok(directory)
    }

    /// Refuses a new or growing pod that would exceed a `ResourceQuota` on slices.
    async fn check_slice_quotas(
        &self,
        namespace: &str,
        pod: &Value,
        old: Option<&Value>,
        smallest_card: Bytes,
    ) -> Result<(), Problems> {
        // Growing is rare, so it is checked even against a quota that is not in the index yet.
        let is_new = old.is_none();
        if is_new && !self.index.has_slice_quota(namespace) {
            return Ok(());
        }
        let Ok(pod) = Pod::deserialize(pod) else {
            return Ok(());
        };
        if let Some(old) = old {
            let growth = |pod: &Pod| resource_quotas::growth(pod, smallest_card);
            let is_growing = Pod::deserialize(old).is_ok_and(|old| growth(&pod) > growth(&old));
            if !is_growing {
                return Ok(());
            }
        }
        match timeout(LIST_TIMEOUT, self.list_slice_quotas(namespace)).await {
            Ok(Ok((quotas, stored))) => quotas
                .iter()
                .try_for_each(|quota| resource_quotas::check(&pod, &stored, quota, smallest_card)),
            // Kubernetes itself still holds a new pod to the slices that it counts.
            _ if is_new => Ok(()),
            _ => Err(Problems::one(
                "the new size could not be checked against the namespace's ResourceQuotas; try again",
            )),
        }
    }

    /// A namespace's `ResourceQuota`s that count slices and, if it has any, its pods with shares.
    async fn list_slice_quotas(
        &self,
        namespace: &str,
    ) -> kube::Result<(Vec<ResourceQuota>, Vec<Pod>)> {
        let quota_api = Api::<ResourceQuota>::namespaced(self.client.clone(), namespace);
        let mut quotas = quota_api.list(&ListParams::default()).await?.items;
        quotas.retain(resource_quotas::counts_slices);
        if quotas.is_empty() {
            return Ok((quotas, Vec::new()));
        }
        let pod_api = Api::<Pod>::namespaced(self.client.clone(), namespace);
        let with_shares = ListParams::default().fields(&format!("spec.schedulerName={SCHEDULER}"));
        let with_own_scheduler = ListParams::default().labels(OWN_SCHEDULER);
        let (ours, others) = tokio::try_join!(
            pod_api.list(&with_shares),
            pod_api.list(&with_own_scheduler)
        )?;
        Ok((quotas, [ours.items, others.items].concat()))
    }
}

/// The objects, as a watch would first show them.
async fn list<K>(
    api: Api<K>,
    params: &ListParams,
) -> kube::Result<impl Iterator<Item = Change<K>> + use<K>>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
{
    let listed = Lenient::api(api).list(params).await?.into_iter();
    Ok(listed.filter_map(Lenient::into_readable).map(Change::Apply))
}

fn endpoint(handler: Handler) -> MethodRouter<Arc<Reviewer>> {
    post(
        async move |State(reviewer): State<Arc<Reviewer>>,
                    Json(review): Json<AdmissionReview<DynamicObject>>| {
            let response = match review.try_into() {
                Ok(request) => reviewer.review(handler, &request).await,
                Err(error) => AdmissionResponse::invalid(error),
            };
            Json(response.into_review())
        },
    )
}
