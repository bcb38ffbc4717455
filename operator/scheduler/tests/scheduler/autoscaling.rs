use serde_json::{Value, json};
use tranche_api::names::QUOTA_GATE;

use crate::world::*;

fn gated(priority: i32) -> Value {
    json!({"spec": {"priority": priority, "schedulingGates": [{"name": QUOTA_GATE}]}})
}

fn passing(world: &World) -> Vec<String> {
    world
        .books
        .gated(0)
        .into_iter()
        .filter(|it| it.1)
        .map(|it| it.0.name.clone())
        .collect()
}

#[test]
fn a_gate_lets_through_only_what_the_quota_can_take_in_order() {
    let mut world = World::small();
    world.quota("t/q", json!({"limit": "30Gi"}));
    for (name, share) in [("a", "31Gi"), ("b", "20Gi"), ("c", "20Gi"), ("d", "1Gi")] {
        world.create(&format!("t/{name}"), share, gated(0));
    }
    world.create(
        "t/theirs",
        "9Gi",
        json!({"spec": {"schedulingGates": [{"name": QUOTA_GATE}, {"name": "other"}]}}),
    );
    assert_eq!(passing(&world), ["b"]);
    world.patch("t/b", json!({"spec": {"schedulingGates": null}}));
    assert_eq!(passing(&world), [""; 0]);
    world.schedule("t/b").unwrap();
    // It can make room in the quota by eviction.
    world.create("t/urgent", "20Gi", gated(1));
    assert_eq!(passing(&world), ["urgent"]);
    ["t/urgent", "t/b"]
        .into_iter()
        .for_each(|id| world.delete(id));
    assert_eq!(passing(&world), ["c", "d"]);
}

#[test]
fn with_no_cards_a_fraction_lets_one_pod_ask_for_a_node() {
    for (limit, expected) in [("50%", vec!["a"]), ("8Gi", vec!["a", "b"]), ("0%", vec![])] {
        let mut world = World::default();
        world.quota("t/q", json!({"limit": limit}));
        ["t/a", "t/b", "t/c"]
            .into_iter()
            .for_each(|id| world.create(id, "4Gi", gated(0)));
        assert_eq!(passing(&world), expected);
    }
}

#[test]
fn only_a_pod_that_seems_to_fit_is_stranded() {
    let mut world = World::new(&[("a", &[24, 24])]);
    world.fill("t", &["14Gi", "14Gi"], sized(14));
    world.quota("over/q", json!({"limit": 0}));
    for (id, gib) in [("over/p", 2), ("t/first", 16), ("t/second", 16)] {
        world
            .submit(id, &format!("{gib}Gi"), sized(gib))
            .unwrap_err();
    }
    let stranded = world.books.stranded(9);
    assert_eq!(
        stranded
            .iter()
            .map(|it| it.pod.uid.as_str())
            .collect::<Vec<_>>(),
        ["t/first"]
    );
}
