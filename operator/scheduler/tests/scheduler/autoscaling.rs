//! The quota gate, and the pods that a node autoscaler would wrongly think to fit.

use tranche_scheduler::{Event, Gate, ScaleDown};

use crate::{
    objects::{Pod, add_node, key, node_spec, pod, quota},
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

fn to_block(world: &World) -> Vec<String> {
    let changes = world.scheduler.scale_down_changes().into_iter();
    let blocked = changes.filter(|(_, wanted)| *wanted == ScaleDown::Blocked);
    blocked.map(|(node, _)| node).collect()
}

#[test]
fn a_node_is_kept_while_its_pods_fit_other_nodes_only_by_slices() {
    let mut world = World::new(&[("old", &[24, 24])]);
    world.fill_with("t", &["14Gi", "14Gi"], Pod::with_slices);
    add_node(&mut world.scheduler, "new", &[24]);
    world.nodes.push("new".into());
    world.submit(pod("t/large", "16Gi")).unwrap();
    assert_eq!(to_block(&world), ["old", "new"]);

    add_node(&mut world.scheduler, "spare", &[24]);
    assert_eq!(to_block(&world), ["old"]);
    world.delete("t/large");
    assert_eq!(to_block(&world), [""; 0]);
}

#[test]
fn room_on_another_type_of_card_or_in_another_node_pool_does_not_count() {
    let mut world = World::new(&[("a", &[24, 24])]);
    world.submit(pod("t/both", "4Gi").cards(2)).unwrap();
    for (name, cards) in [("larger", &[80, 80][..]), ("one", &[24]), ("other", &[24])] {
        add_node(&mut world.scheduler, name, cards);
    }
    assert_eq!(to_block(&world), ["a"]);
    add_node(&mut world.scheduler, "same", &[24, 24]);
    assert_eq!(to_block(&world), [""; 0]);

    let mut spec = node_spec("same", &[24, 24]);
    spec.labels
        .insert("karpenter.sh/nodepool".into(), "theirs".into());
    spec.scale_down = ScaleDown::Blocked;
    world.apply(Event::NodeApplied(key("same"), spec));
    let expected = [
        ("a".into(), ScaleDown::Blocked),
        ("same".into(), ScaleDown::Allowed),
    ];
    assert_eq!(world.scheduler.scale_down_changes(), expected);
    assert_eq!(world.scheduler.scale_down_marks_to_clear(), expected[1..]);
}
