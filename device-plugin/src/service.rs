//! The calls that the kubelet makes.

use std::{collections::HashSet, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};
use kube::ResourceExt;
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, sleep},
};
use tonic::{Request, Response, Status};
use tranche_api::names::SLICES;

use crate::{
    Kubelet, NotYet, Provider, Slices,
    admission::{Admission, identify},
    proto::{
        AllocateRequest, AllocateResponse, ContainerAllocateResponse,
        ContainerPreferredAllocationResponse, Device, DevicePluginOptions, Empty,
        ListAndWatchResponse, PodResources, PreStartContainerRequest, PreStartContainerResponse,
        PreferredAllocationRequest, PreferredAllocationResponse,
        device_plugin_server::DevicePlugin,
    },
};

/// How long to keep asking who is being admitted. A kubelet that has just started admits pods
/// before its ports are open.
const IDENTIFY_TIMEOUT: Duration = Duration::from_secs(10);
const IDENTIFY_RETRY_INTERVAL: Duration = Duration::from_millis(50);
/// How long a start is held before the kubelet is told why. It gives up at 30 s, and takes about 13 s
/// to ask again.
const PRE_START_TIMEOUT: Duration = Duration::from_secs(20);
const PRE_START_RETRY_INTERVAL: Duration = Duration::from_millis(500);

pub const OPTIONS: DevicePluginOptions = DevicePluginOptions {
    pre_start_required: true,
    get_preferred_allocation_available: true,
};

type Answer<T> = Result<Response<T>, Status>;

pub struct Service {
    pub kubelet: Kubelet,
    pub provider: Arc<dyn Provider>,
    pub slices: watch::Receiver<u64>,
    /// How many `ListAndWatch` streams the kubelet has open.
    pub watchers: watch::Sender<usize>,
    pub admission: Mutex<Option<Admission>>,
}

/// Counts as a watcher for as long as it lives.
struct WatcherGuard(watch::Sender<usize>);

impl Drop for WatcherGuard {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

#[tonic::async_trait]
impl DevicePlugin for Service {
    type ListAndWatchStream = stream::BoxStream<'static, Result<ListAndWatchResponse, Status>>;

    async fn get_device_plugin_options(&self, _: Request<Empty>) -> Answer<DevicePluginOptions> {
        Ok(Response::new(OPTIONS))
    }

    async fn list_and_watch(&self, _: Request<Empty>) -> Answer<Self::ListAndWatchStream> {
        let mut slices = self.slices.clone();
        slices.mark_changed();
        self.watchers.send_modify(|count| *count += 1);
        let watching = WatcherGuard(self.watchers.clone());
        let updates = stream::unfold((slices, watching), async |(mut slices, watching)| {
            slices.changed().await.ok()?;
            let count = *slices.borrow_and_update();
            Some((Ok(device_list(count)), (slices, watching)))
        });
        Ok(Response::new(updates.boxed()))
    }

    /// Slices are all alike. This call matters because it is the one in which the kubelet can
    /// safely be asked whom it is admitting.
    async fn get_preferred_allocation(
        &self,
        request: Request<PreferredAllocationRequest>,
    ) -> Answer<PreferredAllocationResponse> {
        let active = self.find_admission().await.map_err(refusal)?;
        // Other programs' questions can make the kubelet offer slices that are held.
        let devices = active
            .iter()
            .flat_map(|pod| &pod.containers)
            .flat_map(|container| &container.devices);
        let held: HashSet<_> = devices
            .filter(|devices| devices.resource_name == SLICES)
            .flat_map(|devices| &devices.device_ids)
            .collect();
        let containers = request
            .into_inner()
            .container_requests
            .into_iter()
            .map(|mut request| {
                let required: HashSet<_> = request.must_include_device_ids.iter().collect();
                request
                    .available_device_ids
                    .retain(|id| !required.contains(id));
                request
                    .available_device_ids
                    .sort_by_cached_key(|id| (held.contains(id), id.len(), id.clone()));
                let ids = request
                    .must_include_device_ids
                    .into_iter()
                    .chain(request.available_device_ids);
                ContainerPreferredAllocationResponse {
                    device_ids: ids
                        .take(request.allocation_size.try_into().unwrap_or(0))
                        .collect(),
                }
            });
        Ok(Response::new(PreferredAllocationResponse {
            container_responses: containers.collect(),
        }))
    }

