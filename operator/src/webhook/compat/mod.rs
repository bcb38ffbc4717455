//! Reading manifests that were written for other projects, by rewriting them in our own terms.

mod annotations;
mod resources;

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use tranche_api::request::Problems;
use tranche_core::Share;

/// A project whose manifests can be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Peer {
    /// HAMi
    Hami,
    /// KAI Scheduler
    Kai,
    /// Volcano vGPU
    Volcano,
    /// Aliyun gpushare
    Aliyun,
}

/// The peers that are on, and what only their own settings say.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Peers {
    /// A project whose manifests to accept; may be repeated
    #[arg(long = "peer", value_enum, value_name = "PEER")]
    on: Vec<Peer>,
    /// Whether nvidia.com/gpu alone asks for all of a shared card, as it does under HAMi
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set)]
    hami_bare_gpus: bool,
    /// The MiB in one unit of nvidia.com/gpumem
    #[arg(long, default_value_t = 1)]
    hami_memory_factor: u32,
    /// The MiB in one unit of volcano.sh/vgpu-memory
    #[arg(long, default_value_t = 1)]
    volcano_memory_factor: u32,
    /// The MiB in one unit of aliyun.com/gpu-mem
    #[arg(long, default_value_t = 1024)]
    aliyun_memory_factor: u32,
}

/// One pod or template, as it is rewritten.
struct Translation<'a> {
    pod: &'a mut Value,
    /// As they were.
    annotations: BTreeMap<String, String>,
    warnings: Vec<String>,
    problems: Vec<String>,
}

impl Peers {
    /// Rewrites a pod or a template, and warns of each key that has no effect. A second pass changes
    /// nothing more.
    pub fn translate(&self, pod: &mut Value) -> Result<Vec<String>, Problems> {
        let annotations =
            BTreeMap::deserialize(&pod["metadata"]["annotations"]).unwrap_or_default();
        let mut work = Translation {
            pod,
            annotations,
            warnings: Vec::new(),
            problems: Vec::new(),
        };
        for &peer in &self.on {
            let is_theirs = match peer {
                Peer::Kai => work.read_kai(),
                _ => work.read_resources(peer, self),
            };
            if is_theirs {
                work.read_settings(peer);
            }
        }
        if work.problems.is_empty() {
            Ok(work.warnings)
        } else {
            Err(Problems(work.problems))
        }
    }
}

