//! The driver's files for Vulkan, EGL, OpenGL and OptiX, and those by which loaders find them.

use std::path::{Path, PathBuf};

use super::root::{HostRoot, under};

/// Where the node may have such a file, under the driver's root. The last two are for installs
/// with a folder of their own, such as GKE's.
const SETTINGS_FOLDERS: [&str; 5] = ["/etc", "/usr/local/share", "/usr/share", "/share", "/"];
/// For each file: the container's folder, and the path within it. Those are where the loaders look,
/// and where NVIDIA's toolkit puts them.
const SETTINGS: [(&str, &str); 12] = [
    ("/etc", "vulkan/icd.d/nvidia_icd.json"),
    ("/etc", "vulkan/icd.d/nvidia_icd.x86_64.json"),
    ("/etc", "vulkan/icd.d/nvidia_layers.json"),
    ("/etc", "vulkan/implicit_layer.d/nvidia_layers.json"),
    ("/etc", "OpenCL/vendors/nvidia.icd"),
    ("/usr/share", "glvnd/egl_vendor.d/10_nvidia.json"),
    (
        "/usr/share",
        "egl/egl_external_platform.d/09_nvidia_wayland2.json",
    ),
    (
        "/usr/share",
        "egl/egl_external_platform.d/10_nvidia_wayland.json",
    ),
    (
        "/usr/share",
        "egl/egl_external_platform.d/15_nvidia_gbm.json",
    ),
    (
        "/usr/share",
        "egl/egl_external_platform.d/20_nvidia_xcb.json",
    ),
    (
        "/usr/share",
        "egl/egl_external_platform.d/20_nvidia_xlib.json",
    ),
    ("/usr/share", "nvidia/nvoptix.bin"),
];

/// The libraries, by the start of their names.
pub const LIBRARIES: [&str; 17] = [
    "libEGL_nvidia.so",
    "libGLESv1_CM_nvidia.so",
    "libGLESv2_nvidia.so",
    "libGLX_nvidia.so",
    "libnvidia-allocator.so",
    "libnvidia-cfg.so",
    "libnvidia-egl",
    "libnvidia-fbc.so",
    "libnvidia-gl",
    "libnvidia-ngx.so",
    "libnvidia-present.so",
    "libnvidia-rtcore.so",
    "libnvidia-sandboxutils.so",
    "libnvidia-tls.so",
    "libnvidia-vksc-core.so",
    "libnvidia-vulkan-producer.so",
    "libnvoptix.so",
];

/// A file of the driver's that is not a library.
#[derive(Debug, PartialEq)]
pub struct SettingsFile {
    pub host_path: PathBuf,
    pub container_path: String,
}

/// Those that the driver under `root` has. `inside` is that folder, seen as `/`.
pub fn find_settings(inside: &HostRoot, root: &Path) -> Vec<SettingsFile> {
    let find = |(container_folder, name): (&str, &str)| {
        let mut paths = SETTINGS_FOLDERS
            .iter()
            .map(|folder| Path::new(folder).join(name));
        let path = paths.find(|path| inside.view(path).is_file())?;
        Some(SettingsFile {
            host_path: under(root, &inside.resolve(&path)),
            container_path: format!("{container_folder}/{name}"),
        })
    };
    SETTINGS.into_iter().filter_map(find).collect()
}
