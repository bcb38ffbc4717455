//! Questions to the kubelet of this node.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::{Client, Config, ResourceExt};
use tonic::transport::{Channel, Endpoint};
use tranche_api::{containers, has_ended, names::SLICES};

use crate::{
    partial_pod,
    proto::{
        AllocatableResourcesRequest, ContainerDevices, GetPodResourcesRequest,
        ListPodResourcesRequest, PodResources,
        pod_resources_lister_client::PodResourcesListerClient,
    },
};

/// The whole node waits while a pod is identified.
const TIMEOUT: Duration = Duration::from_secs(3);
const POD_RESOURCES: &str = "pod-resources/kubelet.sock";
const MAX_ANSWER: usize = 64 << 20;

/// The kubelet's HTTPS port and its pod resources socket.
#[derive(Clone)]
pub struct Kubelet {
    client: Client,
    pod_resources: PathBuf,
    /// Where it keeps a folder for each pod.
    pub pods_folder: PathBuf,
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
            pod_resources: root.join(POD_RESOURCES),
            pods_folder: root.join("pods"),
        })
    }

    /// Whether a kubelet with this folder is running.
    pub fn is_at(root: &Path) -> bool {
        std::os::unix::net::UnixStream::connect(root.join(POD_RESOURCES)).is_ok()
    }

    /// The pods that have reached the kubelet, whether it has admitted them or not. Each has only
    /// its names, phase, resources and mounts, whether it names its own cards, and our annotations
    /// and condition.
    pub async fn pods(&self) -> Result<Vec<Pod>> {
        let request = self
            .client
            .request::<partial_pod::List>(http::Request::get("/pods").body(Vec::new())?);
        let pods = async { anyhow::Ok(tokio::time::timeout(TIMEOUT, request).await??.items) };
        let pods = pods.await.context("cannot read the kubelet's /pods")?;
        Ok(pods.into_iter().flatten().map(Pod::from).collect())
    }

    /// The pods that are admitted or being admitted, and the devices that they hold.
    ///
    /// Never ask during `Allocate`: the kubelet may then hand out the same devices twice.
    pub(crate) async fn active_pods(&self) -> Result<Vec<PodResources>> {
        let list = async {
            anyhow::Ok(
                self.lister()
                    .await?
                    .list(ListPodResourcesRequest {})
                    .await?
                    .into_inner()
                    .pod_resources,
            )
        };
        list.await
            .with_context(|| format!("cannot list pods at {}", self.pod_resources.display()))
    }

    /// The healthy devices that other plugins advertise.
    pub async fn advertised_by_others(&self) -> Result<Vec<ContainerDevices>> {
        let all = self
            .lister()
            .await?
            .get_allocatable_resources(AllocatableResourcesRequest {})
            .await?;
        Ok(all
            .into_inner()
            .devices
            .into_iter()
            .filter(|devices| devices.resource_name != SLICES)
            .collect())
    }

    /// The devices of other plugins that pods hold. A plugin that has gone leaves them with their pods.
    pub async fn held_from_others(&self) -> Result<Vec<ContainerDevices>> {
        let is_foreign = |resource: &String| resource.contains('/') && resource != SLICES;
        let asks = |pod: &Pod| {
            let all = pod.spec.iter().flat_map(containers::all);
            !has_ended(pod)
                && all
                    .flat_map(containers::resources)
                    .any(|(name, _)| is_foreign(name))
        };
        let mut lister = self.lister().await?;
        let mut held = Vec::new();
        // Pod by pod, because a list can disturb an admission.
        for pod in self.pods().await?.into_iter().filter(asks) {
            let request = GetPodResourcesRequest {
                pod_name: pod.name_any(),
                pod_namespace: pod.namespace().unwrap_or_default(),
            };
            // It fails for a pod that has not been admitted, which holds nothing.
            let found = lister
                .get(request)
                .await
                .ok()
                .and_then(|response| response.into_inner().pod_resources);
            held.extend(
                found
                    .into_iter()
                    .flat_map(|pod| pod.containers)
                    .flat_map(|container| container.devices),
            );
        }
        held.retain(|devices| is_foreign(&devices.resource_name));
        Ok(held)
    }

    /// The devices that one pod's containers hold. It fails for a pod that has not been admitted.
    pub async fn devices_of(&self, namespace: &str, name: &str) -> Result<Vec<ContainerDevices>> {
        let wanted = GetPodResourcesRequest {
            pod_name: name.into(),
            pod_namespace: namespace.into(),
        };
        let found = self
            .lister()
            .await?
            .get(wanted)
            .await?
            .into_inner()
            .pod_resources;
        let containers = found.into_iter().flat_map(|pod| pod.containers);
        Ok(containers.flat_map(|container| container.devices).collect())
    }

    async fn lister(&self) -> Result<PodResourcesListerClient<Channel>> {
        let lister = PodResourcesListerClient::new(connect(&self.pod_resources).await?);
        Ok(lister.max_decoding_message_size(MAX_ANSWER))
    }

    /// Makes sure that pods could be identified.
    pub async fn check(&self) -> Result<()> {
        self.pods().await?;
        anyhow::ensure!(
            self.pod_resources.exists(),
            "{} does not exist",
            self.pod_resources.display()
        );
        Ok(())
    }
}

pub(crate) async fn connect(socket: &Path) -> Result<Channel> {
    Ok(Endpoint::try_from(format!("unix://{}", socket.display()))?
        .timeout(TIMEOUT)
        .connect()
        .await?)
}
