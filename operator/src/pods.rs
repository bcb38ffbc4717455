//! The calls to the API server about a single pod that the extender and the controllers share.

use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use kube::{
    Api, Client,
    api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions},
};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tranche_api::{condition, names::TOUCHED};
use tranche_runtime::{Lenient, ObjectRef};

/// Whether a request is carried out, or only checked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    DryRun,
    Real,
}

/// A method that returns a pod returns `None` if that pod has gone, has been replaced by another of
/// the same name, or cannot be read.
pub struct Pods {
    client: Client,
}

impl Pods {
    pub fn new(client: Client) -> Self {
        Self { client }
    }

    /// The pods of this pod's namespace.
    pub fn api(&self, id: &ObjectRef) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &id.namespace)
    }

    pub async fn get(&self, id: &ObjectRef) -> kube::Result<Option<Pod>> {
        let response = Lenient::api(self.api(id)).get_opt(&id.name).await?;
        Ok(response.and_then(|pod| same_pod(pod, id)))
    }

    /// Writes to `pods/status`. It takes annotations as well as conditions, and other programs'
    /// admission rules for `pods` do not apply to it.
    pub async fn patch_status(
        &self,
        id: &ObjectRef,
        patch: &Patch<Value>,
    ) -> kube::Result<Option<Pod>> {
        let api = Lenient::api(self.api(id));
        match api
            .patch_status(&id.name, &PatchParams::default(), patch)
            .await
        {
            Ok(pod) => Ok(same_pod(pod, id)),
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Changes a pod's `resourceVersion` by updating an annotation, which makes `kube-scheduler` try
    /// the pod again.
    pub async fn bump_version(&self, id: &ObjectRef) -> kube::Result<Option<Pod>> {
        let patch = json!({"metadata": {"annotations": {TOUCHED: Timestamp::now()}}});
        self.patch_status(id, &Patch::Merge(patch)).await
    }

    /// Changes a pod's `resourceVersion` by any means, so that writes in flight for its old version
    /// fail. A pod that has no room for the annotation, or may not have it, gets a condition instead.
    pub async fn invalidate_writes(&self, id: &ObjectRef) -> kube::Result<Option<Pod>> {
        if let Ok(pod) = self.bump_version(id).await {
            return Ok(pod);
        }
        let condition = condition(&[], TOUCHED, true, "Touched", Timestamp::now().to_string());
        let patch = json!({"status": {"conditions": [condition]}});
        self.patch_status(id, &Patch::Strategic(patch)).await
    }

    /// Uses the Eviction API, which respects disruption budgets and the pod's grace period. The caller
    /// must first confirm that it still leads. A pod that has gone counts as evicted.
    pub async fn evict(&self, id: &ObjectRef, mode: Mode) -> kube::Result<()> {
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": id.name, "namespace": id.namespace},
            "deleteOptions": {"preconditions": {"uid": id.uid}},
        });
        let params = PostParams {
            dry_run: mode == Mode::DryRun,
            ..PostParams::default()
        };
        let api = self.api(id);
        match api
            .create_subresource("eviction", &id.name, &params, &eviction)
            .await
        {
            Ok(IgnoredAny) => Ok(()),
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// The same whatever the pod's disruption budget allows. Like an eviction, it first marks the
    /// pod as disrupted, which a Job's failure policy acts on.
    pub async fn delete(
        &self,
        id: &ObjectRef,
        reason: &str,
        message: &str,
        mode: Mode,
    ) -> kube::Result<()> {
        if mode == Mode::Real {
            let disrupted = condition(&[], "DisruptionTarget", true, reason, message.into());
            let patch = json!({"metadata": {"uid": id.uid}, "status": {"conditions": [disrupted]}});
            self.patch_status(id, &Patch::Strategic(patch)).await?;
        }
        let params = DeleteParams {
            dry_run: mode == Mode::DryRun,
            preconditions: Some(Preconditions {
                uid: Some(id.uid.clone()),
                resource_version: None,
            }),
            ..DeleteParams::default()
        };
        match Lenient::api(self.api(id)).delete(&id.name, &params).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
            result => result.map(drop),
        }
    }
}

fn same_pod(response: Lenient<Pod>, id: &ObjectRef) -> Option<Pod> {
    response
        .into_readable()
        .filter(|pod| ObjectRef::of(pod) == *id)
}
