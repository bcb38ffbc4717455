//! Questions to the kubelet of this node.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::{Client, Config, core::ObjectList};
use tonic::transport::{Channel, Endpoint};

use crate::proto::{ActivePod, Everything, pod_resources_lister_client::PodResourcesListerClient};

/// The whole node waits while a pod is identified.
const TIMEOUT: Duration = Duration::from_secs(3);
const MAX_ANSWER: usize = 64 << 20;

/// The kubelet's HTTPS port and its pod resources socket.
#[derive(Clone)]
pub struct Kubelet {
    client: Client,
    pod_resources: PathBuf,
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
            pod_resources: root.join("pod-resources/kubelet.sock"),
        })
    }

    /// The pods that have reached the kubelet, whether it has admitted them or not.
    pub async fn pods(&self) -> Result<Vec<Pod>> {
        let request =
            self.client.request::<ObjectList<Pod>>(http::Request::get("/pods").body(Vec::new())?);
        let pods = async { anyhow::Ok(tokio::time::timeout(TIMEOUT, request).await??.items) };
        pods.await.context("cannot read the kubelet's /pods")
    }

    /// The pods that are admitted or being admitted, and the devices that they hold.
    ///
    /// Never ask during `Allocate`: the kubelet may then hand out the same devices twice.
    pub(crate) async fn active_pods(&self) -> Result<Vec<ActivePod>> {
        let list = async {
            let lister = PodResourcesListerClient::new(connect(&self.pod_resources).await?);
            anyhow::Ok(
                lister
                    .max_decoding_message_size(MAX_ANSWER)
                    .list(Everything {})
                    .await?
                    .into_inner()
                    .pods,
            )
        };
        list.await.with_context(|| format!("cannot list pods at {}", self.pod_resources.display()))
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
