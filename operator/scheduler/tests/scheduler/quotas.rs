use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use tranche_api::{AwayCard, GpuNode, GpuNodeStatus, names::GPUS};
use tranche_runtime::{Change, ObjectRef};

use crate::world::*;

fn status(world: &World, id: &str) -> Value {
    json!(
        world
            .books
            .stale_quotas()
            .into_iter()
            .find(|(quota, _)| quota.uid == id)
            .unwrap()
            .1
    )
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
    world
        .submit("t/waits", "4Gi", labels(json!({"kind": "batch"})))
        .unwrap_err();
    assert_eq!(status(&world, "t/batch")["waitingPods"], 1);
    world.patch("t/0", labels(json!({"kind": "web"})));
    assert_eq!(world.wake(), ["t/waits"]);
}

#[test]
fn a_gpu_selector_counts_only_its_cards_and_fractions_follow_the_fleet() {
    for selector in [
        json!({"models": ["24gb"]}),
        json!({"nodeLabels": {"name": "a"}}),
    ] {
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
        world
            .books
            .cards_changed(Change::Delete(ObjectRef::of(&gpu_node("a", &[], &[]))));
        assert_eq!(figures(&world), ["0", "10Gi"]);
    }
}

#[test]
fn a_maximum_bounds_each_pod() {
    let mut world = World::small();
    world.quota("t/q", json!({"perPod": {"max": "10Gi"}}));
    world.quota("u/q", json!({"perPod": {"max": "25%"}}));
    let why = world.why_not("t/p", "6Gi", annotations(json!({GPUS: "2"})));
    assert_eq!(
        why,
        "the pod needs 12Gi of GPU memory and quota q allows a pod at most 10Gi"
    );
    assert!(
        world
            .why_not("u/p", "21Gi", json!({}))
            .ends_with("at most 25%")
    );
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
            condition["message"]
                .as_str()
                .unwrap()
                .strip_suffix(", as of this status")
                .unwrap()
        )
    };
    world.quota("t/all", json!({"guaranteed": "50%"}));
    world.quota(
        "t/part",
        json!({"guaranteed": "40Gi", "podSelector": {"matchLabels": {"a": "b"}}}),
    );
    world.quota(
        "u/small",
        json!({"guaranteed": "48Gi", "gpuSelector": {"models": ["24GB"]}}),
    );
    assert_eq!(
        backed(&world, "t/all"),
        "Backed: guarantees sum to 112Gi on cards that have 128Gi"
    );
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

#[test]
fn a_change_of_one_guarantee_costs_one_write_unless_others_lose_their_backing() {
    let mut world = World::small();
    let mut specs: Vec<_> = (0..100).map(|_| json!({"guaranteed": "1Gi"})).collect();
    let mut writes_after = |first: &str| {
        specs[0]["guaranteed"] = first.into();
        world.quota("0/q", specs[0].clone());
        if first == "1Gi" {
            (1..100).for_each(|team| world.quota(&format!("{team}/q"), specs[team].clone()));
        }
        let stale = world.books.stale_quotas();
        for (quota, status) in &stale {
            let spec = &specs[quota.namespace.parse::<usize>().unwrap()];
            let written = object(&quota.uid, json!({"spec": spec, "status": status}));
            world.books.quota_changed(Change::Apply(written));
        }
        stale.len()
    };
    assert_eq!(
        ["1Gi", "2Gi", "30Gi", "31Gi"].map(&mut writes_after),
        [100, 1, 100, 1]
    );
}

#[test]
fn a_pod_that_is_stuck_in_its_deletion_keeps_its_card_and_not_its_quota() {
    let mut world = World::new(&[("a", &[80]), ("b", &[80])]);
    world.quota("t/q", json!({"limit": "80Gi"}));
    assert_eq!(world.submit("t/old", "80Gi", json!({})).unwrap(), "a");
    world.patch("t/old", deleted(0, 30));
    world.submit("t/new", "80Gi", json!({})).unwrap_err();
    world.now = 60;
    assert_eq!(world.wake(), [""; 0]);
    world.now = 61;
    assert_eq!(world.wake(), ["t/new"]);
    world.patch("t/old", labels(json!({"seen": "again"})));
    assert_eq!(status(&world, "t/q")["booked"], "0");
    assert_eq!(world.schedule("t/new").unwrap(), "b");
    assert!(
        world
            .why_not("u/p", "1Gi", json!({}))
            .contains("the most free on one card is 0")
    );

    world.delete("t/old");
    assert_eq!(status(&world, "t/q")["booked"], "80Gi");
    world.delete("t/new");
    assert!(world.books.is_blank());
}

#[test]
fn a_node_that_is_away_or_unreadable_is_closed_and_does_not_shrink_a_quota() {
    let before = gpu_node("b", &[80], &[]);
    let closed = GpuNodeStatus::default();
    let away = AwayCard::list(
        before.status.as_ref().unwrap(),
        &closed,
        Timestamp::UNIX_EPOCH,
    );
    for after in [Some(GpuNodeStatus { away, ..closed }), None] {
        let mut world = World::small();
        world.quota("t/q", json!({"limit": "25%", "guaranteed": "12.5%"}));
        world.quota(
            "t/small",
            json!({"limit": "50%", "gpuSelector": {"models": ["24GB"]}}),
        );
        world.submit("t/drained", "30Gi", json!({})).unwrap();
        for _ in 0..2 {
            let node = GpuNode {
                status: after.clone(),
                ..before.clone()
            };
            world.books.cards_changed(Change::Apply(node));
        }
        let figures =
            |id| ["limit", "guaranteed", "booked"].map(|it| status(&world, id)[it].clone());
        assert_eq!(figures("t/q"), ["32Gi", "16Gi", "30Gi"]);
        assert_eq!(figures("t/small"), ["24Gi", "0", "0"]);
        world.delete("t/drained");
        assert_eq!(world.submit("t/moved", "20Gi", json!({})).unwrap(), "a");
        assert!(
            !world
                .why_not("u/p", "80Gi", json!({}))
                .contains("no card is that large")
        );

        world.books.cards_changed(Change::Apply(before.clone()));
        assert_eq!(status(&world, "t/q")["limit"], "32Gi");
        world
            .books
            .cards_changed(Change::Delete(ObjectRef::of(&before)));
        assert_eq!(status(&world, "t/q")["limit"], "12Gi");
    }
}
