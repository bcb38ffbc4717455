//! What pods ask for, from the annotations and resources that users write.

use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use tranche_api::{
    containers,
    request::{Request, near_misses},
};

fn pod(annotations: Value) -> Pod {
    let pod = json!({
        "metadata": {"annotations": annotations},
        "spec": {
            "initContainers": [{"name": "fetch"}, {"name": "log", "restartPolicy": "Always"}],
            "containers": [{"name": "istio-proxy"}, {"name": "app"}, {"name": "aux"}],
        },
    });
    serde_json::from_value(pod).unwrap()
}

/// Each pool as `containers share first..=last`, or the problems.
fn read(pod: &Pod) -> Result<Vec<String>, String> {
    let request = Request::read(&pod.metadata, pod.spec.as_ref().unwrap())
        .map_err(|problems| problems.to_string())?;
    let pools = request.pools.iter();
    Ok(pools
        .map(|pool| {
            format!(
                "{} {} {:?}",
                pool.containers.join(","),
                pool.need.share,
                pool.need.stages
            )
        })
        .collect())
}

#[test]
fn the_share_goes_to_the_application() {
    assert_eq!(
        read(&pod(json!({"tranche.dev/gpu-memory": "4Gi"}))).unwrap(),
        ["app 4Gi 2..=2"]
    );
    let chosen =
        json!({"tranche.dev/gpu-memory": "0.25", "kubectl.kubernetes.io/default-container": "aux"});
    assert_eq!(read(&pod(chosen)).unwrap(), ["aux 25% 2..=2"]);
}

#[test]
fn a_sidecar_that_istio_has_made_the_default_container_gets_no_share() {
    let annotations = json!({
        "tranche.dev/gpu-memory": "4Gi",
        "kubectl.kubernetes.io/default-container": "istio-proxy",
    });
    assert_eq!(read(&pod(annotations)).unwrap(), ["app 4Gi 2..=2"]);
}

#[test]
fn lists_are_read_however_they_are_spaced() {
    for list in [
        "fetch,app",
        " app , fetch,",
        "app fetch",
        "fetch\r\napp\n",
        "app,app;fetch",
    ] {
        let annotations = json!({"tranche.dev/gpu-memory": "4Gi", "tranche.dev/containers": list});
        assert_eq!(read(&pod(annotations)).unwrap(), ["app,fetch 4Gi 0..=2"]);
    }
}

#[test]
fn a_container_can_have_a_pool_of_its_own() {
    let annotations = json!({
        "tranche.dev/gpu-memory": "4Gi",
        "gpu-memory.tranche.dev/app": "1Gi",
        "gpu-memory.tranche.dev/fetch": "2Gi",
        "gpu-memory.tranche.dev/log": "3Gi",
    });
    let expected = [
        "app 1Gi 2..=2",
        "fetch 2Gi 0..=0",
        "log 3Gi 1..=2",
        "aux 4Gi 2..=2",
    ];
    assert_eq!(read(&pod(annotations)).unwrap(), expected);
}

#[test]
fn slices_ask_for_a_pool_where_no_annotation_does() {
    let mut pod = pod(json!({"tranche.dev/gpu-memory": "4Gi"}));
    let spec = pod.spec.as_mut().unwrap();
    for (container, slices) in spec.containers[1..].iter_mut().zip(["2", "1k"]) {
        container.resources =
            serde_json::from_value(json!({"limits": {"tranche.dev/slices": slices}})).unwrap();
    }
    assert_eq!(containers::pod_slices(spec), 1002);
    assert_eq!(read(&pod).unwrap(), ["app 4Gi 2..=2", "aux 250Gi 2..=2"]);
}

#[test]
fn other_peoples_keys_are_left_alone() {
    let annotations = json!({"tranche.example.com/owner": "x", "mytranche.dev/gpu": "y"});
    assert_eq!(read(&pod(annotations)).unwrap(), [""; 0]);
}

