//! Finding the kubelet and the driver, and building the parts that need them.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use kube::Config;
use tranche_api::reasons::ReadyReason;
use tranche_device_plugin::Kubelet;

use crate::{
    allocations::Manager,
    conditions::NotReady,
    config::Options,
    edits::Injector,
    host::{
        driver::Unsupported,
        installation::{FindError, Installation},
        libraries::Libraries,
        root::HostRoot,
    },
    inventory::Tracker,
    node::NodeInfo,
    state_dir::layout::StateDir,
};

/// Nearly every distribution, k3s and RKE2 too; then older k3s, k0s and MicroK8s.
const KUBELET_FOLDERS: [&str; 4] = [
    "/var/lib/kubelet",
    "/var/lib/rancher/k3s/agent/kubelet",
    "/var/lib/k0s/kubelet",
    "/var/snap/microk8s/common/var/lib/kubelet",
];

/// The parts of an agent that has a driver.
pub struct Components {
    pub installation: Arc<Installation>,
    pub tracker: Tracker,
    pub manager: Arc<Manager>,
    pub kubelet: Kubelet,
    /// How containers get their cards.
    pub injection: &'static str,
}

impl Components {
    /// It blocks, and a driver can be slow to answer. After a failure the driver is no longer held.
    pub fn build(
        options: &Options,
        libraries: Libraries,
        node: &NodeInfo,
        kubelet: Kubelet,
    ) -> Result<Self, NotReady> {
        let installation = Arc::new(find_driver(options)?);
        let tracker = Tracker::new(options, installation.clone(), libraries, node)?;
        let injector = Injector::new(
            options.injection,
            options.delivery,
            &node.runtime,
            installation.clone(),
            StateDir::new(&options.state_dir),
        )?;
        let injection = injector.method_name();
        let manager = Manager::open(
            options,
            libraries,
            installation.clone(),
            tracker.subscribe(),
            injector,
            kubelet.pods_folder(),
        )
        .map_err(NotReady::because(ReadyReason::StateUnusable))?;
        Ok(Self {
            installation,
            tracker,
            manager: Arc::new(manager),
            kubelet,
            injection,
        })
    }
}

/// `config` has the agent's credentials.
pub fn find_kubelet(
    options: &Options,
    config: &Config,
    node: &NodeInfo,
) -> Result<Kubelet, NotReady> {
    let host = HostRoot::new(&options.host_root);
    let folder = match &options.kubelet_dir {
        Some(folder) => folder.clone(),
        None => find_kubelet_folder(&host)?,
    };
    let address = SocketAddr::new(options.node_ip, node.kubelet_port);
    Kubelet::new(config.clone(), address, &host.view(folder))
        .map_err(NotReady::because(ReadyReason::KubeletUnreachable))
}

/// A folder that is left from an earlier installation has no kubelet listening.
fn find_kubelet_folder(host: &HostRoot) -> Result<PathBuf, NotReady> {
    let mut folders = KUBELET_FOLDERS.iter().map(Path::new);
    let found = folders.find(|folder| Kubelet::is_at(&host.view(folder)));
    found.map(PathBuf::from).ok_or_else(|| {
        let message = format!(
            "no kubelet listens in any of {KUBELET_FOLDERS:?}; set node.kubeletDir to its --root-dir"
        );
        NotReady::new(ReadyReason::KubeletUnreachable, message)
    })
}

fn find_driver(options: &Options) -> Result<Installation, NotReady> {
    let host = HostRoot::new(&options.host_root);
    Installation::find(host, options.driver_root.as_deref()).map_err(|error| {
        let reason = match error {
            FindError::NotInstalled(_) | FindError::Unsupported(Unsupported::NoDriver(_)) => {
                ReadyReason::NoDriver
            }
            FindError::Unsupported(_) => ReadyReason::UnsupportedDriver,
        };
        NotReady::new(reason, error.to_string())
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;
    use crate::host::root::tests::node_with;

    #[test]
    fn the_kubelet_is_found_where_it_listens() {
        let [stale, .., live, _] =
            KUBELET_FOLDERS.map(|folder| format!("{folder}/pod-resources/kubelet.sock"));
        let (_root, host) = node_with(&[(&stale, ""), (&format!("{live}.lock"), "")]);
        let not_found = find_kubelet_folder(&host).unwrap_err();
        assert!(not_found.message.contains("set node.kubeletDir"));

        let _kubelet = UnixListener::bind(host.view(live)).unwrap();
        let found = find_kubelet_folder(&host).unwrap();
        assert_eq!(found, Path::new("/var/lib/k0s/kubelet"));
    }
}
