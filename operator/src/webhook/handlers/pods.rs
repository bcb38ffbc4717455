//! Prepares a new pod for the scheduler and the kubelet.
//!
//! The API server calls this again if another webhook changes the pod, so a second pass must change
//! nothing more, but for the ID of a pod that keeps its own scheduler.

use k8s_openapi::api::core::v1::PodSpec;
use serde_json::{Value, json};
use tranche_api::{
    containers,
    delivery::Delivery,
    names::{ALLOCATOR, APART, ELASTIC, PLACEMENT, QUOTA_GATE, SCHEDULER, SHARER, TOUCHED},
    request::{Allocator, Problems, Request},
};

use crate::webhook::{
    compat,
    context::{Context, Outcome},
    directory::Quota,
    json::{container_mut, ensure_list, remove_annotation},
    pod::{
        checks::{self, Checked},
        claims, kueue, mounts, node_name, own_scheduler, per_pod, slices,
        visible_devices::{self, Access},
    },
};

pub fn admit(context: &Context, pod: &mut Value, _: Option<&Value>) -> Outcome {
    let settings = &context.settings;
    let compat_warnings = compat::translate(&settings.compat, pod)?;
    per_pod::fill_defaults(context, pod)?;
    let Checked {
        spec,
        request,
        warnings,
    } = checks::check(context, pod)?;
    let warnings = [compat_warnings, warnings].concat();
    check_apart_label(pod, &request)?;
    per_pod::check_maximum(context, pod, &request)?;
    per_pod::check_compute(context, pod, request.compute)?;

    // A manifest that was copied from a running pod carries these.
    remove_annotation(pod, PLACEMENT);
    remove_annotation(pod, TOUCHED);
    own_scheduler::unmark(pod);
    if request.pools.is_empty() {
        return Ok(warnings);
    }

    slices::write(pod, &spec, &request, context);
    claims::write(pod, &spec, &request, settings.delivery);
    kueue::add_slices_to_role(pod);
    confine_containers(pod, &spec, &request, settings.delivery);
    pod["metadata"]["labels"][SHARER] = "true".into();
    if let Some(labels) = pod["metadata"]["labels"].as_object_mut() {
        labels.remove(ELASTIC);
        if request.is_elastic() {
            labels.insert(ELASTIC.into(), "true".into());
        }
    }
    if request.allocator.is_none() && settings.allocator != Allocator::default() {
        pod["metadata"]["annotations"][ALLOCATOR] = settings.allocator.to_string().into();
    }
    prepare_for_scheduling(context, pod, &spec, &request);
    // This is checked again, because the steps above have added annotations.
    checks::check_annotation_size(pod, &request)?;
    Ok(warnings)
}

/// This is not checked on a template, because its controller adds labels to the pods.
fn check_apart_label(pod: &Value, request: &Request) -> Result<(), Problems> {
    if let Some(key) = &request.selector.apart
        && pod["metadata"]["labels"][key].is_null()
    {
        return Err(Problems::one(format!(
            "{APART}: the pod has no label {key:?}; add that label, or name one that the pod has"
        )));
    }
    Ok(())
}

/// Keeps each container to the cards that are meant for it, and under its limit.
fn confine_containers(pod: &mut Value, spec: &PodSpec, request: &Request, delivery: Delivery) {
    for (index, parsed) in containers::all(spec).enumerate() {
        let container = container_mut(pod, index);
        let access = Access::of(parsed, request);
        if access == Access::Share && delivery == Delivery::Dra {
            // A runtime that ignored the claim's CDI devices must not add cards by the image's value.
            visible_devices::set_no_devices(container);
        } else {
            visible_devices::confine(container, parsed, access);
        }
        if access == Access::Share {
            mounts::move_preload_file(container);
        }
    }
}

fn prepare_for_scheduling(context: &Context, pod: &mut Value, parsed: &PodSpec, request: &Request) {
    let settings = &context.settings;
    let quotas = per_pod::matching_quotas(context, pod);
    let has_limit = quotas.iter().any(|Quota { rules, .. }| {
        rules.limit.is_some() || (request.is_elastic() && rules.elastic_limit.is_some())
    });
    let gates = parsed.scheduling_gates.as_deref().unwrap_or_default();
    let is_gated = gates.iter().any(|gate| gate.name == QUOTA_GATE);

    let spec = &mut pod["spec"];
    // A node autoscaler would add nodes for a pod that is only waiting for its quota.
    if settings.autoscaler && has_limit && !is_gated {
        ensure_list(&mut spec["schedulingGates"]).push(json!({"name": QUOTA_GATE}));
    }
    node_name::turn_into_affinity(spec);
    let own_tolerations = parsed.tolerations.as_deref().unwrap_or_default();
    for toleration in &settings.tolerations {
        if !own_tolerations.contains(toleration) {
            ensure_list(&mut spec["tolerations"]).push(json!(toleration));
        }
    }
    if settings.keeps(parsed.scheduler_name.as_deref()) {
        own_scheduler::mark(pod);
    } else {
        spec["schedulerName"] = SCHEDULER.into();
    }
}

#[cfg(test)]
mod tests {
    use tranche_api::names::{CONTAINERS, GPU_MEMORY, SLICES, VISIBLE_DEVICES};

    use super::*;
    use crate::webhook::{cards::CardSummary, settings::Settings};

    /// Admits a pod, and checks that a second pass changes nothing.
    fn admitted(annotations: Value, spec: Value) -> Result<Value, String> {
        let card = |gib: u64| tranche_api::Card {
            capacity_bytes: gib << 30,
            ..Default::default()
        };
        let tolerations =
            serde_json::from_value(json!([{"key": "gpu", "operator": "Exists"}])).unwrap();
        let context = Context {
            cards: CardSummary::of([vec![card(24), card(80)]].iter()).map(Into::into),
            quotas: Vec::new(),
            directory: Default::default(),
            settings: Settings {
                allocator: Allocator::Shared,
                tolerations,
                ..Settings::default()
            }
            .into(),
        };
        let mut pod = json!({"metadata": {"annotations": annotations}, "spec": spec});
        admit(&context, &mut pod, None).map_err(|problems| problems.to_string())?;
        let mut again = pod.clone();
        admit(&context, &mut again, None).unwrap();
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
                "would hide the files",
            ),
            (mount("/.tranche"), "would hide the files"),
            (
                mount("/tmp/..//.tranche/pool/limit"),
                "would hide the files",
            ),
            (mount("/etc/ld-nix.so.preload"), "would hide the files"),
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
