//! Staying registered with the kubelet.
//!
//! A kubelet that restarts deletes every plugin's socket, and fails pods whose plugin is not back
//! within about a second.

use std::{
    convert::Infallible, fs, os::unix::fs::FileTypeExt, path::Path, sync::Arc, time::Duration,
};

use anyhow::{Context, Result, bail};
use tokio::{
    net::UnixListener,
    sync::watch,
    time::{sleep, timeout},
};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::Server;
use tranche_api::names::SLICES;

use crate::{
    kubelet::{Kubelet, connect},
    proto::{
        RegisterRequest, device_plugin_server::DevicePluginServer,
        registration_client::RegistrationClient,
    },
    provider::Provider,
    service::{OPTIONS, Service},
};

/// Where plugins put their sockets. The kubelet uses this folder whatever its own is.
pub const PLUGIN_FOLDER: &str = "/var/lib/kubelet/device-plugins";
const KUBELET_SOCKET: &str = "kubelet.sock";
const SOCKET: &str = "tranche.sock";
/// How often to look for a kubelet that is not listening.
const RETRY_INTERVAL: Duration = Duration::from_millis(25);
/// How long the kubelet may take to call `ListAndWatch`.
const CALLBACK_TIMEOUT: Duration = Duration::from_secs(5);

/// Advertises as many slices as `slices` says through the sockets in `folder`, for ever.
/// `connected` is true while the kubelet has the list of slices.
pub async fn serve(
    folder: &Path,
    kubelet: Kubelet,
    provider: Arc<dyn Provider>,
    slices: watch::Receiver<u64>,
    connected: &watch::Sender<bool>,
) -> Infallible {
    let mut last_failure = String::new();
    loop {
        let service = Service::new(kubelet.clone(), provider.clone(), slices.clone());
        let Err(error) = register_and_serve(folder, service, connected).await;
        let failure = format!("{error:#}");
        let was_connected = connected.send_replace(false);
        if was_connected || failure != last_failure {
            tracing::warn!(
                why = failure,
                "the device plugin is not registered with the kubelet"
            );
            last_failure = failure;
        }
        sleep(RETRY_INTERVAL).await;
    }
}

/// Whether another plugin has a socket in `folder`. It is far cheaper than asking the kubelet.
pub fn has_other_plugins(folder: &Path) -> bool {
    let mut entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.any(|entry| {
        let is_socket = entry.file_type().is_ok_and(|kind| kind.is_socket());
        is_socket && entry.file_name() != SOCKET && entry.file_name() != KUBELET_SOCKET
    })
}

/// One registration, until the kubelet goes away.
async fn register_and_serve(
    folder: &Path,
    service: Service,
    connected: &watch::Sender<bool>,
) -> Result<Infallible> {
    // A kubelet that answers has already cleared the folder, so our socket will registration.
    let channel = connect(&folder.join(KUBELET_SOCKET))
        .await
        .context("the kubelet is not listening for device plugins")?;
    let path = folder.join(SOCKET);
    let _ = fs::remove_file(&path);
    let listener = UnixListener::bind(&path)
        .with_context(|| format!("cannot listen at {}", path.display()))?;

    let mut watchers = service.watchers();
    let server = Server::builder().serve_with_incoming(
        DevicePluginServer::new(service),
        UnixListenerStream::new(listener),
    );
    let registration = async {
        let request = RegisterRequest {
            version: "v1beta1".into(),
            endpoint: SOCKET.into(),
            resource_name: SLICES.into(),
            options: Some(OPTIONS),
        };
        RegistrationClient::new(channel).register(request).await?;
        timeout(CALLBACK_TIMEOUT, watchers.wait_for(|count| *count > 0))
            .await
            .context("the kubelet accepted the registration, but did not ask for the slices")??;
        tracing::info!("the device plugin has registered with the kubelet");
        connected.send_replace(true);
        watchers.wait_for(|count| *count == 0).await?;
        anyhow::Ok(())
    };
    tokio::select! {
        result = server => result?,
        result = registration => result?,
    }
    bail!("the kubelet closed the connection")
}
