//! `whole-cards ID...` advertises devices as `nvidia.com/gpu`, as NVIDIA's plugin does. Run it on a node.

use futures::{StreamExt, stream};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status, transport::Server};
use tranche_device_plugin::proto::{
    AllocateRequest, AllocateResponse, ContainerAllocateRequest, ContainerAllocateResponse, Device,
    DevicePluginOptions, Empty, ListAndWatchResponse, PreStartContainerRequest,
    PreStartContainerResponse, PreferredAllocationRequest, PreferredAllocationResponse,
    RegisterRequest,
    device_plugin_server::{DevicePlugin, DevicePluginServer},
    registration_client::RegistrationClient,
};

const FOLDER: &str = "/var/lib/kubelet/device-plugins";
const SOCKET: &str = "nvidia-gpu.sock";

type Answer<T> = Result<Response<T>, Status>;

struct Plugin(Vec<Device>);

#[tonic::async_trait]
impl DevicePlugin for Plugin {
    type ListAndWatchStream = stream::BoxStream<'static, Result<ListAndWatchResponse, Status>>;

    async fn get_device_plugin_options(&self, _: Request<Empty>) -> Answer<DevicePluginOptions> {
        Ok(Response::new(DevicePluginOptions::default()))
    }

    async fn list_and_watch(&self, _: Request<Empty>) -> Answer<Self::ListAndWatchStream> {
        let once = stream::iter([Ok(ListAndWatchResponse {
            devices: self.0.clone(),
        })]);
        Ok(Response::new(once.chain(stream::pending()).boxed()))
    }

    async fn get_preferred_allocation(
        &self,
        _: Request<PreferredAllocationRequest>,
    ) -> Answer<PreferredAllocationResponse> {
        Err(Status::unimplemented("it has no preferences"))
    }

    async fn allocate(&self, request: Request<AllocateRequest>) -> Answer<AllocateResponse> {
        let edit = |container: &ContainerAllocateRequest| ContainerAllocateResponse {
            envs: [(
                "NVIDIA_VISIBLE_DEVICES".into(),
                container.devices_ids.join(","),
            )]
            .into(),
            ..ContainerAllocateResponse::default()
        };
        Ok(Response::new(AllocateResponse {
            container_responses: request
                .get_ref()
                .container_requests
                .iter()
                .map(edit)
                .collect(),
        }))
    }

    async fn pre_start_container(
        &self,
        _: Request<PreStartContainerRequest>,
    ) -> Answer<PreStartContainerResponse> {
        Ok(Response::new(PreStartContainerResponse {}))
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let items = std::env::args().skip(1).map(|id| Device {
        id,
        health: "Healthy".into(),
    });
    let path = format!("{FOLDER}/{SOCKET}");
    let _ = std::fs::remove_file(&path);
    let calls = UnixListenerStream::new(tokio::net::UnixListener::bind(path)?);
    let server = Server::builder()
        .serve_with_incoming(DevicePluginServer::new(Plugin(items.collect())), calls);
    let server = tokio::spawn(server);

    let mut kubelet = RegistrationClient::connect(format!("unix://{FOLDER}/kubelet.sock")).await?;

    kubelet
        .register(RegisterRequest {
            version: "v1beta1".into(),
            endpoint: SOCKET.into(),
            resource_name: "nvidia.com/gpu".into(),
            options: None,
        })
        .await?;
    Ok(server.await??)
}
