use serde_json::{Value, json};
use tranche_api::names::GPUS;
use tranche_controller::{Change, Id};

use crate::world::*;

fn status(world: &World, id: &str) -> Value {
    json!(world.books.stale_quotas().into_iter().find(|(quota, _)| quota.uid == id).unwrap().1)
}

#[test]
fn every_quota_applies() {
    let mut world = World::small();
    world.quota("t/tight", json!({"limit": "25%"}));
    world.quota("t/loose", json!({"limit": "100Gi"}));
    world.fill("t", &["30Gi"], json!({}));
    assert_eq!(
        world.why_not("t/second", "25%", json!({})),
        "the pod needs 6Gi of GPU memory and quota tight has 2Gi left (30Gi of 32Gi booked)"
    );
}

#[test]
fn a_pod_selector_divides_a_namespace_and_follows_labels() {
    let mut world = World::small();
    world.fill("t", &["8Gi"], labels(json!({"kind": "batch"})));
    world.quota(
        "t/batch",
        json!({"limit": "10Gi", "podSelector": {"matchLabels": {"kind": "batch"}}}),
    );
    world.submit("t/free", "20Gi", json!({})).unwrap();
    world.submit("t/waits", "4Gi", labels(json!({"kind": "batch"}))).unwrap_err();
    assert_eq!(status(&world, "t/batch")["waitingPods"], 1);
    world.patch("t/0", labels(json!({"kind": "web"})));
    assert_eq!(world.wake(), ["t/waits"]);
}

#[test]
fn a_gpu_selector_counts_only_its_cards_and_fractions_follow_the_fleet() {
    for selector in [json!({"models": ["24gb"]}), json!({"nodeLabels": {"name": "a"}})] {
        let mut world = World::small();
        world.quota("t/q", json!({"limit": "25%", "gpuSelector": selector}));
        assert_eq!(world.submit("t/0", "10Gi", json!({})).unwrap(), "a");
        assert_eq!(world.submit("t/1", "10Gi", json!({})).unwrap(), "b");
        let figures =
            |world: &World| ["limit", "booked"].map(|field| status(world, "t/q")[field].clone());
        assert_eq!(figures(&world), ["12Gi", "10Gi"]);
        add_node(&mut world.books, "a", &[24, 24, 24, 24]);
        assert_eq!(figures(&world), ["24Gi", "10Gi"]);
        // The pod may well be running still.
        world.books.cards_changed(Change::Gone(Id::of(&gpu_node("a", &[], &[]))));
        assert_eq!(figures(&world), ["0", "10Gi"]);
    }
}

#[test]
fn a_maximum_bounds_each_pod() {
    let mut world = World::small();
    world.quota("t/q", json!({"perPod": {"max": "10Gi"}}));
    world.quota("u/q", json!({"perPod": {"max": "25%"}}));
    let why = world.why_not("t/p", "6Gi", annotations(json!({GPUS: "2"})));
    assert_eq!(why, "the pod needs 12Gi of GPU memory and quota q allows a pod at most 10Gi");
    assert!(world.why_not("u/p", "21Gi", json!({})).ends_with("at most 25%"));
    assert_eq!(world.submit("u/p", "7Gi", json!({})).unwrap(), "b");
    assert_eq!(world.submit("t/p", "25%", json!({})).unwrap(), "a");
}

#[test]
fn guarantees_beyond_their_cards_raise_a_condition() {
    let mut world = World::small();
    let backed = |world: &World, id| {
        let condition = &status(world, id)["conditions"][1];
        format!(
            "{}: {}",
            condition["reason"].as_str().unwrap(),
            condition["message"].as_str().unwrap()
        )
    };
    world.quota("t/all", json!({"guaranteed": "50%"}));
    world
        .quota("t/part", json!({"guaranteed": "40Gi", "podSelector": {"matchLabels": {"a": "b"}}}));
    world.quota("u/small", json!({"guaranteed": "48Gi", "gpuSelector": {"models": ["24GB"]}}));
    assert_eq!(backed(&world, "t/all"), "Backed: guarantees sum to 112Gi on cards that have 128Gi");
    world.quota(
        "v/small",
        json!({"guaranteed": "1Gi", "gpuSelector": {"nodeLabels": {"name": "a"}}}),
    );
    assert_eq!(
        backed(&world, "u/small"),
        "Oversubscribed: guarantees sum to 49Gi on cards that have 48Gi"
    );
    assert!(backed(&world, "t/all").starts_with("Backed"));
    world.quota("v/small", json!({"guaranteed": "17Gi"}));
    for id in ["t/all", "u/small"] {
        assert_eq!(
            backed(&world, id),
            "Oversubscribed: guarantees sum to 129Gi on cards that have 128Gi"
        );
    }
}