#[test]
fn mistakes_are_refused_with_what_to_write() {
    let size = "tranche.dev/gpu-memory";
    let list = "tranche.dev/containers";
    for (annotations, expected) in [
        (
            json!({"tranche.dev/gpu-memroy": "4Gi"}),
            "; write tranche.dev/gpu-memory",
        ),
        (
            json!({"Tranche.dev/GPU_Memory": "4Gi"}),
            "; write tranche.dev/gpu-memory",
        ),
        (
            json!({"tranche.io/gpu-memory": "4Gi"}),
            "; write tranche.dev/gpu-memory",
        ),
        (
            json!({"gpumemory.tranche.dev/app": "4Gi"}),
            "; write gpu-memory.tranche.dev/app",
        ),
        (
            json!({"gpu-memory.tranche.dev/ap": "4Gi"}),
            "no container \"ap\"; write one of: fetch, log",
        ),
        (
            json!({size: "4Gi", list: "app,nope"}),
            "no container \"nope\"",
        ),
        (json!({size: "4Gi", list: " "}), "is empty"),
        (json!({list: "app"}), "add tranche.dev/gpu-memory"),
        (
            json!({size: "300Mi", list: "app,aux"}),
            "write 512Mi or more",
        ),
        (
            json!({size: "4Gi", list: "app", "gpu-memory.tranche.dev/app": "1Gi"}),
            "remove one",
        ),
    ] {
        let message = read(&pod(annotations)).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_suggestion_means_what_was_written() {
    for (key, expected) in [
        (
            "tranche.dev/gpu-cores",
            "write tranche.dev/compute-weight or tranche.dev/compute-limit",
        ),
        (
            "tranche.dev/gpucores",
            "write tranche.dev/compute-weight or tranche.dev/compute-limit",
        ),
        ("tranche.dev/gpu-mem", "write tranche.dev/gpu-memory"),
        ("tranche.dev/vram", "write tranche.dev/gpu-memory"),
        ("tranche.dev/gpu-count", "write tranche.dev/gpus"),
        ("tranche.dev/gpu-type", "write tranche.dev/gpu-model"),
        (
            "gpu-memory.tranche.com/app",
            "write gpu-memory.tranche.dev/app",
        ),
        ("tranche.dev/quota", "write one of"),
        ("tranche.dev/priority", "write one of"),
    ] {
        let message = read(&pod(json!({key: "1"}))).unwrap_err();
        assert!(message.contains(&format!("; {expected}")), "{message}");
    }
}

#[test]
fn a_typo_in_the_domain_is_noticed() {
    let spec = pod(json!({})).spec.unwrap();
    for (key, expected) in [
        ("tranch.dev/gpu-memory", Some("tranche.dev/gpu-memory")),
        (
            "gpu-memory.trnache.dev/app",
            Some("gpu-memory.tranche.dev/app"),
        ),
        ("tranche.io/policy", Some("tranche.dev/policy")),
        ("tranche.dev/gpu-memory", None),
        ("volcano.sh/gpu-memory", None),
        ("google.dev/gpu-memory", None),
        ("tranche.example.com/policy", None),
    ] {
        let found = near_misses([key].into_iter(), &spec);
        assert_eq!(
            found.first().map(|(_, meant)| meant.as_str()),
            expected,
            "{key}"
        );
    }
}

#[test]
fn all_mistakes_are_reported_together() {
    let annotations =
        json!({"tranche.dev/gpu-memory": "4096", "gpu-memory.tranche.dev/aux": "150%"});
    assert_eq!(read(&pod(annotations)).unwrap_err().lines().count(), 2);
}

#[test]
fn an_allocator_needs_a_share_and_a_known_name() {
    for (annotations, expected) in [
        (
            json!({"tranche.dev/allocator": "shared"}),
            "add tranche.dev/gpu-memory",
        ),
        (
            json!({"tranche.dev/gpu-memory": "4Gi", "tranche.dev/allocator": "rmm"}),
            "write shared or",
        ),
        (
            json!({"tranche.dev/gpu-memory": "4Gi", "tranche.dev/alocator": "shared"}),
            "write tranche.dev/allocator",
        ),
    ] {
        let problems = read(&pod(annotations)).unwrap_err();
        assert!(problems.contains(expected), "{problems}");
    }
}

fn request(key: &str, value: &str) -> Result<Request, String> {
    let pod = pod(json!({"tranche.dev/gpu-memory": "4Gi", format!("tranche.dev/{key}"): value}));
    Request::read(&pod.metadata, pod.spec.as_ref().unwrap())
        .map_err(|problems| problems.to_string())
}

#[test]
fn settings_are_read_as_people_type_them() {
    let uuid = "GPU-5173a37b-f1a8-d2a4-c3c7-dce85192ca2a";
    let (upper, listed) = (uuid.to_uppercase(), format!("[\"{uuid}\"],\r\n"));
    for (key, spellings) in [
        ("gpus", ["2", " 2\n", "+2", "02"]),
        ("policy", ["pack", "Pack ", "binpack", "PACK"]),
        (
            "gpu-model",
            [
                "A100 80GB,!T4",
                " A100 80GB ; ! T4,",
                "A100 80GB\r\n!T4",
                "[A100 80GB, '!T4']",
            ],
        ),
        ("gpu-uuids", [uuid, &upper, &uuid[4..], &listed]),
    ] {
        let read = spellings.map(|text| request(key, text).unwrap());
        assert!(read.iter().all(|request| *request == read[0]), "{read:?}");
        assert_ne!(read[0], request("containers", "app").unwrap());
    }
    let selector = request("gpu-model", "A100, !40GB").unwrap().selector;
    let models = [
        "NVIDIA A100-SXM4-80GB",
        "NVIDIA A100-PCIE-40GB",
        "NVIDIA A10",
    ];
    assert_eq!(
        models.map(|model| selector.accepts_model(model)),
        [true, false, false]
    );
}

#[test]
fn bad_settings_say_what_to_write() {
    for (key, value, expected) in [
        ("gpus", "0", "from 1 to 16"),
        ("gpus", "17", "from 1 to 16"),
        ("gpus", "1.5", "from 1 to 16"),
        ("gpu", "2", "write tranche.dev/gpus"),
        ("gpu-models", "T4", "write tranche.dev/gpu-model"),
        ("gpu-model", "", "is empty"),
        ("gpu-model", "*", "such as H100"),
        ("gpu-model", &"T4,".repeat(65), "more than 64"),
        ("gpu-uuids", "0,1", "not a card's UUID"),
        ("policy", "tight", "write pack or spread"),
        ("apart", "app=web", "the key alone"),
    ] {
        let message = request(key, value).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn slices_are_divided_among_the_cards() {
    let mut pod = pod(json!({"tranche.dev/gpus": "2"}));
    assert!(
        read(&pod)
            .unwrap_err()
            .contains("tranche.dev/gpus needs a share")
    );
    let mut with = |slices| {
        pod.spec.as_mut().unwrap().containers[1].resources =
            serde_json::from_value(json!({"limits": {"tranche.dev/slices": slices}})).unwrap();
        read(&pod)
    };
    assert_eq!(with("32").unwrap(), ["app 4Gi 2..=2"]);
    assert!(with("33").unwrap_err().contains("write 34"));
}

#[test]
fn a_limit_makes_its_own_pool_elastic() {
    let pod = pod(json!({
        "tranche.dev/gpu-memory": "0%",
        "tranche.dev/gpu-memory-limit": "20 GiB",
        "tranche.dev/park-after": "10m",
        "gpu-memory.tranche.dev/aux": "1Gi",
        "gpu-memory-limit.tranche.dev/aux": "0.5",
        "gpu-memory.tranche.dev/fetch": "1Gi",
    }));
    let request = Request::read(&pod.metadata, pod.spec.as_ref().unwrap()).unwrap();
    let describe = |need: &tranche_core::fit::PoolRequest| match need.elastic {
        Some(elastic) => format!("{} {} {:?}", need.share, elastic.limit, elastic.park_after),
        None => need.share.to_string(),
    };
    let pools: Vec<_> = request.needs().iter().map(describe).collect();
    assert_eq!(pools, ["1Gi 50% None", "1Gi", "0 20Gi Some(600s)"]);
}

#[test]
fn mistakes_in_an_elastic_pool_come_with_the_fix() {
    const SHARE: &str = "tranche.dev/gpu-memory";
    const LIMIT: &str = "tranche.dev/gpu-memory-limit";
    const PARK: &str = "tranche.dev/park-after";
    for (annotations, said) in [
        (
            json!({SHARE: "4Gi", LIMIT: "2Gi"}),
            "2Gi is less than the share of 4Gi; write 4Gi or more",
        ),
        (json!({SHARE: "50%", LIMIT: "0.25"}), "write 50% or more"),
        (json!({SHARE: "0", LIMIT: "0"}), "is no memory at all"),
        (json!({SHARE: "0", LIMIT: "20"}), "write 20Gi"),
        (json!({SHARE: "100Mi", LIMIT: "2Gi"}), "write 256Mi or more"),
        (json!({SHARE: "0"}), "or add tranche.dev/gpu-memory-limit"),
        (
            json!({LIMIT: "2Gi"}),
            "needs a share; add tranche.dev/gpu-memory with",
        ),
        (
            json!({SHARE: "1Gi", PARK: "1m"}),
            "needs a limit; add tranche.dev/gpu-memory-limit,",
        ),
        (
            json!({SHARE: "0", LIMIT: "2Gi", PARK: "10"}),
            "write 10s or 10m",
        ),
        (
            json!({SHARE: "1Gi", "gpu-memory-limit.tranche.dev/app": "2Gi"}),
            "add gpu-memory.tranche.dev/app",
        ),
        (
            json!({SHARE: "1Gi", "park-after.tranche.dev/ap": "1m"}),
            "has no container \"ap\"",
        ),
        (
            json!({SHARE: "1Gi", "tranche.dev/gpu-limit": "2Gi"}),
            "write tranche.dev/gpu-memory-limit",
        ),
        (
            json!({SHARE: "1Gi", "tranche.dev/idle-timeout": "1m"}),
            "write tranche.dev/park-after",
        ),
        (
            json!({SHARE: "1Gi", "limit.tranche.dev/app": "2Gi"}),
            "write gpu-memory-limit.tranche.dev/app",
        ),
    ] {
        let message = read(&pod(annotations)).unwrap_err();
        assert!(
            message.contains(said) && !message.contains('\n'),
            "{message}"
        );
    }
}
