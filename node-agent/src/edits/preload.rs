//! The list of libraries that a container's loader puts into every process.
//!
//! It names the guard, after any libraries that the container would have preloaded anyway. A pod may
//! mount a list of its own, as tracing injectors make it do. The webhook moves that mount aside, and
//! the agent reads it. Otherwise the image may have one, which only the CDI hook can read.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Read},
    os::fd::{AsRawFd, OwnedFd},
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use rustix::fs::{CWD, FileType, Mode, OFlags, fstat, openat};
use serde::{Deserialize, Serialize};
use tranche_api::names::{NIX_PRELOAD_FILE, POD_PRELOAD_FILE, PRELOAD_FILE};
use tranche_cdi_hook::preload::{IMAGE_LIST_SUFFIX, MAX_KIB, with_guard};

use super::{container_edits::Mount, container_spec::volume_mounts};
use crate::host::{
    pool_files::{self, make_folder},
    root::HostRoot,
};

const MAX_LIST_BYTES: u64 = MAX_KIB << 10;

/// Where a container's own list is.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PreloadSource {
    container: String,
    volume: String,
    /// The volume's path on the node, unless it is in the kubelet's folder for the pod.
    host_path: Option<PathBuf>,
    sub_path: PathBuf,
}

/// `guard_only` is the node's list, and `list` the one for this container, if it has one.
pub fn preload_mounts(guard_only: &Path, list: Option<&Path>) -> [Mount; 2] {
    [
        Mount::read_only(list.unwrap_or(guard_only), PRELOAD_FILE),
        Mount::read_only(guard_only, NIX_PRELOAD_FILE),
    ]
}

/// The list to which the CDI hook adds the libraries of the image's own, each time that a container
/// starts. `pod_folder` is the agent's folder for the pod.
pub fn image_list(pod_folder: &Path, container: &str) -> PathBuf {
    pod_folder.join(format!("{container}{IMAGE_LIST_SUFFIX}"))
}

/// Makes sure that this list has the guard in it, and nothing else.
pub fn reset_image_list(pod_folder: &Path, container: &str) -> io::Result<()> {
    let list = image_list(pod_folder, container);
    let guard_only = with_guard(b"");
    make_folder(pod_folder)?;
    match fs::read(&list) {
        Ok(found) if found == guard_only => {}
        // Waiting for the disk would slow each pod's admission, and this is checked before each start.
        Err(error) if error.kind() == ErrorKind::NotFound => {
            pool_files::write_scratch(&list, &guard_only, 0o444)?;
        }
        Err(error) if error.kind() == ErrorKind::IsADirectory => {
            pool_files::write_once(&list, &guard_only, 0o444)?;
        }
        _ => pool_files::replace(&list, &guard_only, 0o444)?,
    }
    Ok(())
}

impl PreloadSource {
    pub fn of(pod: &Pod, container: &str) -> Option<Self> {
        let moved = volume_mounts(pod, container)
            .iter()
            .find(|mount| mount.mount_path == POD_PRELOAD_FILE)?;
        let volumes = pod.spec.as_ref()?.volumes.as_deref().unwrap_or_default();
        let volume = volumes.iter().find(|volume| volume.name == moved.name);
        Some(Self {
            container: container.into(),
            volume: moved.name.clone(),
            host_path: volume
                .and_then(|volume| Some(volume.host_path.as_ref()?.path.clone().into())),
            sub_path: moved.sub_path.clone().unwrap_or_default().into(),
        })
    }

    /// Makes sure of a list with the guard in it, before the pod's own can be read.
    pub fn write_guard_only(&self, pod_folder: &Path) -> io::Result<()> {
        make_folder(pod_folder)?;
        pool_files::write_once(&self.file(pod_folder), &with_guard(b""), 0o444)
    }

    /// Writes the container's list from the pod's, as that is now. `kubelet_folder` is where the
    /// agent finds the kubelet's folder for the pod.
    pub fn write(&self, host: &HostRoot, kubelet_folder: &Path, pod_folder: &Path) -> Result<()> {
        self.write_guard_only(pod_folder)?;
        let own = self.read(host, kubelet_folder).with_context(|| {
            format!(
                "cannot use the pod's own {PRELOAD_FILE}, from volume {}",
                self.volume
            )
        })?;
        Ok(pool_files::replace(
            &self.file(pod_folder),
            &with_guard(&own),
            0o444,
        )?)
    }

    /// The container's list, in the agent's folder for the pod.
    pub fn file(&self, pod_folder: &Path) -> PathBuf {
        pod_folder.join(format!("{}.preload", self.container))
    }

    fn read(&self, host: &HostRoot, kubelet_folder: &Path) -> Result<Vec<u8>> {
        let found = match open_within(&self.volume_path(host, kubelet_folder)?, &self.sub_path) {
            // The kubelet makes a folder in place of a missing file, and the loader ignores that.
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            found => found?,
        };
        let kind = FileType::from_raw_mode(fstat(&found)?.st_mode);
        if kind == FileType::Directory {
            return Ok(Vec::new());
        }
        ensure!(kind == FileType::RegularFile, "it is not a regular file");
        // A lease on the file would otherwise hold the open back.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = openat(
            CWD,
            format!("/proc/self/fd/{}", found.as_raw_fd()),
            flags,
            Mode::empty(),
        )?;
        let mut list = Vec::new();
        File::from(file)
            .take(MAX_LIST_BYTES + 1)
            .read_to_end(&mut list)?;
        ensure!(
            list.len() as u64 <= MAX_LIST_BYTES,
            "it is over {MAX_KIB} KiB"
        );
        Ok(list)
    }

    fn volume_path(&self, host: &HostRoot, kubelet_folder: &Path) -> Result<PathBuf> {
        if let Some(path) = &self.host_path {
            return Ok(host.view(path));
        }
        for kind in fs::read_dir(kubelet_folder.join("volumes"))? {
            let kind = kind?;
            let folder = kind.path().join(&self.volume);
            if folder.is_dir() {
                let is_csi = kind.file_name() == "kubernetes.io~csi";
                return Ok(if is_csi { folder.join("mount") } else { folder });
            }
        }
        anyhow::bail!("the kubelet has no folder for that volume; use an emptyDir or a ConfigMap")
    }
}