impl Translation<'_> {
    /// Sets one of our annotations, unless the pod has it already.
    fn set(&mut self, key: &str, value: &str, source: &str) {
        let slot = &mut self.pod["metadata"]["annotations"][key];
        let is_same = |own: &str| {
            own == value
                || own
                    .parse::<Share>()
                    .is_ok_and(|own| value.parse() == Ok(own))
        };
        match slot.as_str() {
            None => *slot = value.into(),
            Some(own) if is_same(own) => {}
            Some(_) => self
                .warnings
                .push(format!("{source} is ignored, because {key} says otherwise")),
        }
    }

    fn ignore(&mut self, key: &str, why: &str) {
        self.warnings.push(format!("{key} is ignored: {why}"));
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use serde_json::json;

    use super::*;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        peers: Peers,
    }

    /// The annotations that a pod ends with and the warnings, or else the problems.
    fn translated(
        flags: &str,
        annotations: Value,
        limits: &[Value],
    ) -> Result<(Value, String), String> {
        let peers = Flags::parse_from(format!("x {flags}").split(' ')).peers;
        let containers = limits
            .iter()
            .zip(["a", "b"])
            .map(|(it, name)| json!({"name": name, "resources": {"limits": it, "requests": it}}));
        let mut pod = json!({"metadata": {"annotations": annotations}, "spec": {"containers": containers.collect::<Vec<_>>()}});
        let warnings = peers
            .translate(&mut pod)
            .map_err(|problems| problems.to_string())?;
        let mut again = pod.clone();
        peers.translate(&mut again).unwrap();
        assert_eq!(again, pod);
        let mut ours = pod["metadata"]["annotations"]
            .as_object()
            .cloned()
            .unwrap_or_default();
        ours.retain(|key, _| key.contains("tranche"));
        Ok((ours.into(), warnings.join("\n")))
    }

    #[test]
    fn each_peers_units_give_the_same_size() {
        for (flags, limits, size) in [
            (
                "--peer=hami",
                json!({"nvidia.com/gpu": "1", "nvidia.com/gpumem": "3k"}),
                "3000Mi",
            ),
            (
                "--peer=hami --hami-memory-factor=4",
                json!({"nvidia.com/gpumem": "256"}),
                "1Gi",
            ),
            (
                "--peer=hami",
                json!({"nvidia.com/gpumem": "0", "nvidia.com/gpumem-percentage": "50"}),
                "50%",
            ),
            ("--peer=hami", json!({"nvidia.com/gpu": "1"}), "100%"),
            (
                "--peer=volcano --volcano-memory-factor=10",
                json!({"volcano.sh/vgpu-number": "1", "volcano.sh/vgpu-memory": "300"}),
                "3000Mi",
            ),
            (
                "--peer=volcano",
                json!({"volcano.sh/vgpu-number": "1"}),
                "100%",
            ),
            ("--peer=aliyun", json!({"aliyun.com/gpu-mem": "3"}), "3Gi"),
            (
                "--peer=aliyun --aliyun-memory-factor=1",
                json!({"aliyun.com/gpu-mem": "512"}),
                "512Mi",
            ),
        ] {
            let expected = (json!({"gpu-memory.tranche.dev/a": size}), String::new());
            assert_eq!(translated(flags, json!(null), &[limits]), Ok(expected));
        }
        let kai = json!({"gpu-memory": "2000", "gpu-fraction-num-devices": "2", "gpu-fraction-container-name": "b"});
        let expected = json!({"tranche.dev/gpu-memory": "2000Mi", "tranche.dev/gpus": "2", "tranche.dev/containers": "b"});
        assert_eq!(translated("--peer=kai", kai, &[]).unwrap().0, expected);
    }

    #[test]
    fn what_is_not_a_peers_is_left_alone() {
        let (whole, nothing) = (
            [json!({"nvidia.com/gpu": "1"})],
            Ok((json!({}), String::new())),
        );
        assert_eq!(
            translated("--peer=hami --hami-bare-gpus=false", json!({}), &whole),
            nothing
        );
        assert_eq!(
            translated("--peer=kai --peer=volcano", json!({}), &whole),
            nothing
        );
        assert_eq!(
            translated(
                "--peer=hami",
                json!({"gpu-memory": "1"}),
                &[json!({"nvidia.com/gpu": "0"})]
            ),
            nothing
        );
    }

    #[test]
    fn no_key_is_dropped_in_silence() {
        let annotations = json!({
            "nvidia.com/use-gputype": "A100,H100",
            "nvidia.com/nouse-gputype": "PCIE",
            "nvidia.com/numa-bind": "true",
            "hami.io/gpu-scheduler-policy": "spread",
            "hami.io/node-scheduler-policy": "binpack",
            "hami.io/new": "",
        });
        let limits = json!({"nvidia.com/gpu": "2", "nvidia.com/gpumem": "1024", "nvidia.com/gpumem-percentage": "5", "nvidia.com/gpucores": "30"});
        let (ours, warnings) = translated("--peer=hami", annotations, &[limits]).unwrap();
        let expected = json!({
            "gpu-memory.tranche.dev/a": "1Gi",
            "tranche.dev/gpus": "2",
            "tranche.dev/gpu-model": "A100,H100,!PCIE",
            "tranche.dev/policy": "spread",
        });
        assert_eq!(
            (ours, warnings.lines().count()),
            (expected, 5),
            "{warnings}"
        );

        let gpus = |count| json!({"nvidia.com/gpu": count});
        for (annotations, limits, why) in [
            (
                json!({}),
                vec![gpus("1"), gpus("2")],
                "the same number of cards",
            ),
            (
                json!({}),
                vec![json!({"nvidia.com/gpumem": "4Gi"})],
                "a plain number",
            ),
            (
                json!({"tranche.dev/gpu-memory": "1Gi"}),
                vec![gpus("1")],
                "remove one of the two",
            ),
            (
                json!({"gpu-memory": "1", "gpu-fraction": "0.5"}),
                vec![],
                "remove one of the two",
            ),
        ] {
            assert!(
                translated("--peer=hami --peer=kai", annotations, &limits)
                    .unwrap_err()
                    .contains(why)
            );
        }
    }
}
