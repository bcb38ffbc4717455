//! Whether the host has room for a parked pool's copy. The copy counts against the memory cgroup of each
//! process, so parking must lead neither to an out-of-memory kill nor to the kubelet's evictions.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use tranche_core::Bytes;

/// What a container keeps for the driver's own records, and for running on.
const CGROUP_MARGIN: Bytes = Bytes::mib(256);
/// The node keeps this part of its memory available, which is well above the kubelet's default threshold.
const NODE_MARGIN_DIVISOR: u64 = 20;

/// The files of cgroup v2 and of v1: the limits, the use, and the key of the page cache that can be dropped.
const VERSIONS: [(&[&str], &str, &str); 2] = [
    (
        &["memory.max", "memory.high"],
        "memory.current",
        "inactive_file",
    ),
    (
        &["memory.limit_in_bytes"],
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
];

/// `copies` are what each of a pod's processes would add, with the folder of its cgroup.
pub fn check_cgroups(pod_folder: &Path, copies: &[(PathBuf, Bytes)]) -> Result<(), String> {
    let mut by_folder = BTreeMap::<&Path, Bytes>::new();
    for (folder, bytes) in copies {
        for folder in folder
            .ancestors()
            .take_while(|it| it.starts_with(pod_folder))
        {
            *by_folder.entry(folder).or_default() += *bytes;
        }
    }
    for (folder, copy) in by_folder {
        if let Some((limit, used)) = limit_and_use(folder)
            && used + copy + CGROUP_MARGIN > limit
        {
            return Err(format!(
                "its memory limit of {limit} has no room for a copy of its GPU memory. Raise the \
                 container's resources.limits.memory by its GPU memory limit and {CGROUP_MARGIN} more"
            ));
        }
    }
    Ok(())
}

/// `copies` is the sum of those that are under way, and the new one. `meminfo` is `/proc/meminfo`.
pub fn check_node(meminfo: &str, copies: Bytes) -> Result<(), String> {
    let kib = |key| Bytes(figure(meminfo, key).unwrap_or(0) << 10);
    if copies + Bytes(kib("MemTotal:").0 / NODE_MARGIN_DIVISOR) > kib("MemAvailable:") {
        return Err("the node has too little free memory for a copy of its GPU memory".into());
    }
    Ok(())
}

/// None for a cgroup with no limit.
fn limit_and_use(folder: &Path) -> Option<(Bytes, Bytes)> {
    let read = |name: &str| fs::read_to_string(folder.join(name)).ok();
    let number = |name: &&str| read(name)?.trim().parse::<u64>().ok();
    VERSIONS.iter().find_map(|(limits, usage, cache)| {
        let limit = limits.iter().filter_map(number).min()?;
        let cache = figure(&read("memory.stat")?, cache).unwrap_or(0);
        Some((Bytes(limit), Bytes(number(usage)?) - Bytes(cache)))
    })
}

fn figure(text: &str, key: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next() == Some(key)).then(|| words.next()?.parse().ok())?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::root::tests::node_with;

    const GIB: &str = "1073741824\n";

    fn fits(files: &[(&str, &str)], copies_mib: [u64; 2]) -> bool {
        let (root, _) = node_with(files);
        let pod = root.path().join("pod");
        let copies = [("a", copies_mib[0]), ("b", copies_mib[1])];
        let copies = copies.map(|(name, mib)| (pod.join(name), Bytes::mib(mib)));
        check_cgroups(&pod, &copies).is_ok()
    }

    #[test]
    fn a_copy_must_fit_its_container_beside_what_cannot_be_dropped() {
        let v2 = [
            ("/pod/a/memory.max", GIB),
            ("/pod/a/memory.high", "max\n"),
            ("/pod/a/memory.current", GIB),
            ("/pod/a/memory.stat", "anon 5\ninactive_file 536870912\n"),
        ];
        let v1 = [
            ("/pod/a/memory.limit_in_bytes", GIB),
            ("/pod/a/memory.usage_in_bytes", GIB),
            (
                "/pod/a/memory.stat",
                "inactive_file 0\ntotal_inactive_file 536870912\n",
            ),
        ];
        for files in [&v2[..], &v1] {
            assert!(fits(files, [256, 9000]) && !fits(files, [257, 0]));
        }
    }

    #[test]
    fn the_copies_of_all_containers_must_fit_their_pod() {
        let files = [
            ("/pod/memory.max", GIB),
            ("/pod/memory.current", "0\n"),
            ("/pod/memory.stat", ""),
            ("/pod/a/memory.max", "max\n"),
        ];
        assert!(fits(&files, [384, 384]) && !fits(&files, [384, 385]));
    }

    #[test]
    fn the_node_keeps_a_twentieth_of_its_memory() {
        let meminfo = "MemTotal:  20480 kB\nMemFree: 1 kB\nMemAvailable:   4096 kB\n";
        assert!(check_node(meminfo, Bytes::mib(3)).is_ok());
        assert!(check_node(meminfo, Bytes::mib(4)).is_err());
    }
}
