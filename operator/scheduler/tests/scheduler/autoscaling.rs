//! The quota gate, and the pods that a node autoscaler would wrongly think to fit.

use tranche_scheduler::Gate;

use crate::{
    objects::{Pod, pod, quota},
    world::World,
};

fn passing(world: &World) -> Vec<String> {
    let gated = world.scheduler.gated_pods(0).into_iter();
    gated
        .filter(|gated| gated.may_pass)
        .map(|gated| gated.pod.name)
        .collect()
}

#[test]
fn a_gate_lets_through_only_what_the_quota_can_take_in_order() {
    let mut world = World::small();
    world.quota(quota("t/q").limit("30Gi"));
    for (id, share) in [
        ("t/a", "31Gi"),
        ("t/b", "20Gi"),
        ("t/c", "20Gi"),
        ("t/d", "1Gi"),
    ] {
        world.create(pod(id, share).gate(Gate::Quota));
    }
    world.create(pod("t/theirs", "9Gi").gate(Gate::Other));
    assert_eq!(passing(&world), ["b"]);
    world.update("t/b", |pod| pod.gate(Gate::Open));
    assert_eq!(passing(&world), [""; 0]);
    world.schedule("t/b").unwrap();
    // It can make room in the quota by eviction.
    world.create(pod("t/urgent", "20Gi").priority(1).gate(Gate::Quota));
    assert_eq!(passing(&world), ["urgent"]);
    world.delete("t/urgent");
    world.delete("t/b");
    assert_eq!(passing(&world), ["c", "d"]);
}

#[test]
fn with_no_cards_a_fraction_lets_one_pod_ask_for_a_node() {
    for (limit, expected) in [("50%", vec!["a"]), ("8Gi", vec!["a", "b"]), ("0%", vec![])] {
        let mut world = World::default();
        world.quota(quota("t/q").limit(limit));
        for id in ["t/a", "t/b", "t/c"] {
            world.create(pod(id, "4Gi").gate(Gate::Quota));
        }
        assert_eq!(passing(&world), expected);
    }
}

#[test]
fn only_a_pod_that_seems_to_fit_is_blocked_by_fragmentation() {
    let mut world = World::new(&[("a", &[24, 24])]);
    world.fill_with("t", &["14Gi", "14Gi"], Pod::with_slices);
    world.quota(quota("over/q").limit("0"));
    for (id, share) in [("over/p", "2Gi"), ("t/first", "16Gi"), ("t/second", "16Gi")] {
        world.submit(pod(id, share).with_slices()).unwrap_err();
    }
    let blocked = world.scheduler.fragmented_pods(9);
    let ids: Vec<_> = blocked.iter().map(|blocked| &blocked.pod.uid).collect();
    assert_eq!(ids, ["t/first"]);
}
