//! Serving the kubelet as a driver for Dynamic Resource Allocation (DRA).
//!
//! The kubelet finds the socket by itself, also after it restarts. Unlike with a device plugin, a pod
//! whose driver is away or fails only waits.

use std::{
    convert::Infallible,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use anyhow::{Context, Result, bail};
use futures::future::{BoxFuture, join_all};
use tokio::{net::UnixListener, sync::watch};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status, transport::Server};
use tranche_api::names::DRA_DRIVER;

use crate::proto::{
    dra::{
        Claim, Device, NodePrepareResourceResponse, NodePrepareResourcesRequest,
        NodePrepareResourcesResponse, NodeUnprepareResourceResponse, NodeUnprepareResourcesRequest,
        NodeUnprepareResourcesResponse,
        dra_plugin_server::{DraPlugin, DraPluginServer},
    },
    plugin_registration::{
        InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse,
        registration_server::{Registration, RegistrationServer},
    },
};

/// Where the chart mounts the folder in which the kubelet looks for plugins.
const REGISTRY_FOLDER: &str = "/var/lib/kubelet/plugins_registry";
/// The kubelet sends the socket's path, percent-encoded, as the request's authority. The HTTP library
/// accepts a percent sign there only before an `@`.
const SOCKET_PREFIX: &str = "tranche@";

/// What decides what a claim's container gets.
pub trait ClaimProvider: Send + Sync + 'static {
    /// Makes all that the container needs, and gives the qualified names of its CDI devices.
    fn prepare<'a>(
        &'a self,
        namespace: &'a str,
        claim: &'a str,
    ) -> BoxFuture<'a, Result<Vec<String>>>;
}

/// Whether the kubelet has accepted the driver, and if not, why.
pub type DraRegistration = Result<(), String>;

#[derive(Clone)]
struct Service {
    provider: Arc<dyn ClaimProvider>,
    registration: watch::Sender<DraRegistration>,
}

/// The kubelet would keep trying a socket that is left behind.
struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Serves the kubelet until something fails.
pub async fn serve_dra(
    provider: Arc<dyn ClaimProvider>,
    registration: watch::Sender<DraRegistration>,
) -> Result<Infallible> {
    let folder = Path::new(REGISTRY_FOLDER);
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry
            .file_name()
            .to_string_lossy()
            .starts_with(SOCKET_PREFIX)
        {
            drop(SocketFile(entry.path()));
        }
    }
    // Under a name that it knows, the kubelet can take the new socket for the one that has gone.
    let time = SystemTime::UNIX_EPOCH.elapsed()?.as_millis();
    let socket = SocketFile(folder.join(format!("{SOCKET_PREFIX}{time:x}.sock")));
    let listener = UnixListener::bind(&socket.0)
        .with_context(|| format!("cannot listen at {}", socket.0.display()))?;
    let service = Service {
        provider,
        registration,
    };
    Server::builder()
        .add_service(RegistrationServer::new(service.clone()))
        .add_service(DraPluginServer::new(service))
        .serve_with_incoming(UnixListenerStream::new(listener))
        .await?;
    bail!("the socket has closed")
}

#[tonic::async_trait]
impl Registration for Service {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>, Status> {
        Ok(Response::new(PluginInfo {
            r#type: "DRAPlugin".into(),
            name: DRA_DRIVER.into(),
            supported_versions: vec!["v1.DRAPlugin".into()],
        }))
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>, Status> {
        let status = request.into_inner();
        let outcome = status.plugin_registered.then_some(()).ok_or(status.error);
        drop(self.registration.send_replace(outcome));
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}

#[tonic::async_trait]
impl DraPlugin for Service {
    async fn node_prepare_resources(
        &self,
        request: Request<NodePrepareResourcesRequest>,
    ) -> Result<Response<NodePrepareResourcesResponse>, Status> {
        let prepare = async |claim: Claim| {
            let mut response = NodePrepareResourceResponse::default();
            match self.provider.prepare(&claim.namespace, &claim.name).await {
                // The kubelet only reports these two names, and the slot stands for nothing.
                Ok(cdi_device_ids) => response.devices.push(Device {
                    pool_name: claim.namespace,
                    device_name: claim.name,
                    cdi_device_ids,
                }),
                Err(error) => response.error = format!("{error:#}"),
            }
            (claim.uid, response)
        };
        let claims = join_all(request.into_inner().claims.into_iter().map(prepare)).await;
        Ok(Response::new(NodePrepareResourcesResponse {
            claims: claims.into_iter().collect(),
        }))
    }

    /// A pod's files are removed once its last process has gone, whatever the kubelet says.
    async fn node_unprepare_resources(
        &self,
        request: Request<NodeUnprepareResourcesRequest>,
    ) -> Result<Response<NodeUnprepareResourcesResponse>, Status> {
        let claims = request.into_inner().claims.into_iter();
        let done = claims.map(|claim| (claim.uid, NodeUnprepareResourceResponse::default()));
        Ok(Response::new(NodeUnprepareResourcesResponse {
            claims: done.collect(),
        }))
    }
}
