//! What the leader does without being asked: waking pods, resizing them, tainting and clearing nodes, and
//! reporting on quotas.

use std::{collections::HashMap, time::Duration};

use anyhow::Result;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::time::sleep;
use tranche_api::{
    GpuMemoryQuota, condition,
    names::{PLACEMENT, RESIZED},
};
use tranche_runtime::{EventType, Lenient};

use super::term::{PARALLEL, RETRY, TICK, Term, now};
use tranche_scheduler::{Amendment, Time, WakeFailure};

/// How long the books are locked for one look at the waiting pods.
const EFFORT: Duration = Duration::from_millis(20);
/// The least time between writes of a quota's status, unless its spec has changed.
const STATUS_PERIOD: Time = 5;

impl Term {
    pub async fn do_chores(&self) {
        tokio::join!(
            self.wake_pods(),
            self.resize_pods(),
            self.taint_nodes(),
            self.move_pods(),
            self.report_quotas(),
            self.open_gates(),
            self.keep_stand_ins()
        );
    }

    /// The scheduler cannot know that a card or a quota has room again.
    async fn wake_pods(&self) {
        loop {
            sleep(TICK * 2).await;
            let due = self.books.lock().due_to_wake(PARALLEL, EFFORT, now());
            let wake = stream::iter(due).for_each_concurrent(None, async |pod| {
                if let Err(error) = self.touch(&pod).await {
                    tracing::warn!(pod.namespace, pod.name, %error, "cannot wake a pod");
                    let failure = match error {
                        kube::Error::Api(status) if [400, 403, 413, 422].contains(&status.code) => {
                            WakeFailure::Refused
                        }
                        _ => WakeFailure::Passing,
                    };
                    self.books.lock().wake_failed(&pod.uid, failure, now());
                }
            });
            wake.await;
        }
    }

    async fn resize_pods(&self) {
        loop {
            sleep(TICK).await;
            let due = self.books.lock().amendments(now());
            let write = stream::iter(due).for_each_concurrent(PARALLEL, async |amendment| {
                if let Err(error) = self.amend(&amendment).await {
                    let pod = amendment.pod;
                    tracing::warn!(pod.namespace, pod.name, %error, "cannot resize a pod");
                }
            });
            write.await;
        }
    }

    /// Through `pods/status`, which takes an annotation and a condition in one write.
    async fn amend(&self, amendment: &Amendment) -> Result<()> {
        let Amendment {
            pod,
            version,
            seen,
            placement,
            news,
        } = amendment;
        self.confirm(*seen).await?;
        let mut patch = json!({"metadata": {"resourceVersion": version}});
        if let Some(placement) = placement {
            patch["metadata"]["annotations"][PLACEMENT] = placement.to_annotation().into();
        }
        if let Some(news) = news {
            let condition = condition(
                &[],
                RESIZED,
                news.is_granted,
                news.reason,
                news.message.clone(),
            );
            patch["status"]["conditions"] = json!([condition]);
        }
        let (pods, params) = (Lenient::api(self.pods(pod)), PatchParams::default());
        match pods
            .patch_status(&pod.name, &params, &Patch::Strategic(patch))
            .await
        {
            // The watch will bring what has become of the pod.
            Err(kube::Error::Api(status)) if [404, 409].contains(&status.code) => return Ok(()),
            result => drop(result?),
        }
        if let Some(news) = news.as_ref().filter(|news| news.needs_event) {
            let reason = if news.is_granted {
                "GpuMemoryResized"
            } else {
                "GpuMemoryResizePending"
            };
            let type_ = if news.is_granted {
                EventType::Normal
            } else {
                EventType::Warning
            };
            self.events.publish(pod, type_, reason, &news.message).await;
        }
        Ok(())
    }

    async fn taint_nodes(&self) {
        loop {
            sleep(RETRY / 2).await;
            let stale = self.books.lock().stale_taints();
            for (node, key, is_wanted) in stale {
                match self.taint(&node, key, is_wanted).await {
                    Ok(()) => tracing::info!(node, key, is_wanted, "changed a taint"),
                    Err(error) => tracing::warn!(node, key, %error, "cannot change a taint"),
                }
            }
        }
    }

    async fn taint(&self, name: &str, key: &str, is_wanted: bool) -> kube::Result<()> {
        let nodes = Lenient::api(Api::<Node>::all(self.client.clone()));
        let Some(node) = nodes.get(name).await?.into_readable() else {
            return Ok(());
        };
        let mut taints = node.spec.and_then(|spec| spec.taints).unwrap_or_default();
        taints.retain(|taint| taint.key != key);
        taints.extend(is_wanted.then(|| Taint {
            key: key.into(),
            effect: "NoSchedule".into(),
            ..Taint::default()
        }));
        let patch = json!({"metadata": {"resourceVersion": node.metadata.resource_version}, "spec": {"taints": taints}});
        nodes
            .patch(name, &PatchParams::default(), &Patch::Merge(patch))
            .await
            .map(drop)
    }

    async fn report_quotas(&self) {
        let mut written = HashMap::new();
        loop {
            sleep(RETRY).await;
            let mut stale = self.books.lock().stale_quotas();
            written.retain(|_, at| now() - *at < STATUS_PERIOD);
            stale.retain(|(quota, status)| {
                let key = (quota.uid.clone(), status.observed_generation);
                !written.contains_key(&key) && written.insert(key, now()).is_none()
            });
            let write = stream::iter(stale).for_each_concurrent(4, async |(quota, status)| {
                let quotas = Api::<GpuMemoryQuota>::namespaced(self.client.clone(), &quota.namespace);
                // The limit is named even if there is none, so that an old one goes.
                let mut patch = json!({"status": status});
                patch["status"]["limit"] = json!(status.limit);
                match quotas.patch_status(&quota.name, &PatchParams::default(), &Patch::Merge(patch)).await {
                    Err(kube::Error::Api(status)) if status.code == 404 => {}
                    Err(error) => tracing::warn!(quota.namespace, quota.name, %error, "cannot write a quota's status"),
                    Ok(_) => {}
                }
            });
            write.await;
        }
    }
}
