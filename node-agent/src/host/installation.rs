//! Where the node keeps the driver's libraries, programs and device files.

use std::{
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use super::{
    driver::{Driver, Unsupported},
    graphics::{self, SettingsFile},
    root::{HostRoot, under},
};

/// The GPU Operator's driver container, GKE's two installers, other self-contained installs, and system packages.
const ROOTS: [&str; 5] = [
    "/run/nvidia/driver",
    "/home/kubernetes/bin/nvidia",
    "/opt/nvidia",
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

/// One name of one of the driver's libraries.
#[derive(Clone, Debug, PartialEq)]
pub struct DriverLibrary {
    pub name: String,
    /// The file that the name stands for.
    pub file: PathBuf,
}

/// All paths are the node's, with no links left in them.
#[derive(Debug)]
pub struct DriverFiles {
    /// Those for computing and video.
    pub libraries: Vec<DriverLibrary>,
    pub graphics_libraries: Vec<DriverLibrary>,
    pub settings: Vec<SettingsFile>,
    pub nvidia_smi: Option<PathBuf>,
    /// The folder of the device files.
    pub devices: PathBuf,
    pub nvml: PathBuf,
}

impl DriverFiles {
    pub fn all_libraries(&self) -> Vec<DriverLibrary> {
        [&self.libraries[..], &self.graphics_libraries].concat()
    }
}

/// The node's driver, and its files.
pub struct Installation {
    pub host: HostRoot,
    pub driver: Driver,
    pub files: DriverFiles,
}

#[derive(Debug, thiserror::Error)]
pub enum FindError {
    #[error(
        "no NVIDIA driver was found: {NVML} is not under any of {0:?}; if the driver is \
         elsewhere, set node.driverRoot"
    )]
    NotInstalled(Vec<PathBuf>),
    #[error(transparent)]
    Unsupported(#[from] Unsupported),
}

impl Installation {
    /// Looks under `root`, or else in the usual places.
    pub fn find(host: HostRoot, root: Option<&Path>) -> Result<Self, FindError> {
        let roots = match root {
            Some(root) => vec![root.to_owned()],
            None => ROOTS.map(PathBuf::from).to_vec(),
        };
        let Some(mut files) = roots.iter().find_map(|root| files_under(&host, root)) else {
            return Err(FindError::NotInstalled(roots));
        };
        link_devices(&host, &files.devices);
        let driver = Driver::probe(Some(&host.view(&files.nvml)))?;
        if !driver.is_confidential() {
            files
                .libraries
                .retain(|library| !library.name.starts_with(CONFIDENTIAL));
        }
        Ok(Self {
            host,
            driver,
            files,
        })
    }

    /// Where the agent finds NVML.
    pub fn nvml_path(&self) -> PathBuf {
        self.host.view(&self.files.nvml)
    }

    /// Where the agent finds one of the driver's device files.
    pub fn device_path(&self, name: &str) -> PathBuf {
        self.host.view(self.files.devices.join(name))
    }
}

/// NVML opens `/dev`, which in a container lacks what the driver made later or elsewhere.
fn link_devices(host: &HostRoot, folder: &Path) {
    for device in host.list(folder) {
        if let Some(name) = device.file_name()
            && name.as_encoded_bytes().starts_with(b"nvidia")
        {
            let _ = symlink(host.view(&device), Path::new("/dev").join(name));
        }
    }
}

fn files_under(host: &HostRoot, root: &Path) -> Option<DriverFiles> {
    // A driver container's links are written for its own root.
    let inside = HostRoot::new(&host.view(root));
    let root = host.resolve(root);
    let real_file = |path: &Path| inside.view(path).is_file().then(|| inside.resolve(path));
    let find_in = |folders: &[&str], name| {
        folders
            .iter()
            .find_map(|folder| real_file(&Path::new(folder).join(name)))
    };

    let nvml = find_in(&LIBRARY_FOLDERS, NVML)?;
    // Debian has some of the libraries beside NVML, and the rest in the system's folder.
    let folders = [nvml.parent()?].into_iter();
    let folders = folders.chain(LIBRARY_FOLDERS.iter().map(Path::new));
    let paths: Vec<_> = folders.flat_map(|folder| inside.list(folder)).collect();
    let find_libraries = |starts: &[&str]| {
        let mut found: Vec<DriverLibrary> = Vec::new();
        for path in &paths {
            if let Some(name) = path.file_name().and_then(|name| name.to_str())
                && starts.iter().any(|start| name.starts_with(start))
                && found.iter().all(|library| library.name != name)
                && let Some(file) = real_file(path)
                && !is_of_another_release(&file, &nvml)
            {
                found.push(DriverLibrary {
                    name: name.into(),
                    file: under(&root, &file),
                });
            }
        }
        found
    };
    let mut libraries = find_libraries(&LIBRARIES);
    add_plain_names(&mut libraries);
    Some(DriverFiles {
        libraries,
        graphics_libraries: find_libraries(&graphics::LIBRARIES),
        settings: graphics::find_settings(&inside, &root),
        nvidia_smi: find_in(&PROGRAM_FOLDERS, "nvidia-smi").map(|path| under(&root, &path)),
        devices: if inside.has("/dev/nvidiactl") {
            root.join("dev")
        } else {
            "/dev".into()
        },
        nvml: under(&root, &nvml),
    })
}

/// Whether a library is left from another driver than NVML's. A release has three digits, as in
/// `.so.580.65.06`. Libraries with versions of their own end as in `.so.1.1.2`.
fn is_of_another_release(library: &Path, nvml: &Path) -> bool {
    fn release(file: &Path) -> Option<&str> {
        let (_, version) = file.file_name()?.to_str()?.split_once(".so.")?;
        (version.split('.').next()?.len() >= 3).then_some(version)
    }
    matches!((release(library), release(nvml)), (Some(own), Some(wanted)) if own != wanted)
}

fn add_plain_names(libraries: &mut Vec<DriverLibrary>) {
    for plain in PLAIN_NAMES {
        let named = |name: &str| libraries.iter().find(|library| library.name == name);
        if named(plain).is_none()
            && let Some(versioned) = named(&format!("{plain}.1"))
        {
            let file = versioned.file.clone();
            libraries.push(DriverLibrary {
                name: plain.into(),
                file,
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::root::tests::node_with;

    #[test]
    fn the_driver_is_found_where_each_cloud_puts_it() {
        for folder in [
            "/home/kubernetes/bin/nvidia/lib64",
            "/opt/nvidia/lib64",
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
            ("/d/usr/lib64/libnvidia-glcore.so.580", ""),
            ("/d/usr/lib64/libnvidia-glcore.so.575", ""),
            ("/d/usr/lib64/libnvidia-egl-gbm.so.1.1.2", ""),
            ("/d/usr/lib64/libnvidia-container.so.1", ""),
            (
                "/d/usr/share/vulkan/icd.d/nvidia_icd.json",
                "->/opt/current/icd.json",
            ),
            ("/d/opt/current/icd.json", ""),
            ("/d/dev/nvidiactl", ""),
        ]);
        assert!(files_under(&host, "/".as_ref()).is_none());
        let files = files_under(&host, "/d".as_ref()).unwrap();
        assert_eq!(files.libraries.len(), 5);
        for (at, name) in [(0, "libcuda.so.1"), (4, "libcuda.so")] {
            let expected = DriverLibrary {
                name: name.into(),
                file: "/d/opt/current/libcuda.so.580".into(),
            };
            assert_eq!(files.libraries[at], expected);
        }
        assert_eq!(files.devices, Path::new("/d/dev"));
        let graphics = files.graphics_libraries.iter().map(|library| &library.name);
        assert!(graphics.eq(["libnvidia-egl-gbm.so.1.1.2", "libnvidia-glcore.so.580"]));
        let expected = SettingsFile {
            host_path: "/d/opt/current/icd.json".into(),
            container_path: "/etc/vulkan/icd.d/nvidia_icd.json".into(),
        };
        assert_eq!(files.settings, [expected]);
    }
}
