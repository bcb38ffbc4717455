//! What the manifests of each project are translated into.

use clap::Parser;
use serde_json::json;

use super::*;

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    settings: CompatSettings,
}

/// The annotations that a pod ends with and the warnings, or else the problems.
fn translated(
    flags: &str,
    annotations: Value,
    limits: &[Value],
) -> Result<(Value, String), String> {
    let settings = Flags::parse_from(format!("x {flags}").split(' ')).settings;
    let containers = limits.iter().zip(["a", "b"]).map(
        |(limits, name)| json!({"name": name, "resources": {"limits": limits, "requests": limits}}),
    );
    let mut pod = json!({"metadata": {"annotations": annotations}, "spec": {"containers": containers.collect::<Vec<_>>()}});
    let warnings = translate(&settings, &mut pod).map_err(|problems| problems.to_string())?;
    let mut again = pod.clone();
    translate(&settings, &mut again).unwrap();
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

/// As in Volcano's `pkg/scheduler/api/devices/nvidia/vgpu`, of August 2026.
#[test]
fn volcano_has_lists_of_cards_and_prefers_a_percentage() {
    let annotations = json!({
        "nvidia.com/use-gputype": "H100",
        "volcano.sh/vgpu-nouse-gpuuuid": "GPU-1",
        "nvidia.com/use-gpuuuid": "GPU-2",
    });
    let limits =
        json!({"volcano.sh/vgpu-memory": "1024", "volcano.sh/vgpu-memory-percentage": "5"});
    let (ours, warnings) = translated("--peer=volcano", annotations, &[limits]).unwrap();
    let expected = json!({
        "gpu-memory.tranche.dev/a": "5%",
        "tranche.dev/gpu-model": "H100",
        "tranche.dev/gpu-uuids": "!GPU-1",
    });
    assert_eq!(ours, expected);
    let ignored: Vec<_> = warnings
        .lines()
        .filter_map(|line| line.split(' ').next())
        .collect();
    assert_eq!(
        ignored,
        ["volcano.sh/vgpu-memory", "nvidia.com/use-gpuuuid"]
    );
}

#[test]
fn kais_request_and_limit_make_an_elastic_pool() {
    const REQUEST: &str = "nvidia.com/container.a.gpu-memory.request";
    const LIMIT: &str = "nvidia.com/container.a.gpu-memory.limit";
    let of_pod = |share, limit| json!({"tranche.dev/gpu-memory": share, "tranche.dev/gpu-memory-limit": limit, "tranche.dev/containers": "a"});
    let containers = [json!({}), json!({})];
    for (theirs, ours) in [
        (
            json!({REQUEST: "4G", LIMIT: "8589934592"}),
            json!({"gpu-memory.tranche.dev/a": "4G", "gpu-memory-limit.tranche.dev/a": "8589934592B"}),
        ),
        (
            json!({LIMIT: "8Gi"}),
            json!({"gpu-memory.tranche.dev/a": "8Gi"}),
        ),
        (
            json!({"gpu-memory": "4000", LIMIT: "80G"}),
            of_pod("4000Mi", "80G"),
        ),
        (
            json!({"gpu-fraction": "0.5", "kai.scheduler/container.a.gpu-memory.portion.limit": "1"}),
            of_pod("0.5", "1.0"),
        ),
    ] {
        assert_eq!(
            translated("--peer=kai", theirs, &containers),
            Ok((ours, String::new()))
        );
    }
    for (theirs, why) in [
        (
            json!({"gpu-memory": "4000", REQUEST: "4G"}),
            "remove one of the two",
        ),
        (
            json!({"gpu-memory": "4000", "gpu-fraction-container-name": "b", LIMIT: "8G"}),
            "the same container",
        ),
        (
            json!({"nvidia.com/container.a.gpu-memory.requests": "4G"}),
            "is not supported",
        ),
    ] {
        assert!(
            translated("--peer=kai", theirs, &containers)
                .unwrap_err()
                .contains(why)
        );
    }
}

#[test]
fn cores_are_a_weight_and_under_force_a_limit_too() {
    let flags = ["x", "--peer=hami", "--peer=volcano", "--peer-compute"];
    let settings = Flags::parse_from(flags).settings;
    let hami = json!({"nvidia.com/gpumem": "1024", "nvidia.com/gpucores": "30"});
    let urgent = json!({"nvidia.com/gpumem": "1024", "nvidia.com/priority": "0"});
    let volcano = json!({"volcano.sh/vgpu-memory": "1024", "volcano.sh/vgpu-cores": "20"});
    for (limits, policy, expected) in [
        (vec![&hami], "", json!(["30", null, null])),
        (vec![&hami], "FORCE", json!(["30", "30%", null])),
        (vec![&hami], "disable", json!([null, null, null])),
        (vec![&hami, &urgent], "", json!(["30", null, "latency"])),
        (
            vec![&volcano, &volcano],
            "force",
            json!(["40", "40%", null]),
        ),
    ] {
        let env = json!([{"name": "GPU_CORE_UTILIZATION_POLICY", "value": policy}]);
        let named = limits.iter().zip(["a", "b"]);
        let containers = named.map(
            |(limits, name)| json!({"name": name, "env": env, "resources": {"limits": limits}}),
        );
        let mut pod = json!({"spec": {"containers": containers.collect::<Vec<_>>()}});
        assert_eq!(translate(&settings, &mut pod).unwrap(), [""; 0]);
        let found = ["weight", "limit", "class"]
            .map(|key| &pod["metadata"]["annotations"][format!("tranche.dev/compute-{key}")]);
        assert_eq!(json!(found), expected);
    }
}
