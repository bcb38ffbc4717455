//! Where the node keeps the driver's libraries, programs and device files, and the kubelet's.

use std::{
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use tranche_device_plugin::Kubelet;

use crate::{
    driver::{Driver, Unsupported},
    host::{Host, under},
    report::Unready,
};

/// The GPU Operator's driver container, GKE, other self-contained installs, and system packages.
const ROOTS: [&str; 4] = [
    "/run/nvidia/driver",
    "/home/kubernetes/bin/nvidia",
    "/usr/local/nvidia",
    "/",
];
const LIBRARY_FOLDERS: [&str; 8] = [
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib64",
    "/lib64",
    "/usr/lib",
    "/lib",
    // Bottlerocket, and Talos.
    "/usr/lib/nvidia/tesla",
    "/usr/local/glibc/usr/lib",
    "/usr/local/lib",
];
const PROGRAM_FOLDERS: [&str; 4] = [
    "/usr/bin",
    "/bin",
    "/usr/libexec/nvidia/tesla/bin",
    "/usr/local/bin",
];
/// Nearly every distribution, k3s and RKE2 too; then older k3s, k0s and MicroK8s.
const KUBELET_FOLDERS: [&str; 4] = [
    "/var/lib/kubelet",
    "/var/lib/rancher/k3s/agent/kubelet",
    "/var/lib/k0s/kubelet",
    "/var/snap/microk8s/common/var/lib/kubelet",
];
const NVML: &str = "libnvidia-ml.so.1";
/// CUDA loads these only for confidential computing.
const CONFIDENTIAL: &str = "libnvidia-pkcs11";

/// The names with no version that programs link with or open. NVIDIA's toolkit gives them to a
/// container whether or not the node has them.
pub const PLAIN_NAMES: [&str; 2] = ["libcuda.so", "libnvidia-opticalflow.so"];

/// The libraries for computing and video, by the start of their names.
const LIBRARIES: [&str; 12] = [
    "libcuda.so",
    "libcudadebugger.so",
    "libnvcuvid.so",
    "libnvidia-encode.so",
    "libnvidia-gpucomp.so",
    "libnvidia-ml.so",
    "libnvidia-nvvm",
    "libnvidia-opencl.so",
    "libnvidia-opticalflow.so",
    CONFIDENTIAL,
    "libnvidia-ptxjitcompiler.so",
    "libnvidia-tileiras.so",
];

/// All paths are the node's, with no links left in them.
#[derive(Debug)]
pub struct Files {
    /// Each name of each library, and the file that it stands for.
    pub libraries: Vec<(String, PathBuf)>,
    pub nvidia_smi: Option<PathBuf>,
    /// The folder of the device files.
    pub devices: PathBuf,
    pub nvml: PathBuf,
}

pub struct Installation {
    pub driver: Driver,
    pub files: Files,
}

pub fn find(host: &Host, root: Option<&Path>) -> Result<Installation, Unready> {
    let roots = root.map_or_else(|| ROOTS.map(Path::new).to_vec(), |root| vec![root]);
    let mut files = roots.iter().find_map(|root| files_under(host, root)).ok_or_else(|| Unready {
        reason: "NoDriver",
        message: format!(
            "{NVML} is not under any of {roots:?}; if the driver is elsewhere, set node.driverRoot"
        ),
    })?;
    // NVML opens /dev, which in a container lacks what the driver made later or elsewhere.
    for device in host.list(&files.devices) {
        if let Some(name) = device
            .file_name()
            .filter(|name| name.as_encoded_bytes().starts_with(b"nvidia"))
        {
            let _ = symlink(host.view(&device), Path::new("/dev").join(name));
        }
    }
    let driver = Driver::probe(Some(&host.view(&files.nvml))).map_err(|error| Unready {
        reason: if matches!(error, Unsupported::NoDriver(_)) {
            "NoDriver"
        } else {
            "UnsupportedDriver"
        },
        message: error.to_string(),
    })?;
    let card = driver
        .cards
        .first()
        .and_then(|card| driver.nvml.device_by_index(card.index).ok());
    if !card.is_some_and(|card| card.is_cc_enabled().unwrap_or(false)) {
        files
            .libraries
            .retain(|(name, _)| !name.starts_with(CONFIDENTIAL));
    }
    Ok(Installation { driver, files })
}

/// The kubelet's folder. One that is left from an earlier installation has no kubelet listening.
pub fn find_kubelet(host: &Host, given: Option<&Path>) -> Result<PathBuf, Unready> {
    let mut usual = KUBELET_FOLDERS.iter().map(Path::new);
    let found = given.or_else(|| usual.find(|folder| Kubelet::is_at(&host.view(folder))));
    found.map(PathBuf::from).ok_or_else(|| Unready {
        reason: "KubeletUnreachable",
        message: format!("no kubelet listens in any of {KUBELET_FOLDERS:?}; set node.kubeletDir to its --root-dir"),
    })
}

fn files_under(host: &Host, root: &Path) -> Option<Files> {
    // A driver container's links are written for its own root.
    let (root, inside) = (host.resolve(root), Host::new(&host.view(root)));
    let real = |path: PathBuf| inside.view(&path).is_file().then(|| inside.resolve(&path));
    let first = |folders: &[&str], name| {
        folders
            .iter()
            .find_map(|folder| real(Path::new(folder).join(name)))
    };
    let nvml = first(&LIBRARY_FOLDERS, NVML)?;
    let libraries = inside.list(nvml.parent()?).into_iter().filter_map(|path| {
        let name = path.file_name()?.to_str()?.to_owned();
        LIBRARIES
            .iter()
            .any(|start| name.starts_with(start))
            .then_some(())?;
        Some((name, under(&root, &real(path)?)))
    });
    let mut libraries: Vec<_> = libraries.collect();
    for plain in PLAIN_NAMES {
        let file_of = |name: &str| {
            libraries
                .iter()
                .find(|(known, _)| known == name)
                .map(|(_, file)| file)
        };
        if let (None, Some(file)) = (file_of(plain), file_of(&format!("{plain}.1"))) {
            libraries.push((plain.into(), file.clone()));
        }
    }
    Some(Files {
        libraries,
        nvidia_smi: first(&PROGRAM_FOLDERS, "nvidia-smi").map(|path| under(&root, &path)),
        devices: if inside.has("/dev/nvidiactl") {
            root.join("dev")
        } else {
            "/dev".into()
        },
        nvml: under(&root, &nvml),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::tests::node_with;

    #[test]
    fn the_driver_is_found_where_each_cloud_puts_it() {
        for folder in [
            "/home/kubernetes/bin/nvidia/lib64",
            "/usr/lib64",
            "/usr/lib/nvidia/tesla",
            "/usr/local/nvidia/lib64",
            "/run/nvidia/driver/usr/lib/x86_64-linux-gnu",
        ] {
            let nvml = format!("{folder}/{NVML}");
            let (_root, host) = node_with(&[(&nvml, "")]);
            let found = ROOTS
                .iter()
                .find_map(|root| files_under(&host, root.as_ref()));
            assert_eq!(found.unwrap().nvml, Path::new(&nvml));
        }
    }

    #[test]
    fn the_kubelet_is_found_where_it_listens() {
        let [stale, .., live, _] =
            KUBELET_FOLDERS.map(|it| format!("{it}/pod-resources/kubelet.sock"));
        let (_root, host) = node_with(&[(&stale, ""), (&format!("{live}.lock"), "")]);
        assert!(
            find_kubelet(&host, None)
                .unwrap_err()
                .message
                .contains("set node.kubeletDir")
        );
        let _kubelet = std::os::unix::net::UnixListener::bind(host.view(live)).unwrap();
        assert_eq!(
            find_kubelet(&host, None).unwrap(),
            Path::new("/var/lib/k0s/kubelet")
        );
    }

    #[test]
    fn a_driver_behind_alternatives_in_a_container_is_found() {
        let (_root, host) = node_with(&[
            ("/d/usr/lib64/libnvidia-ml.so.1", "->/etc/alternatives/ml"),
            (
                "/d/etc/alternatives/ml",
                "->/opt/current/libnvidia-ml.so.580",
            ),
            ("/d/opt/current/libnvidia-ml.so.580", ""),
            ("/d/opt/current/libcuda.so.1", "->libcuda.so.580"),
            ("/d/opt/current/libcuda.so.580", ""),
            ("/d/opt/current/libcudart.so", ""),
            ("/d/dev/nvidiactl", ""),
        ]);
        assert!(files_under(&host, "/".as_ref()).is_none());
        let files = files_under(&host, "/d".as_ref()).unwrap();
        assert_eq!(files.libraries.len(), 4);
        assert_eq!(
            files.libraries[3],
            ("libcuda.so".into(), files.libraries[0].1.clone())
        );
        assert_eq!(
            files.libraries[0],
            (
                "libcuda.so.1".into(),
                "/d/opt/current/libcuda.so.580".into()
            )
        );
        assert_eq!(files.devices, Path::new("/d/dev"));
    }
}
