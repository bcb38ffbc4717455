//! What peers say in annotations and labels.

use tranche_api::names::{CONTAINERS, GPU_MEMORY, GPU_MODEL, GPU_UUIDS, GPUS, POLICY};

use super::{Peer, Translation};

/// Whether an annotation is a peer's. The chart's `tranche.isPeerPod` says the same of HAMi's.
pub fn is_setting_of(peer: Peer, key: &str) -> bool {
    let starts: &[&str] = match peer {
        Peer::Hami => &[
            "hami.io/",
            "nvidia.com/use-gpu",
            "nvidia.com/nouse-gpu",
            "nvidia.com/numa-bind",
            "nvidia.com/vgpu-mode",
        ],
        Peer::Kai => &["kai.scheduler/", "nvidia.com/container."],
        Peer::Volcano => &[
            "volcano.sh/",
            "scheduling.volcano.sh/",
            "scheduling.k8s.io/group-name",
        ],
        Peer::Aliyun => &["aliyun.com/gpu"],
    };
    starts.iter().any(|start| key.starts_with(start))
}

impl Translation<'_> {
    /// Says whether the pod is one of KAI's.
    pub(super) fn read_kai(&mut self) -> bool {
        let get = |key: &str| self.annotations.get(key).map(|text| text.trim().to_owned());
        let (source, size) = match (get("gpu-memory"), get("gpu-fraction")) {
            (Some(mib), None) if mib.bytes().all(|byte| byte.is_ascii_digit()) => {
                ("gpu-memory", format!("{mib}Mi"))
            }
            (Some(size), None) => ("gpu-memory", size),
            (None, Some(fraction)) => ("gpu-fraction", fraction),
            (Some(_), Some(_)) => {
                self.problems.push(
                    "the pod has both gpu-memory and gpu-fraction; remove one of the two".into(),
                );
                return false;
            }
            (None, None) => {
                let mut keys = self.annotations.keys();
                let sizes = keys.find(|key| {
                    key.starts_with("nvidia.com/container.") && key.contains(".gpu-memory.")
                });
                self.problems.extend(sizes.map(|key| {
                    format!("{key} cannot be read; write gpu-memory.tranche.dev/<container>")
                }));
                return false;
            }
        };
        let rest = [
            ("gpu-fraction-num-devices", GPUS),
            ("gpu-fraction-container-name", CONTAINERS),
        ];
        let rest = rest.map(|(theirs, ours)| get(theirs).map(|value| (ours, value, theirs)));
        self.set(GPU_MEMORY, &size, source);
        rest.into_iter()
            .flatten()
            .for_each(|(ours, value, theirs)| self.set(ours, &value, theirs));
        true
    }

    /// For a pod that is known to be a peer's.
    pub(super) fn read_settings(&mut self, peer: Peer) {
        let mut unread = self.annotations.clone();
        unread.retain(|key, _| is_setting_of(peer, key));
        for (ours, kind) in [(GPU_MODEL, "gputype"), (GPU_UUIDS, "gpuuuid")] {
            let lists = [("use", ""), ("nouse", "!")].map(|(verb, mark)| {
                let list = unread
                    .remove(&format!("nvidia.com/{verb}-{kind}"))
                    .unwrap_or_default();
                let entries = list
                    .split(',')
                    .map(str::trim)
                    .filter(|entry| !entry.is_empty());
                entries
                    .map(|entry| format!("{mark}{entry}"))
                    .collect::<Vec<_>>()
            });
            let list = lists.concat().join(",");
            if !list.is_empty() {
                self.set(ours, &list, &format!("nvidia.com/use-{kind}"));
            }
        }
        for key in [
            "hami.io/gpu-scheduler-policy",
            "hami.io/node-scheduler-policy",
        ] {
            if let Some(policy @ ("binpack" | "spread")) = unread.get(key).cloned().as_deref() {
                self.set(POLICY, policy, key);
                unread.remove(key);
            }
        }
        let labels = self.pod["metadata"]["labels"]
            .as_object()
            .into_iter()
            .flat_map(|all| all.keys());
        let labels: Vec<_> = labels
            .filter(|key| is_setting_of(peer, key))
            .cloned()
            .collect();
        for key in unread.keys().chain(&labels).take(16) {
            let why = if key.contains("queue") {
                "use a GpuMemoryQuota"
            } else {
                "Tranche has nothing like it"
            };
            self.ignore(key, why);
        }
        let (scheduler, has_gangs) = match peer {
            Peer::Hami => ("hami-scheduler", false),
            Peer::Kai => ("kai-scheduler", true),
            Peer::Volcano => ("volcano", true),
            Peer::Aliyun => return,
        };
        if self.pod["spec"]["schedulerName"] == scheduler {
            self.pod["spec"]["schedulerName"] = "default-scheduler".into();
            if has_gangs {
                self.ignore(
                    &format!("schedulerName {scheduler}"),
                    "its queues and gangs do not apply to pods with shares",
                );
            }
        }
    }
}
