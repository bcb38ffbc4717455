//! The calls that the kubelet makes.

use std::{collections::HashSet, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};
use kube::ResourceExt;
use tokio::{
    sync::{Mutex, watch},
    task::spawn_blocking,
    time::{Instant, sleep},
};
use tonic::{Request, Response, Status};
use tranche_api::names::SLICES;

use crate::{
    admission::{Admission, identify},
    kubelet::Kubelet,
    proto::{
        AllocateRequest, AllocateResponse, ContainerAllocateResponse,
        ContainerPreferredAllocationRequest, ContainerPreferredAllocationResponse, Device,
        DevicePluginOptions, Empty, ListAndWatchResponse, PodResources, PreStartContainerRequest,
        PreStartContainerResponse, PreferredAllocationRequest, PreferredAllocationResponse,
        device_plugin_server::DevicePlugin,
    },
    provider::{Provider, Retryable, Slices},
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

type RpcResult<T> = Result<Response<T>, Status>;

pub struct Service {
    kubelet: Kubelet,
    provider: Arc<dyn Provider>,
    slices: watch::Receiver<u64>,
    /// How many `ListAndWatch` streams the kubelet has open.
    watchers: watch::Sender<usize>,
    admission: Mutex<Option<Admission>>,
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

    async fn get_device_plugin_options(&self, _: Request<Empty>) -> RpcResult<DevicePluginOptions> {
        Ok(Response::new(OPTIONS))
    }

    async fn list_and_watch(&self, _: Request<Empty>) -> RpcResult<Self::ListAndWatchStream> {
        let mut slices = self.slices.clone();
        slices.mark_changed();
        self.watchers.send_modify(|count| *count += 1);
        let watcher = WatcherGuard(self.watchers.clone());
        let updates = stream::unfold((slices, watcher), async |(mut slices, watcher)| {
            slices.changed().await.ok()?;
            let count = *slices.borrow_and_update();
            Some((Ok(device_list(count)), (slices, watcher)))
        });
        Ok(Response::new(updates.boxed()))
    }

    /// Slices are all alike. This call matters because it is the one in which the kubelet can
    /// safely be asked whom it is admitting.
    async fn get_preferred_allocation(
        &self,
        request: Request<PreferredAllocationRequest>,
    ) -> RpcResult<PreferredAllocationResponse> {
        let active = self.find_admission().await.map_err(to_status)?;
        // Other programs' questions can make the kubelet offer slices that are held.
        let held: HashSet<_> = active
            .iter()
            .flat_map(|pod| &pod.containers)
            .flat_map(|container| &container.devices)
            .filter(|devices| devices.resource_name == SLICES)
            .flat_map(|devices| &devices.device_ids)
            .collect();
        let requests = request.into_inner().container_requests.into_iter();
        Ok(Response::new(PreferredAllocationResponse {
            container_responses: requests.map(|request| prefer(request, &held)).collect(),
        }))
    }

    async fn allocate(&self, request: Request<AllocateRequest>) -> RpcResult<AllocateResponse> {
        let mut admission = self.admission.lock().await;
        let mut container_responses = Vec::new();
        for container in request.into_inner().container_requests {
            let response = self.allocate_next(admission.as_mut(), &container.devices_ids);
            container_responses.push(response.await.map_err(to_status)?);
        }
        Ok(Response::new(AllocateResponse {
            container_responses,
        }))
    }

    async fn pre_start_container(
        &self,
        request: Request<PreStartContainerRequest>,
    ) -> RpcResult<PreStartContainerResponse> {
        let slices = slice_numbers(&request.get_ref().devices_ids).map_err(to_status)?;
        let deadline = Instant::now() + PRE_START_TIMEOUT;
        loop {
            match self.pre_start(slices.clone()).await {
                Ok(()) => return Ok(Response::new(PreStartContainerResponse {})),
                Err(error) if error.is::<Retryable>() && Instant::now() < deadline => {
                    sleep(PRE_START_RETRY_INTERVAL).await;
                }
                Err(error) => return Err(to_status(error)),
            }
        }
    }
}

impl Service {
    pub fn new(
        kubelet: Kubelet,
        provider: Arc<dyn Provider>,
        slices: watch::Receiver<u64>,
    ) -> Self {
        Self {
            kubelet,
            provider,
            slices,
            watchers: watch::Sender::new(0),
            admission: Mutex::new(None),
        }
    }

    /// How many `ListAndWatch` streams the kubelet has open.
    pub fn watchers(&self) -> watch::Receiver<usize> {
        self.watchers.subscribe()
    }

    /// Notes the pod that is being admitted, and returns all that are active.
    async fn find_admission(&self) -> Result<Vec<PodResources>> {
        let mut current = self.admission.lock().await;
        let unfinished = current.take().filter(|last| !last.remaining.is_empty());
        let deadline = Instant::now() + IDENTIFY_TIMEOUT;
        loop {
            match self.ask_kubelet().await {
                Ok((found, active)) => {
                    *current = match unfinished {
                        Some(last) if last.pod.uid() == found.pod.uid() => Some(last),
                        _ => Some(found),
                    };
                    return Ok(active);
                }
                Err(error) if Instant::now() >= deadline => return Err(error),
                Err(_) => sleep(IDENTIFY_RETRY_INTERVAL).await,
            }
        }
    }

    async fn ask_kubelet(&self) -> Result<(Admission, Vec<PodResources>)> {
        let (pods, active) = tokio::try_join!(self.kubelet.pods(), self.kubelet.active_pods())?;
        let admission = identify(&pods, &active, |uid, container| {
            self.provider.is_allocated(uid, container)
        })?;
        Ok((admission, active))
    }

    /// Allocates these devices to the next container of the pod that is being admitted.
    async fn allocate_next(
        &self,
        admission: Option<&mut Admission>,
        device_ids: &[String],
    ) -> Result<ContainerAllocateResponse> {
        let admission =
            admission.context("the plugin does not know which pod the kubelet is admitting")?;
        let request = admission
            .remaining
            .pop_front()
            .context("every container of the pod has been allocated its slices already")?;
        let slices = slice_numbers(device_ids)?;
        ensure!(
            slices.len() as u64 == request.count,
            "container {} asks for {} slices, but the kubelet has given it {}",
            request.container,
            request.count,
            slices.len()
        );
        let provider = self.provider.clone();
        let pod = admission.pod.clone();
        spawn_blocking(move || provider.allocate(&pod, &request.container, &slices)).await?
    }

    async fn pre_start(&self, slices: Slices) -> Result<()> {
        let provider = self.provider.clone();
        spawn_blocking(move || provider.pre_start(&slices)).await?
    }
}

/// Takes the required slices, and then the lowest numbers among those that no container holds.
fn prefer(
    request: ContainerPreferredAllocationRequest,
    held: &HashSet<&String>,
) -> ContainerPreferredAllocationResponse {
    let mut device_ids = request.must_include_device_ids;
    let required: HashSet<_> = device_ids.iter().collect();
    let mut available = request.available_device_ids;
    available.retain(|id| !required.contains(id));
    available.sort_by_cached_key(|id| (held.contains(id), id.len(), id.clone()));
    device_ids.extend(available);
    device_ids.truncate(request.allocation_size.try_into().unwrap_or(0));
    ContainerPreferredAllocationResponse { device_ids }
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
        .map(|id| {
            id.parse()
                .with_context(|| format!("the device ID {id:?} is not a slice's number"))
        })
        .collect()
}

fn to_status(error: anyhow::Error) -> Status {
    let message = format!("{error:#}");
    tracing::warn!(message, "refused a request from the kubelet");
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
