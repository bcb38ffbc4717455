//! `whole-cards ID...` advertises devices as `nvidia.com/gpu`, as NVIDIA's plugin does. Run it on a node.

use futures::{StreamExt, stream};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status, transport::Server};
use tranche_device_plugin::proto::{
    Edit, Edits, Introduction, Inventory, Nothing, Offers, Options, Selection, Selections,
    device_plugin_server::{DevicePlugin, DevicePluginServer},
    inventory::Item,
    registration_client::RegistrationClient,
};

const FOLDER: &str = "/var/lib/kubelet/device-plugins";
const SOCKET: &str = "nvidia-gpu.sock";

type Answer<T> = Result<Response<T>, Status>;

struct Plugin(Vec<Item>);

#[tonic::async_trait]
impl DevicePlugin for Plugin {
    type ListAndWatchStream = stream::BoxStream<'static, Result<Inventory, Status>>;

    async fn get_device_plugin_options(&self, _: Request<Nothing>) -> Answer<Options> {
        Ok(Response::new(Options::default()))
    }

    async fn list_and_watch(&self, _: Request<Nothing>) -> Answer<Self::ListAndWatchStream> {
        let once = stream::iter([Ok(Inventory { items: self.0.clone() })]);
        Ok(Response::new(once.chain(stream::pending()).boxed()))
    }

    async fn get_preferred_allocation(&self, _: Request<Offers>) -> Answer<Selections> {
        Err(Status::unimplemented("it has no preferences"))
    }

    async fn allocate(&self, request: Request<Selections>) -> Answer<Edits> {
        let edit = |it: &Selection| Edit {
            variables: [("NVIDIA_VISIBLE_DEVICES".into(), it.ids.join(","))].into(),
            ..Edit::default()
        };
        Ok(Response::new(Edits {
            containers: request.get_ref().containers.iter().map(edit).collect(),
        }))
    }

    async fn pre_start_container(&self, _: Request<Selection>) -> Answer<Nothing> {
        Ok(Response::new(Nothing {}))
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let items = std::env::args().skip(1).map(|id| Item { id, health: "Healthy".into() });
    let path = format!("{FOLDER}/{SOCKET}");
    let _ = std::fs::remove_file(&path);
    let calls = UnixListenerStream::new(tokio::net::UnixListener::bind(path)?);
    let server = Server::builder()
        .serve_with_incoming(DevicePluginServer::new(Plugin(items.collect())), calls);
    let server = tokio::spawn(server);

    let mut kubelet = RegistrationClient::connect(format!("unix://{FOLDER}/kubelet.sock")).await?;
    let (version, resource) = ("v1beta1".into(), "nvidia.com/gpu".into());
    kubelet
        .register(Introduction { version, socket_name: SOCKET.into(), resource, options: None })
        .await?;
    Ok(server.await??)
}
