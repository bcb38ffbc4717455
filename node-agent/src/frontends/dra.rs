//! The front end for Dynamic Resource Allocation (DRA). Each container with a share has a claim.
//!
//! The kubelet has a pod's claims prepared before it starts the pod's sandbox, and again after a
//! reboot. It restarts a container without asking.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::{FutureExt, future::BoxFuture};
use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, Patch, PatchParams},
};
use serde_json::json;
use tokio::{sync::watch, time::sleep};
use tranche_api::{delivery::containers_by_claim, names::TOUCHED};
use tranche_device_plugin::{ClaimProvider, DraRegistration, serve_dra};
use tranche_runtime::ObjectRef;

use crate::{
    allocations::{ContainerKey, DeliveredEdits, Manager, MemoryStillHeld, PlacedPod, Slices},
    blocking::unblock,
    edits::{ContainerDevice, ContainerEdits, sets_variable},
};

/// How long a call waits for what is about to change. The kubelet allows 45 s.
const PREPARE_TIMEOUT: Duration = Duration::from_secs(20);
const PREPARE_RETRY_INTERVAL: Duration = Duration::from_millis(100);
const SERVE_RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// How long a pod's claims go unprepared before the kubelet is first reminded. The time then doubles.
const FIRST_REMINDER: Duration = Duration::from_secs(2);
/// After the last, the kubelet's own attempts are as frequent.
const MAX_REMINDERS: u32 = 5;
const REMINDER_CHECK_INTERVAL: Duration = Duration::from_millis(500);

pub struct DraDriver {
    client: Client,
    manager: OnceLock<Arc<Manager>>,
    registration: watch::Sender<DraRegistration>,
}

