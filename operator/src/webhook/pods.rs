//! Prepares a new pod for the scheduler and the kubelet. A second pass changes nothing more.

use serde_json::{Value, json};
use tranche_api::{
    containers,
    names::{
        ALLOCATOR, APART, CONTAINERS, GPU_MEMORY, PLACEMENT, QUOTA_GATE, SCHEDULER, SHARER, SLICES,
        TOUCHED,
    },
    request::{Allocator, Problems, Request},
};
use tranche_core::{Bytes, slices};

use super::{
    Cluster,
    checks::{Checked, check, check_room},
    json::list,
    mounts,
    quotas::fill_defaults,
    visibility::{self, Access},
};

pub fn admit(
    cluster: &Cluster,
    pod: &mut Value,
    _: Option<&Value>,
) -> Result<Vec<String>, Problems> {
    let settings = &cluster.settings;
    let of_peers = settings.peers.translate(pod)?;
    fill_defaults(cluster, pod)?;
    let checked = check(pod, cluster)?;
    let Checked {
        spec,
        request,
        warnings,
    } = &checked;
    // Not asked of a template, to which its controller adds labels.
    let unlabelled = request
        .selector
        .apart
        .as_ref()
        .filter(|key| pod["metadata"]["labels"][key].is_null());
    let unlabelled = unlabelled
        .map(|key| format!("{APART}: the pod has no label {key:?}; add it, or name another"));
    if let Some(problem) = unlabelled.or_else(|| cluster.over_maximum(pod, request)) {
        return Err(Problems(vec![problem]));
    }
    if let Some(Value::Object(annotations)) = pod.pointer_mut("/metadata/annotations") {
        // A copy of a running pod carries these.
        annotations.retain(|key, _| key != PLACEMENT && key != TOUCHED);
    }
    let warnings = [&of_peers[..], warnings].concat();
    if request.pools.is_empty() {
        return Ok(warnings);
    }

    write_slices(cluster, pod, &checked);
    for (at, container) in containers::all(spec).enumerate() {
        let (edited, access) = (container_at(pod, at), Access::of(container, request));
        visibility::confine(edited, container, access);
        if access == Access::Share {
            mounts::move_preload_file(edited);
        }
    }
    pod["metadata"]["labels"][SHARER] = "true".into();
    if request.allocator.is_none() && settings.allocator != Allocator::default() {
        pod["metadata"]["annotations"][ALLOCATOR] = settings.allocator.to_string().into();
    }
    let is_gated = spec
        .scheduling_gates
        .iter()
        .flatten()
        .any(|gate| gate.name == QUOTA_GATE);
    if settings.autoscaler && !is_gated && cluster.has_limit(pod) {
        list(&mut pod["spec"]["schedulingGates"]).push(json!({"name": QUOTA_GATE}));
    }
    let edited = &mut pod["spec"];
    edited["schedulerName"] = SCHEDULER.into();
    turn_node_name_into_affinity(edited);
    for toleration in &settings.tolerations {
        if !spec
            .tolerations
            .iter()
            .flatten()
            .any(|own| own == toleration)
        {
            list(&mut edited["tolerations"]).push(json!(toleration));
        }
    }
    // Again, with the annotations that were added here.
    check_room(pod, request).map_err(|problem| Problems(vec![problem]))?;
    Ok(warnings)
}

/// Gives each container with a share its slices, in a pod or a template.
pub fn write_slices(cluster: &Cluster, pod: &mut Value, Checked { spec, request, .. }: &Checked) {
    // Written out, so that a sidecar that is injected later cannot become the default.
    if let Some(pool) = request.pools.iter().find(|pool| pool.source == GPU_MEMORY)
        && let Some(Value::Object(annotations)) = pod.pointer_mut("/metadata/annotations")
    {
        annotations
            .entry(CONTAINERS)
            .or_insert_with(|| pool.containers.join(",").into());
    }
    for (at, container) in containers::all(spec).enumerate() {
        if let Some(slices) = slices_of(request, &container.name, cluster.smallest_card()) {
            give_slices(container_at(pod, at), slices);
        }
    }
}

/// Init containers come first.
fn container_at(pod: &mut Value, at: usize) -> &mut Value {
    let first_app = pod["spec"]["initContainers"].as_array().map_or(0, Vec::len);
    match at.checked_sub(first_app) {
        Some(at) => &mut pod["spec"]["containers"][at],
        None => &mut pod["spec"]["initContainers"][at],
    }
}

