//! The leader's chores for node autoscalers: opening quota gates, and keeping stand-ins.
//!
//! A stand-in is a pod that never runs. It asks for what a stranded pod does, on a node that has no
//! shares yet, so an autoscaler makes one.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Container, NodeSelectorRequirement, Pod, Secret};
use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams, PostParams},
};
use serde_json::{Value, json};
use tokio::time::sleep;
use tranche_api::{
    condition,
    names::{QUOTA_GATE, SHARER},
};
use tranche_runtime::{EventType, Lenient, ObjectRef};

use super::term::{PARALLEL, RETRY, Term, now};
use tranche_scheduler::{INSTANCE_TYPE, Stranded};

const MOST_STAND_INS: usize = 100;
const COMPONENT: &str = "app.kubernetes.io/component";
const STAND_IN: &str = "tranche-stand-in";

impl Term {
    /// It runs whatever the settings are now, since pods keep the gates that they were given.
    pub async fn open_gates(&self) {
        let mut told = HashSet::new();
        loop {
            sleep(RETRY / 2).await;
            let gated: HashMap<ObjectRef, bool> = self
                .books
                .lock()
                .gated(now())
                .into_iter()
                .map(|(pod, passes)| (pod.clone(), passes))
                .collect();
            told.retain(|pod| gated.contains_key(pod));
            let passing = gated
                .iter()
                .filter(|(_, passes)| **passes)
                .map(|(pod, _)| pod);
            let open = stream::iter(passing).for_each_concurrent(PARALLEL, async |pod| {
                let gates = json!([{"name": QUOTA_GATE, "$patch": "delete"}]);
                let patch = Patch::Strategic(
                    json!({"metadata": {"uid": pod.uid}, "spec": {"schedulingGates": gates}}),
                );
                if let Err(error) = self
                    .pods(pod)
                    .patch(&pod.name, &PatchParams::default(), &patch)
                    .await
                {
                    tracing::warn!(pod.namespace, pod.name, %error, "cannot open a pod's gate");
                }
            });
            open.await;
            let untold = gated
                .iter()
                .filter(|(pod, passes)| !**passes && !told.contains(*pod));
            for pod in untold
                .take(PARALLEL)
                .map(|(pod, _)| pod.clone())
                .collect::<Vec<_>>()
            {
                let note = "the pod is held back until its quota has room (see kubectl get gpumemoryquotas)";
                self.events
                    .publish(&pod, EventType::Warning, "GpuMemoryQuotaFull", note)
                    .await;
                told.insert(pod);
            }
        }
    }

    pub async fn keep_stand_ins(&self) {
        // An earlier leader may have left some.
        let mut may_be_any = true;
        loop {
            let wanted = self
                .serves_autoscaler
                .then(|| self.books.lock().stranded(MOST_STAND_INS));
            let wanted = wanted.unwrap_or_default();
            if may_be_any || !wanted.is_empty() {
                let result = self.match_stand_ins(&wanted).await;
                may_be_any = result.is_err() || !wanted.is_empty();
                if let Err(error) = result {
                    tracing::warn!(error = format!("{error:#}"), "cannot keep the stand-ins");
                }
            }
            sleep(RETRY * 2).await;
        }
    }

    async fn match_stand_ins(&self, wanted: &[Stranded]) -> Result<()> {
        let pods = Api::<Pod>::default_namespaced(self.client.clone());
        // What it is for is in its name, so one that is out of date is replaced.
        let name = |it: &Stranded| format!("stand-in-{}-{}", it.pod.uid, it.useless_types.len());
        let mut missing: HashMap<_, _> = wanted.iter().map(|it| (name(it), it)).collect();
        for pod in pods
            .list(&ListParams::default().labels(&format!("{COMPONENT}={STAND_IN}")))
            .await?
        {
            let is_marked = pod
                .status
                .as_ref()
                .is_some_and(|status| status.conditions.is_some());
            if !is_marked || missing.remove(&pod.name_any()).is_none() {
                pods.delete(&pod.name_any(), &DeleteParams::default())
                    .await?;
            }
        }
        for (name, stranded) in missing {
            if let Err(error) = self.create_stand_in(&name, stranded).await {
                let (pod, error) = (&stranded.pod, format!("{error:#}"));
                tracing::warn!(
                    pod.namespace,
                    pod.name,
                    error,
                    "cannot make a pod's stand-in"
                );
            }
        }
        Ok(())
    }