impl DraDriver {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            manager: OnceLock::new(),
            registration: watch::Sender::new(Err("it has yet to call; if its --root-dir is not /var/lib/kubelet, set node.kubeletDir".into())),
        }
    }

    pub fn registration(&self) -> watch::Receiver<DraRegistration> {
        self.registration.subscribe()
    }

    /// Until this is called, no claim is prepared.
    pub fn set_manager(&self, manager: Arc<Manager>) {
        self.manager.get_or_init(|| manager);
    }

    /// Answers the kubelet. That is needed with no manager too, because a pod with claims cannot be
    /// deleted without an answer.
    pub async fn serve(self: &Arc<Self>) -> Infallible {
        let serve = async {
            loop {
                let Err(error) = serve_dra(self.clone(), self.registration.clone()).await;
                drop(self.registration.send_replace(Err(format!("{error:#}"))));
                sleep(SERVE_RETRY_INTERVAL).await;
            }
        };
        tokio::select! {
            never = serve => never,
            never = self.remind_kubelet() => never,
        }
    }

    async fn prepare_claim(&self, namespace: &str, claim: &str) -> Result<Vec<String>> {
        let deadline = Instant::now() + PREPARE_TIMEOUT;
        let (manager, id) = loop {
            match self.find_pod(namespace, claim) {
                Err(_) if Instant::now() < deadline => sleep(PREPARE_RETRY_INTERVAL).await,
                found => break found?,
            }
        };
        let by_name = ListParams::default().fields(&format!("metadata.name={}", id.name));
        let pods = self.pods(&id).list(&by_name).await?;
        let pod = pods.into_iter().find(|pod| ObjectRef::of(pod) == id);
        let pod = pod.context("the claim's pod has been deleted")?;
        let container = containers_by_claim(&pod).remove(claim);
        let container = container.context("the pod no longer has this claim")?;

        let device = ContainerDevice::new(&id.uid, &container);
        let key = Arc::new(ContainerKey {
            pod_uid: id.uid,
            container: container.clone(),
        });
        let allocator = manager.clone();
        let edits = unblock(move || {
            let mut edits = allocator.allocate(&pod, &container, &Slices::new());
            // The pod's own values must win, as they do over a device plugin's.
            let is_unset = |name: &String, _: &mut String| !sets_variable(&pod, &container, name);
            edits.env.retain(is_unset);
            edits
        })
        .await;
        loop {
            let (manager, key) = (manager.clone(), key.clone());
            match unblock(move || manager.prepare(&key)).await {
                Err(error) if error.is::<MemoryStillHeld>() && Instant::now() < deadline => {
                    sleep(PREPARE_RETRY_INTERVAL).await;
                }
                prepared => break prepared?,
            }
        }
        unblock(move || device.write(edits)).await
    }

    /// The agent may be starting, and its watch may be behind the kubelet's.
    fn find_pod(&self, namespace: &str, claim: &str) -> Result<(Arc<Manager>, ObjectRef)> {
        let manager = self.manager.get();
        let manager =
            manager.context("the node shares no GPU for now; see kubectl get gpunodes")?;
        let snapshot = manager.snapshot();
        let mut pods = snapshot.placements.values();
        let pod = pods.find(|pod| pod.id.namespace == namespace && pod.claims.contains_key(claim));
        let pod = pod.context(
            "the claim is not one that Tranche added for a container with a share; \
             ask for GPU memory with the annotation tranche.dev/gpu-memory",
        )?;
        Ok((manager.clone(), pod.id.clone()))
    }

    /// After a failed call, as while the agent was away, the kubelet waits for over a minute. It
    /// tries again at once if the pod is annotated.
    async fn remind_kubelet(&self) -> Infallible {
        // When each pod was first seen waiting, and how many reminders it has had.
        let mut waiting = HashMap::<ObjectRef, (Instant, u32)>::new();
        loop {
            sleep(REMINDER_CHECK_INTERVAL).await;
            let is_registered = self.registration.borrow().is_ok();
            let Some(manager) = self.manager.get().filter(|_| is_registered) else {
                continue;
            };
            let snapshot = manager.snapshot();
            let pods = snapshot.placements.values();
            waiting = pods
                .filter(|pod| awaits_preparation(pod))
                .map(|pod| {
                    let known = waiting.get(&pod.id).copied();
                    (pod.id.clone(), known.unwrap_or((Instant::now(), 0)))
                })
                .collect();
            for (pod, (since, count)) in &mut waiting {
                if *count < MAX_REMINDERS && since.elapsed() >= FIRST_REMINDER * (1 << *count) {
                    *count += 1;
                    self.touch(pod).await;
                }
            }
        }
    }

    async fn touch(&self, pod: &ObjectRef) {
        let patch =
            json!({"metadata": {"uid": pod.uid, "annotations": {TOUCHED: Timestamp::now()}}});
        let (params, patch) = (PatchParams::default(), Patch::Merge(patch));
        if let Err(error) = self
            .pods(pod)
            .patch_status(&pod.name, &params, &patch)
            .await
        {
            tracing::warn!(pod.namespace, pod.name, %error, "cannot annotate a pod that waits to start");
        }
    }

    fn pods(&self, pod: &ObjectRef) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &pod.namespace)
    }
}

impl ClaimProvider for DraDriver {
    fn prepare<'a>(
        &'a self,
        namespace: &'a str,
        claim: &'a str,
    ) -> BoxFuture<'a, Result<Vec<String>>> {
        self.prepare_claim(namespace, claim).boxed()
    }
}

fn awaits_preparation(pod: &PlacedPod) -> bool {
    let is_prepared = |container: &String| ContainerDevice::new(&pod.id.uid, container).exists();
    !pod.is_terminating && !pod.claims.values().all(is_prepared)
}

/// What the containers of a pod with claims have been given, as far as their CDI devices show.
pub fn read_delivered(pod: &Pod) -> Vec<DeliveredEdits> {
    let uid = pod.uid().unwrap_or_default();
    let read = |container: String| {
        let edits = ContainerEdits {
            mounts: ContainerDevice::new(&uid, &container).read_mounts()?,
            ..ContainerEdits::default()
        };
        Some(DeliveredEdits {
            container,
            slices: Slices::new(),
            edits,
        })
    };
    let containers = containers_by_claim(pod).into_values();
    containers.filter_map(read).collect()
}
