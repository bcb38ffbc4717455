//! Which pod a process is in, from its `/proc/<pid>/cgroup`.

use std::{
    collections::HashSet,
    fs,
    path::{Path, PathBuf},
};

const UID_LENGTH: usize = 36;
/// A static pod's UID has no dashes.
const STATIC_UID_LENGTH: usize = 32;

/// How deep a pod's cgroup can lie, as in `kubelet.slice/kubelet-kubepods.slice/<class>/<pod>`.
const MAX_DEPTH: u32 = 4;

/// The UID of the pod that a process is in.
pub fn pod_of_process(pid: u32) -> Option<String> {
    let file = fs::read(format!("/proc/{pid}/cgroup")).ok()?;
    parse(&String::from_utf8_lossy(&file))
}

/// The path of a process's memory cgroup below that of the pod `uid`, if it is in that pod.
pub fn path_within_pod(pid: u32, uid: &str) -> Option<PathBuf> {
    let file = fs::read(format!("/proc/{pid}/cgroup")).ok()?;
    let file = String::from_utf8_lossy(&file);
    let is_of_pod = |line: &&str| parse_hierarchy(line).is_some_and(|found| found == uid);
    let line = file.lines().find(is_of_pod)?;
    let from_pod = line.split('/').skip_while(|name| pod_uid(name).is_none());
    Some(from_pod.skip(1).collect())
}

/// The folder of a pod's cgroup, in the hierarchy that has the memory controller.
pub fn find_pod_folder(uid: &str) -> Option<PathBuf> {
    let root = Path::new("/sys/fs/cgroup");
    let is_v2 = root.join("cgroup.controllers").exists();
    find_under(
        &if is_v2 {
            root.into()
        } else {
            root.join("memory")
        },
        uid,
        MAX_DEPTH,
    )
}

fn find_under(folder: &Path, uid: &str, depth: u32) -> Option<PathBuf> {
    let mut entries = fs::read_dir(folder).ok()?.flatten();
    entries.find_map(|entry| {
        let name = entry.file_name().into_string().ok()?;
        let may_hold_pods = name.contains("kube") || ["burstable", "besteffort"].contains(&&*name);
        match pod_uid(&name) {
            Some(found) => (found == uid).then(|| entry.path()),
            None if may_hold_pods && depth > 1 => find_under(&entry.path(), uid, depth - 1),
            None => None,
        }
    })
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
    let uid = pod_of_process(pid)?;
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let is_zombie = String::from_utf8_lossy(&status).contains("\nState:\tZ");
    (!is_zombie).then_some(uid)
}

fn parse(file: &str) -> Option<String> {
    file.lines().find_map(parse_hierarchy)
}

/// Reads one line, which is `<number>:<controllers>:<path>`.
fn parse_hierarchy(line: &str) -> Option<String> {
    let (_number, rest) = line.split_once(':')?;
    let (controllers, path) = rest.split_once(':')?;
    // Under cgroup v1 the kubelet may leave some hierarchies alone, but never that of memory.
    if !["", "memory"].contains(&controllers) {
        return None;
    }
    // The outermost counts: a pod that can make cgroups could give one another pod's name.
    path.split('/').find_map(pod_uid)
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
    use crate::host::root::tests::node_with;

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
            assert_eq!(parse(&file).unwrap(), UID, "{file}");
        }
    }

    #[test]
    fn a_process_of_the_node_is_in_no_pod() {
        assert_eq!(parse("0::/system.slice/podman.service\n"), None);
    }

    #[test]
    fn a_pods_folder_is_found_in_each_layout_and_never_within_another_pods() {
        let unit = UID.replace('-', "_");
        let within_another = format!("/kubepods/pod{}/kubepods/pod{UID}/f", UID.replace('0', "1"));
        for folder in [
            format!("/kubepods/burstable/pod{UID}"),
            format!(
                "/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod{unit}.slice"
            ),
        ] {
            let (_root, host) = node_with(&[(&within_another, ""), (&format!("{folder}/f"), "")]);
            assert_eq!(
                find_under(&host.view("/"), UID, MAX_DEPTH),
                Some(host.view(&folder))
            );
        }
    }
}