/// Finds a file without opening it for reading, which could wait or start a device. Links, which
/// every ConfigMap has, are followed only within the volume, even if the pod swaps them meanwhile.
fn open_within(volume: &Path, path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut found = openat(CWD, volume, flags, Mode::empty())?;
    for part in HostRoot::new(volume).resolve(path).components() {
        if let Component::Normal(name) = part {
            found = openat(&found, name, flags, Mode::empty())?;
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use rustix::fs::mknodat;
    use serde_json::{Value, json};

    use super::*;
    use crate::host::root::tests::node_with;

    const GUARD: &str = "/.tranche/lib/libtranche_guard.so\n";
    const VOLUME: &str = "/kubelet/volumes/kubernetes.io~empty-dir/etc";

    fn list_of(volume: Value, sub_path: Option<&str>) -> PreloadSource {
        let moved = json!({"name": "etc", "mountPath": POD_PRELOAD_FILE, "subPath": sub_path});
        let containers = json!([{"name": "other"}, {"name": "app", "volumeMounts": [moved]}]);
        let pod = json!({"spec": {"containers": containers, "volumes": [volume]}});
        let pod = serde_json::from_value(pod).unwrap();
        assert_eq!(PreloadSource::of(&pod, "other"), None);
        PreloadSource::of(&pod, "app").unwrap()
    }

    fn written(list: &PreloadSource, host: &HostRoot) -> Result<String> {
        list.write(host, &host.view("/kubelet"), &host.view("/state"))?;
        Ok(host.read("/state/app.preload").unwrap())
    }

    fn from_volume(files: &[(&str, &str)]) -> Result<String> {
        let paths: Vec<_> = files
            .iter()
            .map(|(name, _)| format!("{VOLUME}/{name}"))
            .collect();
        let mut all: Vec<_> = paths
            .iter()
            .zip(files)
            .map(|(path, (_, contents))| (path.as_str(), *contents))
            .collect();
        all.push(("/secret", "password"));
        let (_root, host) = node_with(&all);
        written(
            &list_of(json!({"name": "etc", "emptyDir": {}}), Some("list")),
            &host,
        )
    }

    #[test]
    fn the_pods_libraries_come_before_the_guard_and_cannot_hide_it() {
        let list = from_volume(&[("list", "# why\n/a.so:/b.so\t/c.so\0 # no newline")]);
        assert_eq!(list.unwrap(), format!("/a.so\n/b.so\n/c.so\n{GUARD}"));
    }

    #[test]
    fn a_config_map_a_csi_volume_and_a_file_of_the_node_are_read() {
        let traced = format!("/a.so\n{GUARD}");
        let links = [
            ("list", "->..data/list"),
            ("..data", "->..1"),
            ("..1/list", "/a.so"),
        ];
        assert_eq!(from_volume(&links).unwrap(), traced);

        let csi = "/kubelet/volumes/kubernetes.io~csi/etc/mount/list";
        let (_root, host) = node_with(&[(csi, "/a.so"), ("/opt/list", "->/l"), ("/l", "/a.so")]);
        assert_eq!(
            written(&list_of(json!({"name": "etc"}), Some("list")), &host).unwrap(),
            traced
        );
        let of_node = list_of(
            json!({"name": "etc", "hostPath": {"path": "/opt/list"}}),
            None,
        );
        assert_eq!(written(&of_node, &host).unwrap(), traced);
    }

    #[test]
    fn a_missing_list_or_a_link_out_of_the_volume_gives_the_guard_alone() {
        let (outside, _) = node_with(&[("/secret", "password")]);
        let absolute = format!("->{}/secret", outside.path().display());
        for file in [
            ("other", ""),
            ("list/folder", ""),
            ("list", "->../../../../secret"),
            ("list", "->/secret"),
            ("list", &absolute),
        ] {
            assert_eq!(from_volume(&[file]).unwrap(), GUARD, "{file:?}");
        }
    }

    #[test]
    fn a_pipe_a_loop_of_links_and_a_huge_file_are_refused() {
        let refusal = |result: Result<String>| format!("{:#}", result.unwrap_err());
        assert!(refusal(from_volume(&[("list", &"x".repeat(65 << 10))])).contains("over 64 KiB"));
        assert!(refusal(from_volume(&[("list", "->list")])).contains("not a regular file"));

        let (_root, host) = node_with(&[(&format!("{VOLUME}/other"), "")]);
        mknodat(
            CWD,
            host.view(VOLUME).join("list"),
            FileType::Fifo,
            Mode::RWXU,
            0,
        )
        .unwrap();
        let list = list_of(json!({"name": "etc"}), Some("list"));
        assert!(refusal(written(&list, &host)).contains("volume etc: it is not a regular file"));
        assert_eq!(host.read("/state/app.preload").unwrap(), GUARD);
    }
}
