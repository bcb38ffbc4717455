use std::time::{Duration, Instant};

use serde_json::json;
use tranche_api::names::{APART, GPU_MODEL, GPU_UUIDS, GPUS, PLACEMENT, POLICY};
use tranche_runtime::Change;
use tranche_scheduler::Claim;

use crate::world::*;

#[test]
fn a_reservation_keeps_a_burst_out_of_one_gap_until_it_expires() {
    let mut world = World::new(&[("a", &[24, 24])]);
    for id in ["t/one", "t/two"] {
        let claim = Claim::of(&pod(id, "14Gi", 0, &json!({}))).unwrap();
        assert_eq!(
            world.books.reserve(&claim, &["a"], false, 0).unwrap(),
            ["a"]
        );
    }
    assert_eq!(
        world.submit("t/late", "16Gi", json!({})).unwrap_err().why,
        "the pod needs 16Gi of GPU memory and the most free on one card is 10Gi (of 24Gi, on a)"
    );
    world.now = 5;
    assert_eq!(world.wake(), ["t/late"]);
}

#[test]
fn an_unreadable_quota_or_placement_fails_closed() {
    let mut world = World::small();
    assert_eq!(world.submit("t/stranger", "1Gi", json!({})).unwrap(), "a");
    world.patch(
        "t/stranger",
        annotations(json!({PLACEMENT: r#"{"version":9}"#})),
    );
    assert_eq!(world.submit("t/next", "1Gi", json!({})).unwrap(), "b");
    world.quota("t/bad", json!({"limit": "150%"}));
    assert!(
        world
            .why_not("t/last", "1Gi", json!({}))
            .contains("quota bad has 0 left")
    );
}

#[test]
fn a_pod_with_no_room_for_its_placement_is_never_bound_and_books_nothing() {
    let mut world = World::new(&[("a", &[80])]);
    let bulky = |bytes| annotations(json!({"notes": "x".repeat(bytes)}));
    let why = world
        .submit("t/bulky", "80Gi", bulky(262_000))
        .unwrap_err()
        .why;
    assert!(
        why.starts_with("the pod's annotations take 262031 bytes"),
        "{why}"
    );

    // They can also grow between the scheduler's question and its bind.
    world.create("t/grows", "80Gi", json!({}));
    world
        .books
        .reserve(
            &Claim::of(&world.pods["t/grows"]).unwrap(),
            &["a"],
            false,
            0,
        )
        .unwrap();
    world.patch("t/grows", bulky(262_000));
    let claim = Claim::of(&world.pods["t/grows"]).unwrap();
    assert_eq!(world.books.begin_bind(&claim, "a", 0).unwrap_err(), why);

    world.submit("t/fits", "80Gi", bulky(261_700)).unwrap();
    let annotations = world.pods["t/fits"].metadata.annotations.iter().flatten();
    assert!(
        annotations
            .map(|(key, value)| key.len() + value.len())
            .sum::<usize>()
            < 256 << 10
    );
}

#[test]
fn a_waiting_pod_is_woken_once_when_room_appears_on_a_node_that_it_can_use() {
    let mut world = World::new(&[("a", &[80]), ("b", &[80])]);
    world.fill("t", &["80Gi", "80Gi"], json!({}));
    world.nodes.pop();
    world.submit("t/waiter", "40Gi", json!({})).unwrap_err();
    world.delete("t/1");
    assert_eq!(world.wake(), [""; 0]);
    world.delete("t/0");
    assert_eq!(world.wake(), ["t/waiter"]);
    assert_eq!(world.wake(), [""; 0]);

    world.submit("t/large", "100Gi", json!({})).unwrap_err();
    add_node(&mut world.books, "new", &[140]);
    assert_eq!(world.wake(), ["t/large"]);
}

#[test]
fn a_pod_that_came_and_went_unseen_is_released_by_the_next_list() {
    let (mut books, began) = (World::small().books, Instant::now());
    books
        .begin_bind(
            &Claim::of(&pod("t/brief", "80Gi", 0, &json!({}))).unwrap(),
            "b",
            0,
        )
        .unwrap();
    books.bind_ended("t/brief", true);
    books.pod_changed(Change::InitDone { began });
    assert!(!books.is_blank());
    books.pod_changed(Change::InitDone {
        began: Instant::now() + Duration::from_nanos(1),
    });
    assert!(books.is_blank());
}

#[test]
fn wishes_choose_the_cards() {
    let mut world = World::new(&[("a", &[24, 40, 80]), ("b", &[24])]);
    world.nodes.reverse();
    let third = uuid("a", 2);
    for (wishes, node, cards) in [
        (json!({}), "b", vec![0]),
        (json!({POLICY: "spread"}), "a", vec![2]),
        (json!({GPU_MODEL: "40gb"}), "a", vec![1]),
        (json!({GPU_MODEL: "!24GB"}), "a", vec![1]),
        (json!({GPU_UUIDS: third}), "a", vec![2]),
        (json!({GPUS: "2"}), "a", vec![0, 1]),
        (
            json!({GPUS: "2", GPU_UUIDS: format!("!{}", uuid("a", 1))}),
            "a",
            vec![0, 2],
        ),
    ] {
        assert_eq!(
            world
                .submit("t/p", "4Gi", annotations(wishes.clone()))
                .unwrap(),
            node,
            "{wishes}"
        );
        assert_eq!(world.cards("t/p"), cards, "{wishes}");
        world.delete("t/p");
    }
    for (share, wishes, why) in [
        (
            "4Gi",
            json!({GPU_MODEL: "T4"}),
            "no card on offer has its gpu-model",
        ),
        (
            "81Gi",
            json!({}),
            "; no card is that large (the largest has 80Gi)",
        ),
        (
            "30Gi",
            json!({GPU_MODEL: "24GB"}),
            "(the largest that it accepts has 24Gi)",
        ),
        (
            "4Gi",
            json!({GPUS: "4"}),
            "on each of 4 cards and no node has more than 3",
        ),
        (
            "50Gi",
            json!({GPUS: "2"}),
            "the most free on each of 2 cards is 40Gi",
        ),
        (
            "30Gi",
            json!({GPU_MODEL: "24GB"}),
            "on one card that it accepts is 24Gi",
        ),
    ] {
        let message = world.why_not("t/p", share, annotations(wishes));
        assert!(message.contains(why), "{message}");
    }
}

#[test]
fn pods_that_are_to_be_apart_get_different_cards() {
    let mut world = World::new(&[("a", &[24, 24])]);
    let member = |job| json!({"metadata": {"labels": {"job": job}, "annotations": {APART: "job"}}});
    world.fill("t", &["1Gi", "1Gi"], member("x"));
    assert_ne!(world.cards("t/0"), world.cards("t/1"));
    // Whichever of two pods asks for it.
    for extra in [member("x"), labels(json!({"job": "x"}))] {
        assert!(
            world
                .why_not("t/third", "1Gi", extra)
                .contains("must be apart from")
        );
    }
    world.submit("t/other", "1Gi", member("y")).unwrap();
    world.submit("elsewhere/p", "1Gi", member("x")).unwrap();
}

/// What part of 800 cards of 80 GiB is booked when the first pod has to wait.
fn booked_when_full(policy: &str, seed: u64) -> f64 {
    let names: Vec<_> = (0..100).map(|node| node.to_string()).collect();
    let nodes: Vec<_> = names
        .iter()
        .map(|name| (name.as_str(), &[80u64; 8][..]))
        .collect();
    let (mut books, mut chance) = (World::new(&nodes).books, fastrand::Rng::with_seed(seed));
    let (mut placed, wishes) = (Vec::new(), annotations(json!({POLICY: policy})));
    for serial in 1.. {
        let (id, size) = (
            format!("t/{serial}"),
            [2, 4, 8, 10, 16, 20, 24, 40][chance.usize(..8)],
        );
        let pod = pod(&id, &format!("{size}Gi"), 0, &wishes);
        if books
            .reserve(&Claim::of(&pod).unwrap(), &names, false, 0)
            .is_err()
        {
            break;
        }
        placed.push((tranche_runtime::ObjectRef::of(&pod), size));
        for _ in 0..if serial % 3 == 0 { 2 } else { 0 } {
            books.pod_changed(Change::Delete(
                placed.swap_remove(chance.usize(..placed.len())).0,
            ));
        }
    }
    f64::from(placed.iter().map(|(_, size)| size).sum::<u32>()) / (800.0 * 80.0)
}

#[test]
fn packing_books_99_percent_before_a_pod_waits() {
    let packed: Vec<_> = (0..10).map(|seed| booked_when_full("pack", seed)).collect();
    let spread = booked_when_full("spread", 0);
    println!("pack {packed:.4?}, spread {spread:.4}");
    assert!(
        packed.iter().all(|part| *part >= 0.99) && spread < 0.9,
        "{packed:?} {spread}"
    );
}