/// The slices that a container of a new pod holds, if it has a share.
pub fn slices_of(request: &Request, container: &str, smallest_card: Bytes) -> Option<u64> {
    request.pools.iter().find_map(|pool| {
        let position = pool.containers.iter().position(|name| name == container)?;
        let size = pool.need.share.of(smallest_card).times(pool.need.cards);
        slices::split(size, pool.need.containers).nth(position)
    })
}

fn give_slices(container: &mut Value, slices: u64) {
    for kind in ["limits", "requests"] {
        container["resources"][kind][SLICES] = slices.to_string().into();
    }
}

/// A pod that names its node would skip the scheduler, and so have no card.
pub fn turn_node_name_into_affinity(spec: &mut Value) {
    let Some(node) = spec
        .as_object_mut()
        .and_then(|spec| spec.remove("nodeName"))
        .filter(|node| node != "")
    else {
        return;
    };
    let required =
        &mut spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    let terms = list(&mut required["nodeSelectorTerms"]);
    if terms.is_empty() {
        terms.push(json!({}));
    }
    let on_node = json!({"key": "metadata.name", "operator": "In", "values": [node]});
    for term in terms {
        let fields = list(&mut term["matchFields"]);
        if !fields.contains(&on_node) {
            fields.push(on_node.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use tranche_api::names::VISIBLE_DEVICES;

    use super::{
        super::{Settings, cards::Cards},
        *,
    };

    fn admitted(annotations: Value, spec: Value) -> Result<Value, String> {
        let card = |gib: u64| tranche_api::Card {
            capacity_bytes: gib << 30,
            ..Default::default()
        };
        let tolerations =
            serde_json::from_value(json!([{"key": "gpu", "operator": "Exists"}])).unwrap();
        let cluster = Cluster {
            cards: Cards::of([vec![card(24), card(80)]].iter()).map(Into::into),
            quotas: Vec::new(),
            settings: Settings {
                allocator: Allocator::Shared,
                tolerations,
                ..Settings::default()
            }
            .into(),
        };
        let mut pod = json!({"metadata": {"annotations": annotations}, "spec": spec});
        admit(&cluster, &mut pod, None).map_err(|problems| problems.to_string())?;
        let mut again = pod.clone();
        admit(&cluster, &mut again, None).unwrap();
        assert_eq!(again, pod);
        Ok(pod)
    }

    #[test]
    fn a_pod_gets_slices_and_its_other_containers_no_cards() {
        let spec = json!({
            "futureField": 1,
            "initContainers": [{"name": "init"}],
            "containers": [{"name": "app"}, {"name": "log"}],
        });
        let pod = admitted(
            json!({GPU_MEMORY: "25%", CONTAINERS: "app,init", PLACEMENT: "{}"}),
            spec,
        )
        .unwrap();
        let slices = json!({"limits": {SLICES: "12"}, "requests": {SLICES: "12"}});
        let expected = json!({
            "futureField": 1,
            "schedulerName": SCHEDULER,
            "tolerations": [{"key": "gpu", "operator": "Exists"}],
            "initContainers": [{"name": "init", "resources": slices}],
            "containers": [
                {"name": "app", "resources": slices},
                {"name": "log", "env": [{"name": VISIBLE_DEVICES, "value": "void"}]},
            ],
        });
        assert_eq!(pod["spec"], expected);
        assert_eq!(pod["metadata"]["annotations"].get(PLACEMENT), None);
    }

    #[test]
    fn the_default_allocator_is_for_pods_with_a_share_and_no_choice() {
        let plain = json!({"containers": [{"name": "app"}]});
        let slices =
            json!({"containers": [{"name": "app", "resources": {"limits": {SLICES: "4"}}}]});
        for (annotations, spec, expected) in [
            (json!({GPU_MEMORY: "4Gi"}), &plain, json!("shared")),
            (
                json!({GPU_MEMORY: "4Gi", ALLOCATOR: "Native "}),
                &plain,
                json!("Native "),
            ),
            (json!(null), &slices, json!("shared")),
            (json!({}), &plain, json!(null)),
        ] {
            let pod = admitted(annotations, spec.clone()).unwrap();
            assert_eq!(pod["metadata"]["annotations"][ALLOCATOR], expected);
        }
    }

    #[test]
    fn a_node_name_narrows_every_term_of_the_affinity() {
        const TERMS: &str = "/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms";
        let required =
            json!({"nodeSelectorTerms": [{"matchExpressions": []}, {"matchExpressions": []}]});
        let affinity =
            json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}});
        let spec = json!({"nodeName": "n", "affinity": affinity, "containers": [{"name": "app"}]});
        let pod = admitted(json!({GPU_MEMORY: "4Gi"}), spec).unwrap();
        assert_eq!(pod["spec"].get("nodeName"), None);
        for term in 0..2 {
            assert_eq!(
                pod.pointer(TERMS).unwrap()[term]["matchFields"][0]["values"],
                json!(["n"])
            );
        }
    }

    #[test]
    fn no_variable_gives_a_container_other_cards() {
        let set = |value: &str| json!([{"name": VISIBLE_DEVICES, "value": value}]);
        let from_field =
            json!([{"name": VISIBLE_DEVICES, "valueFrom": {"fieldRef": {"fieldPath": "x"}}}]);
        let imports = |prefix: &str| json!([{"prefix": prefix, "configMapRef": {"name": "c"}}]);
        let whole = json!({"limits": {"nvidia.com/gpu": "1"}});
        for (name, mut container, expected) in [
            ("app", json!({"env": set("all")}), json!([])),
            ("app", json!({"env": set("0,1")}), json!([])),
            ("app", json!({"env": from_field}), json!([])),
            ("app", json!({"envFrom": imports("")}), set("void")),
            (
                "app",
                json!({"envFrom": imports("NVIDIA_"), "env": set("all")}),
                set("void"),
            ),
            ("app", json!({"envFrom": imports("APP_")}), json!(null)),
            ("other", json!({"env": set("all")}), set("void")),
            ("other", json!({"env": from_field}), set("void")),
            ("other", json!({"env": set("none")}), set("none")),
            ("other", json!({"envFrom": imports("")}), set("void")),
            (
                "other",
                json!({"env": set("all"), "resources": whole}),
                json!([]),
            ),
        ] {
            container["name"] = name.into();
            let holder = if name == "app" { "spare" } else { "app" };
            let spec = json!({"containers": [container, {"name": holder}]});
            let pod = admitted(json!({GPU_MEMORY: "4Gi", CONTAINERS: "app"}), spec).unwrap();
            assert_eq!(pod["spec"]["containers"][0]["env"], expected, "{container}");
        }
    }

    #[test]
    fn a_preload_file_is_moved_to_where_the_node_reads_it() {
        let mount = |path| json!({"name": "v", "mountPath": path, "subPath": "list"});
        let (own, moved) = (mount("/etc/ld.so.preload"), mount("/etc/ld.so.preload.pod"));
        let with = |mut volume: Value, mounts: Value| {
            volume["name"] = "v".into();
            let containers =
                ["app", "log"].map(|name| json!({"name": name, "volumeMounts": mounts}));
            let spec = json!({"containers": containers, "volumes": [volume]});
            let pod = admitted(json!({GPU_MEMORY: "4Gi"}), spec)?;
            assert_eq!(pod["spec"]["containers"][1]["volumeMounts"], mounts);
            Ok::<_, String>(pod["spec"]["containers"][0]["volumeMounts"].clone())
        };
        for mounts in [json!([own]), json!([moved, own])] {
            assert_eq!(with(json!({"emptyDir": {}}), mounts), Ok(json!([moved])));
        }
        let claim = json!({"persistentVolumeClaim": {"claimName": "c"}});
        assert!(
            with(claim, json!([own]))
                .unwrap_err()
                .contains("use a subPath of an emptyDir")
        );
    }

    #[test]
    fn what_could_not_run_limited_is_refused() {
        let mount = |path| json!({"volumeMounts": [{"name": "v", "mountPath": path}]});
        for (mut container, expected) in [
            (
                json!({"securityContext": {"privileged": true}}),
                "privileged",
            ),
            (
                json!({"resources": {"limits": {"nvidia.com/gpu": "1"}}}),
                "remove nvidia.com/gpu",
            ),
            (
                json!({"terminationMessagePath": "/etc/ld.so.preload"}),
                "hide its limit",
            ),
            (mount("/.tranche"), "hide its limit"),
            (mount("/tmp/..//.tranche/pool/limit"), "hide its limit"),
            (mount("/etc/ld-nix.so.preload"), "hide its limit"),
            (mount("etc/./ld.so.preload"), "cannot add the guard"),
        ] {
            container["name"] = "app".into();
            let message = admitted(
                json!({GPU_MEMORY: "4Gi"}),
                json!({"containers": [container]}),
            )
            .unwrap_err();
            assert!(message.contains(expected), "{message}");
        }
    }
}