    async fn create_stand_in(&self, name: &str, stranded: &Stranded) -> Result<()> {
        let pod = Lenient::api(self.pods(&stranded.pod))
            .get_opt(&stranded.pod.name)
            .await?;
        let Some(pod) = pod.and_then(Lenient::into_readable) else {
            return Ok(());
        };
        // The chart owns the Secret, so stand-ins go with the release.
        let secrets = Api::<Secret>::default_namespaced(self.client.clone());
        let owner = secrets.get_metadata(&self.lease).await?;
        let metadata = json!({
            "name": name,
            "labels": {COMPONENT: STAND_IN},
            "annotations": {"kubernetes.io/description": format!("Stands in for {}/{}", stranded.pod.namespace, stranded.pod.name)},
            "ownerReferences": [owner.owner_ref(&())],
        });
        let stand_in = json!({"metadata": metadata, "spec": stand_in(&pod, stranded)});
        let pods = Api::<Pod>::default_namespaced(self.client.clone());
        pods.create(&PostParams::default(), &serde_json::from_value(stand_in)?)
            .await?;
        let why = "it stands in for a pod that fits no card".into();
        let status = json!({"status": {"conditions": [condition(&[], "PodScheduled", false, "Unschedulable", why)]}});
        pods.patch_status(name, &PatchParams::default(), &Patch::Strategic(status))
            .await?;
        Ok(())
    }
}

/// Nothing of the pod is copied but what says where it could go.
fn stand_in(pod: &Pod, stranded: &Stranded) -> Value {
    let spec = pod.spec.clone().unwrap_or_default();
    let sized = |it: &Container| {
        let resources = it
            .resources
            .as_ref()
            .map(|all| json!({"requests": all.requests, "limits": all.limits}));
        json!({"name": it.name, "image": "never-run", "resources": resources, "restartPolicy": it.restart_policy.as_ref().filter(|it| *it == "Always")})
    };
    let required = spec.affinity.and_then(|it| {
        it.node_affinity?
            .required_during_scheduling_ignored_during_execution
    });
    let mut terms = required
        .map(|it| it.node_selector_terms)
        .unwrap_or_default();
    if !stranded.useless_types.is_empty() {
        terms.resize(terms.len().max(1), Default::default());
        for term in &mut terms {
            term.match_expressions
                .get_or_insert_default()
                .push(NodeSelectorRequirement {
                    key: INSTANCE_TYPE.into(),
                    operator: "NotIn".into(),
                    values: Some(stranded.useless_types.iter().cloned().collect()),
                });
        }
    }
    let on_its_nodes =
        json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
    let sharers = json!({"labelSelector": {"matchLabels": {SHARER: "true"}}, "namespaceSelector": {}, "topologyKey": "kubernetes.io/hostname"});
    json!({
        // There is no such scheduler.
        "schedulerName": STAND_IN,
        "automountServiceAccountToken": false,
        "containers": spec.containers.iter().map(sized).collect::<Vec<_>>(),
        "initContainers": spec.init_containers.iter().flatten().map(sized).collect::<Vec<_>>(),
        "nodeSelector": spec.node_selector,
        "tolerations": spec.tolerations,
        "affinity": {
            "nodeAffinity": Some(on_its_nodes).filter(|_| !terms.is_empty()),
            "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [sharers]},
        },
    })
}