    async fn allocate(&self, request: Request<AllocateRequest>) -> Answer<AllocateResponse> {
        let mut admission = self.admission.lock().await;
        let edits = request
            .get_ref()
            .container_requests
            .iter()
            .map(|container| self.assign(admission.as_mut(), &container.devices_ids));
        Ok(Response::new(AllocateResponse {
            container_responses: edits.collect::<Result<_>>().map_err(refusal)?,
        }))
    }

    async fn pre_start_container(
        &self,
        request: Request<PreStartContainerRequest>,
    ) -> Answer<PreStartContainerResponse> {
        let slices = slice_numbers(&request.get_ref().devices_ids).map_err(refusal)?;
        let deadline = Instant::now() + PRE_START_TIMEOUT;
        loop {
            match self.provider.prepare(&slices) {
                Ok(()) => return Ok(Response::new(PreStartContainerResponse {})),
                Err(error) if error.is::<NotYet>() && Instant::now() < deadline => {
                    sleep(PRE_START_RETRY_INTERVAL).await;
                }
                Err(error) => return Err(refusal(error)),
            }
        }
    }
}

impl Service {
    /// Notes the pod that is being admitted, and gives all that are active.
    async fn find_admission(&self) -> Result<Vec<PodResources>> {
        let mut current = self.admission.lock().await;
        let before = current.take().filter(|before| !before.remaining.is_empty());
        let deadline = Instant::now() + IDENTIFY_TIMEOUT;
        loop {
            let attempt = async {
                let (pods, active) =
                    tokio::try_join!(self.kubelet.pods(), self.kubelet.active_pods())?;
                let found = identify(&pods, &active, |uid, container| {
                    self.provider.has_assigned(uid, container)
                })?;
                anyhow::Ok((found, active))
            };
            match attempt.await {
                Ok((found, active)) => {
                    *current = before
                        .filter(|before| before.pod.uid() == found.pod.uid())
                        .or(Some(found));
                    return Ok(active);
                }
                Err(error) if Instant::now() >= deadline => return Err(error),
                Err(_) => sleep(IDENTIFY_RETRY_INTERVAL).await,
            }
        }
    }

    fn assign(
        &self,
        admission: Option<&mut Admission>,
        device_ids: &[String],
    ) -> Result<ContainerAllocateResponse> {
        let Admission { pod, remaining } =
            admission.context("no pod is known to be in admission")?;
        let (container, expected) = remaining
            .pop_front()
            .context("the pod has no container left to serve")?;
        let slices = slice_numbers(device_ids)?;
        ensure!(
            slices.len() as u64 == expected,
            "{container} asks for {expected} slices, not {}",
            slices.len()
        );
        self.provider.assign(pod, &container, &slices)
    }
}

fn device_list(slices: u64) -> ListAndWatchResponse {
    ListAndWatchResponse {
        devices: (0..slices)
            .map(|id| Device {
                id: id.to_string(),
                health: "Healthy".into(),
            })
            .collect(),
    }
}

fn slice_numbers(device_ids: &[String]) -> Result<Slices> {
    device_ids
        .iter()
        .map(|id| id.parse().with_context(|| format!("{id:?} is not a slice")))
        .collect()
}

fn refusal(error: anyhow::Error) -> Status {
    let message = format!("{error:#}");
    tracing::warn!(message, "refused the kubelet");
    Status::failed_precondition(message)
}

#[cfg(test)]
mod tests {
    use prost::Message;

    #[test]
    fn sixteen_cards_of_a_tebibyte_fit_the_kubelets_message_limit() {
        assert!(super::device_list(16 * 4096).encoded_len() < 4 << 20);
    }
}
