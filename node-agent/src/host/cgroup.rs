//! Which pod a process is in, from its `/proc/<pid>/cgroup`.

use std::{
    collections::HashSet,
    fs,
    path::{Path, PathBuf},
};

const UID_LENGTH: usize = 36;
/// A static pod's UID has no dashes.
const STATIC_UID_LENGTH: usize = 32;

/// The cgroups of a process that is in a pod.
#[derive(Debug, PartialEq)]
pub struct PodCgroup {
    pub pod_uid: String,
    /// The folders of the pod's cgroup and, within it, the container's.
    pub folders: Vec<PathBuf>,
}

pub fn of_process(pid: u32) -> Option<PodCgroup> {
    let file = fs::read(format!("/proc/{pid}/cgroup")).ok()?;
    parse(&String::from_utf8_lossy(&file))
}

/// The UIDs of the pods that have a process on the node. A pod's sandbox is one, and outlasts its
/// containers.
pub fn pods_with_processes() -> HashSet<String> {
    let Ok(entries) = fs::read_dir("/proc") else {
        return HashSet::new();
    };
    entries
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter_map(pod_of_live_process)
        .collect()
}

fn pod_of_live_process(pid: u32) -> Option<String> {
    let uid = of_process(pid)?.pod_uid;
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let is_zombie = String::from_utf8_lossy(&status).contains("\nState:\tZ");
    (!is_zombie).then_some(uid)
}

fn parse(file: &str) -> Option<PodCgroup> {
    file.lines().find_map(parse_hierarchy)
}

/// Reads one line, which is `<number>:<controllers>:<path>`.
fn parse_hierarchy(line: &str) -> Option<PodCgroup> {
    let (_number, rest) = line.split_once(':')?;
    let (controllers, path) = rest.split_once(':')?;
    // Under cgroup v1 the kubelet may leave some hierarchies alone, but never that of memory.
    if !["", "memory"].contains(&controllers) {
        return None;
    }
    let parts: Vec<_> = path.split('/').filter(|part| !part.is_empty()).collect();
    // The outermost counts: a pod that can make cgroups could give one another pod's name.
    let (depth, pod_uid) = parts
        .iter()
        .enumerate()
        .find_map(|(depth, part)| Some((depth, pod_uid(part)?)))?;
    let hierarchy = Path::new("/sys/fs/cgroup").join(controllers);
    let folders = [depth, depth + 1]
        .into_iter()
        .filter_map(|last| Some(hierarchy.join(parts.get(..=last)?.join("/"))))
        .collect();
    Some(PodCgroup { pod_uid, folders })
}

/// Reads cgroupfs's `pod<uid>`, or systemd's `kubepods-<class>-pod<uid with underscores>.slice`.
fn pod_uid(name: &str) -> Option<String> {
    let uid = match name.split_once(".slice") {
        Some((unit, _)) if unit.contains("kubepods") => {
            let (_, uid) = unit.rsplit_once("-pod")?;
            uid.replace('_', "-")
        }
        _ => name.strip_prefix("pod")?.to_owned(),
    };
    let is_plausible = [STATIC_UID_LENGTH, UID_LENGTH].contains(&uid.len())
        && uid
            .bytes()
            .all(|byte| byte == b'-' || byte.is_ascii_hexdigit());
    is_plausible.then_some(uid)
}

#[cfg(test)]
mod tests {
    use super::*;

    const UID: &str = "0c9a8d74-9cb7-44dd-b98e-09fd62def2f4";

    #[test]
    fn every_layout_gives_the_pod() {
        let unit = UID.replace('-', "_");
        let other_pod = UID.replace('0', "1");
        for file in [
            format!("0::/kubepods/burstable/pod{UID}/abc"),
            format!("0::/../../pod{UID}/abc"),
            format!("0::/kubepods.slice/kubepods-pod{unit}.slice/cri-containerd-abc.scope"),
            format!("0::/kubelet.slice/kubelet-kubepods-besteffort-pod{unit}.slice/crio-abc.scope"),
            format!(
                "0::/system.slice/containerd.service/kubepods-burstable-pod{unit}.slice:cri-containerd:abc"
            ),
            format!("9:name=own:/pod{other_pod}\n4:memory:/kubepods/pod{UID}/abc\n0::/"),
            format!("0::/kubepods/pod{UID}/abc/kubepods/pod{other_pod}/def"),
        ] {
            assert_eq!(parse(&file).unwrap().pod_uid, UID, "{file}");
        }
    }

    #[test]
    fn a_process_of_the_node_is_in_no_pod() {
        assert_eq!(parse("0::/system.slice/podman.service\n"), None);
    }

    #[test]
    fn the_folders_are_the_pods_and_the_containers() {
        let pod = PathBuf::from(format!("/sys/fs/cgroup/kubepods/pod{UID}"));
        assert_eq!(
            parse(&format!("0::/kubepods/pod{UID}/abc/inner"))
                .unwrap()
                .folders,
            [pod.clone(), pod.join("abc")]
        );
    }
}
