//! Questions to the kubelet of this node.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::{Client, Config, ResourceExt};
use tokio::time::timeout;
use tonic::transport::{Channel, Endpoint};
use tranche_api::{
    containers, has_ended,
    names::{SLICE_RESOURCES, SLICES},
};

use crate::{
    partial_pod,
    proto::{
        AllocatableResourcesRequest, ContainerDevices, GetPodResourcesRequest,
        ListPodResourcesRequest, PodResources,
        pod_resources_lister_client::PodResourcesListerClient,
    },
};

/// The whole node waits while a pod is identified.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);
const POD_RESOURCES_SOCKET: &str = "pod-resources/kubelet.sock";
const MAX_RESPONSE_BYTES: usize = 64 << 20;

/// Some devices of one resource, which a container holds or a plugin advertises.
#[derive(Clone, Debug)]
pub struct Devices {
    /// Such as `nvidia.com/gpu`.
    pub resource_name: String,
    /// As the plugin names them.
    pub device_ids: Vec<String>,
}

impl From<ContainerDevices> for Devices {
    fn from(devices: ContainerDevices) -> Self {
        Self {
            resource_name: devices.resource_name,
            device_ids: devices.device_ids,
        }
    }
}

/// The kubelet's HTTPS port and its pod resources socket.
#[derive(Clone)]
pub struct Kubelet {
    client: Client,
    pod_resources: PathBuf,
    pods_folder: PathBuf,
}

impl Kubelet {
    /// Reaches the kubelet at `address` with the credentials of `config`. `root` is its folder.
    pub fn new(mut config: Config, address: SocketAddr, root: &Path) -> Result<Self> {
        config.cluster_url = format!("https://{address}").parse()?;
        // Most kubelets sign their own certificates. The connection does not leave the node.
        config.accept_invalid_certs = true;
        config.proxy_url = None;
        Ok(Self {
            client: config.try_into()?,
            pod_resources: root.join(POD_RESOURCES_SOCKET),
            pods_folder: root.join("pods"),
        })
    }

    /// Where it keeps a folder for each pod.
    pub fn pods_folder(&self) -> &Path {
        &self.pods_folder
    }

    /// Whether a kubelet with this folder is running.
    pub fn is_at(root: &Path) -> bool {
        std::os::unix::net::UnixStream::connect(root.join(POD_RESOURCES_SOCKET)).is_ok()
    }

    /// The pods that have reached the kubelet, whether it has admitted them or not. Each has only
    /// its names, phase, resources and mounts, whether it names its own cards, and our annotations
    /// and conditions.
    pub async fn pods(&self) -> Result<Vec<Pod>> {
        let request = http::Request::get("/pods").body(Vec::new())?;
        let response = self.client.request::<partial_pod::PartialPodList>(request);
        let list = async { anyhow::Ok(timeout(REQUEST_TIMEOUT, response).await??) }
            .await
            .context("cannot read the kubelet's list of pods at /pods")?;
        let pods = list.items.unwrap_or_default();
        Ok(pods.into_iter().map(Pod::from).collect())
    }

    /// The pods that are admitted or being admitted, and the devices that they hold.
    ///
    /// Never ask during `Allocate`: the kubelet may then hand out the same devices twice.
    pub(crate) async fn active_pods(&self) -> Result<Vec<PodResources>> {
        let list = async {
            let mut lister = self.lister().await?;
            let response = lister.list(ListPodResourcesRequest {}).await?;
            anyhow::Ok(response.into_inner().pod_resources)
        };
        list.await
            .with_context(|| format!("cannot list pods at {}", self.pod_resources.display()))
    }

    /// The healthy devices that other plugins advertise.
    pub async fn advertised_by_others(&self) -> Result<Vec<Devices>> {
        let mut lister = self.lister().await?;
        let response = lister
            .get_allocatable_resources(AllocatableResourcesRequest {})
            .await?;
        let advertised = response.into_inner().devices.into_iter();
        Ok(advertised
            .filter(|devices| devices.resource_name != SLICES)
            .map(Devices::from)
            .collect())
    }

    /// The devices of other plugins that pods hold. A plugin that has gone leaves them with their
    /// pods.
    pub async fn held_from_others(&self) -> Result<Vec<Devices>> {
        let mut lister = self.lister().await?;
        let mut held = Vec::new();
        // Pod by pod, because a list can disturb an admission.
        for pod in self.pods().await? {
            if has_ended(&pod) || !asks_other_plugins(&pod) {
                continue;
            }
            let namespace = pod.namespace().unwrap_or_default();
            // It fails for a pod that has not been admitted, which holds nothing.
            if let Ok(devices) = get_devices(&mut lister, &namespace, &pod.name_any()).await {
                held.extend(devices);
            }
        }
        held.retain(|devices| is_of_another_plugin(&devices.resource_name));
        Ok(held)
    }

    /// The devices that a pod's containers hold, if it asks any other plugin for some. It fails for
    /// such a pod that has not been admitted.
    pub async fn devices_of(&self, pod: &Pod) -> Result<Vec<Devices>> {
        if !asks_other_plugins(pod) {
            return Ok(Vec::new());
        }
        let namespace = pod.namespace().unwrap_or_default();
        get_devices(&mut self.lister().await?, &namespace, &pod.name_any()).await
    }

    /// Makes sure that pods could be identified.
    pub async fn check(&self) -> Result<()> {
        self.pods().await?;
        ensure!(
            self.pod_resources.exists(),
            "the kubelet's socket {} does not exist; set node.kubeletDir to its --root-dir",
            self.pod_resources.display()
        );
        Ok(())
    }

    async fn lister(&self) -> Result<PodResourcesListerClient<Channel>> {
        let lister = PodResourcesListerClient::new(connect(&self.pod_resources).await?);
        Ok(lister.max_decoding_message_size(MAX_RESPONSE_BYTES))
    }
}

/// Only an extended resource, whose name has a slash, can come from a device plugin.
fn is_of_another_plugin(resource: &str) -> bool {
    resource.contains('/') && !SLICE_RESOURCES.contains(&resource)
}

fn asks_other_plugins(pod: &Pod) -> bool {
    pod.spec.as_ref().is_some_and(|spec| {
        containers::all(spec)
            .flat_map(containers::resources)
            .any(|(resource, _)| is_of_another_plugin(resource))
    })
}

async fn get_devices(
    lister: &mut PodResourcesListerClient<Channel>,
    namespace: &str,
    name: &str,
) -> Result<Vec<Devices>> {
    let request = GetPodResourcesRequest {
        pod_name: name.into(),
        pod_namespace: namespace.into(),
    };
    let response = lister.get(request).await?.into_inner();
    let containers = response.pod_resources.unwrap_or_default().containers;
    Ok(containers
        .into_iter()
        .flat_map(|container| container.devices)
        .map(Devices::from)
        .collect())
}

pub(crate) async fn connect(socket: &Path) -> Result<Channel> {
    Ok(Endpoint::try_from(format!("unix://{}", socket.display()))?
        .timeout(REQUEST_TIMEOUT)
        .connect()
        .await?)
}
