//! Where the node keeps the driver's libraries, programs and device files.

use std::{
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use crate::{
    driver::{Driver, Unsupported},
    host::{Host, under},
    report::Unready,
};

/// The GPU Operator's driver container, GKE, other self-contained installs, and system packages.
const ROOTS: [&str; 4] =
    ["/run/nvidia/driver", "/home/kubernetes/bin/nvidia", "/usr/local/nvidia", "/"];
const LIBRARY_FOLDERS: [&str; 5] =
    ["/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/lib64", "/usr/lib", "/lib"];
const PROGRAM_FOLDERS: [&str; 2] = ["/usr/bin", "/bin"];
const NVML: &str = "libnvidia-ml.so.1";

/// The libraries for computing and video, by the start of their names.
const LIBRARIES: [&str; 14] = [
    "libcuda.so",
    "libcudadebugger.so",
    "libnvcuvid.so",
    "libnvidia-allocator.so",
    "libnvidia-cfg.so",
    "libnvidia-encode.so",
    "libnvidia-gpucomp.so",
    "libnvidia-ml.so",
    "libnvidia-nvvm",
    "libnvidia-opencl.so",
    "libnvidia-opticalflow.so",
    "libnvidia-pkcs11",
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
    let files = roots.iter().find_map(|root| files_under(host, root)).ok_or_else(|| Unready {
        reason: "NoDriver",
        message: format!(
            "{NVML} is not under any of {roots:?}; if the driver is elsewhere, set node.driverRoot"
        ),
    })?;
    // NVML opens /dev, which in a container lacks what the driver made later or elsewhere.
    for device in host.list(&files.devices) {
        if let Some(name) =
            device.file_name().filter(|name| name.as_encoded_bytes().starts_with(b"nvidia"))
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
    Ok(Installation { driver, files })
}

fn files_under(host: &Host, root: &Path) -> Option<Files> {
    // A driver container's links are written for its own root.
    let (root, inside) = (host.resolve(root), Host::new(&host.view(root)));
    let real = |path: PathBuf| inside.view(&path).is_file().then(|| inside.resolve(&path));
    let first = |folders: &[&str], name| {
        folders.iter().find_map(|folder| real(Path::new(folder).join(name)))
    };
    let nvml = first(&LIBRARY_FOLDERS, NVML)?;
    let libraries = inside.list(nvml.parent()?).into_iter().filter_map(|path| {
        let name = path.file_name()?.to_str()?.to_owned();
        LIBRARIES.iter().any(|start| name.starts_with(start)).then_some(())?;
        Some((name, under(&root, &real(path)?)))
    });
    Some(Files {
        libraries: libraries.collect(),
        nvidia_smi: first(&PROGRAM_FOLDERS, "nvidia-smi").map(|path| under(&root, &path)),
        devices: if inside.has("/dev/nvidiactl") { root.join("dev") } else { "/dev".into() },
        nvml: under(&root, &nvml),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::tests::node_with;

    #[test]
    fn a_driver_behind_alternatives_in_a_container_is_found() {
        let (_root, host) = node_with(&[
            ("/d/usr/lib64/libnvidia-ml.so.1", "->/etc/alternatives/ml"),
            ("/d/etc/alternatives/ml", "->/opt/current/libnvidia-ml.so.580"),
            ("/d/opt/current/libnvidia-ml.so.580", ""),
            ("/d/opt/current/libcuda.so.1", "->libcuda.so.580"),
            ("/d/opt/current/libcuda.so.580", ""),
            ("/d/opt/current/libcudart.so", ""),
            ("/d/dev/nvidiactl", ""),
        ]);
        assert!(files_under(&host, "/".as_ref()).is_none());
        let files = files_under(&host, "/d".as_ref()).unwrap();
        assert_eq!(files.libraries.len(), 3);
        assert_eq!(
            files.libraries[0],
            ("libcuda.so.1".into(), "/d/opt/current/libcuda.so.580".into())
        );
        assert_eq!(files.devices, Path::new("/d/dev"));
    }
}
