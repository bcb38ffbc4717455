//! Which pod a process is in, from its `/proc/<pid>/cgroup`.

use std::path::{Path, PathBuf};

const UID_LENGTH: usize = 36;

#[derive(Debug, PartialEq)]
pub struct Membership {
    pub pod_uid: String,
    /// The folders of the pod's cgroup and, within it, the container's.
    pub folders: Vec<PathBuf>,
}

pub fn of_process(pid: u32) -> Option<Membership> {
    parse(&String::from_utf8_lossy(
        &std::fs::read(format!("/proc/{pid}/cgroup")).ok()?,
    ))
}

fn parse(file: &str) -> Option<Membership> {
    // Under cgroup v1 the kubelet may leave some hierarchies alone, but never this one.
    let hierarchies = file
        .lines()
        .filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let mut hierarchies =
        hierarchies.filter(|(controllers, _)| ["", "memory"].contains(controllers));
    hierarchies.find_map(|(controllers, path)| {
        let parts: Vec<_> = path.split('/').filter(|part| !part.is_empty()).collect();
        // The outermost counts: a pod that can make cgroups could give one a neighbour's name.
        let (depth, pod_uid) = parts
            .iter()
            .enumerate()
            .find_map(|(i, part)| Some((i, pod_uid(part)?)))?;
        let folder = |length| {
            Some(
                Path::new("/sys/fs/cgroup")
                    .join(controllers)
                    .join(parts.get(..length)?.join("/")),
            )
        };
        Some(Membership {
            pod_uid,
            folders: [depth + 1, depth + 2]
                .into_iter()
                .filter_map(folder)
                .collect(),
        })
    })
}

/// Reads cgroupfs's `pod<uid>`, or systemd's `kubepods-<class>-pod<uid with underscores>.slice`.
fn pod_uid(name: &str) -> Option<String> {
    let uid = match name.split_once(".slice") {
        Some((unit, _)) if unit.contains("kubepods") => {
            unit.rsplit_once("-pod")?.1.replace('_', "-")
        }
        _ => name.strip_prefix("pod")?.to_owned(),
    };
    // A static pod's UID has no dashes.
    let plausible = [32, UID_LENGTH].contains(&uid.len())
        && uid.chars().all(|c| c == '-' || c.is_ascii_hexdigit());
    plausible.then_some(uid)
}

#[cfg(test)]
mod tests {
    use super::*;

    const UID: &str = "0c9a8d74-9cb7-44dd-b98e-09fd62def2f4";

    #[test]
    fn every_layout_gives_the_pod() {
        let unit = UID.replace('-', "_");
        let neighbour = UID.replace('0', "1");
        for file in [
            format!("0::/kubepods/burstable/pod{UID}/abc"),
            format!("0::/../../pod{UID}/abc"),
            format!("0::/kubepods.slice/kubepods-pod{unit}.slice/cri-containerd-abc.scope"),
            format!("0::/kubelet.slice/kubelet-kubepods-besteffort-pod{unit}.slice/crio-abc.scope"),
            format!(
                "0::/system.slice/containerd.service/kubepods-burstable-pod{unit}.slice:cri-containerd:abc"
            ),
            format!("9:name=own:/pod{neighbour}\n4:memory:/kubepods/pod{UID}/abc\n0::/"),
            format!("0::/kubepods/pod{UID}/abc/kubepods/pod{neighbour}/def"),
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
