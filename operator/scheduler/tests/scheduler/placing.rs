//! Which node and cards a pod gets.

use std::time::{Duration, Instant};

use tranche_core::Policy;
use tranche_scheduler::{BindOutcome, Candidates, Event};

use crate::{
    objects::{Pod, add_node, pod, uuid},
    world::{World, assert_nothing_leaked},
};

#[test]
fn a_reservation_keeps_a_burst_out_of_one_gap_until_it_expires() {
    let mut world = World::new(&[("a", &[24, 24])]);
    for id in ["t/one", "t/two"] {
        let info = pod(id, "14Gi").shared_info();
        let nodes = world.scheduler.filter(&info, &["a"], Candidates::Best, 0);
        assert_eq!(nodes.unwrap(), ["a"]);
    }
    let failure = world.submit(pod("t/late", "16Gi")).unwrap_err();
    assert_eq!(
        failure.diagnosis.to_string(),
        "InsufficientGpuMemory: the pod needs 16Gi of GPU memory, but the most free on one card \
         is 10Gi (of 24Gi, on node a)"
    );
    world.now = 5;
    assert_eq!(world.requeue(), ["t/late"]);
}

#[test]
fn a_waiting_pod_is_requeued_once_when_room_appears_on_a_node_that_it_can_use() {
    let mut world = World::new(&[("a", &[80]), ("b", &[80])]);
    world.fill("t", &["80Gi", "80Gi"]);
    world.nodes.pop();
    world.submit(pod("t/waiter", "40Gi")).unwrap_err();
    world.delete("t/1");
    assert_eq!(world.requeue(), [""; 0]);
    world.delete("t/0");
    assert_eq!(world.requeue(), ["t/waiter"]);
    assert_eq!(world.requeue(), [""; 0]);

    world.submit(pod("t/large", "100Gi")).unwrap_err();
    add_node(&mut world.scheduler, "new", &[140]);
    assert_eq!(world.requeue(), ["t/large"]);
}

#[test]
fn a_pod_that_came_and_went_unseen_is_released_by_the_next_list() {
    let mut scheduler = World::small().scheduler;
    let began = Instant::now();
    scheduler
        .begin_bind(&pod("t/brief", "80Gi").info, "b", 0)
        .unwrap();
    scheduler.finish_bind("t/brief", BindOutcome::Bound);
    scheduler.apply(Event::PodsListed(began));
    assert!(!scheduler.is_empty());
    scheduler.apply(Event::PodsListed(Instant::now() + Duration::from_nanos(1)));
    assert_nothing_leaked(&scheduler);
}

#[test]
fn a_pods_selector_chooses_the_cards_or_is_named_as_the_obstacle() {
    let mut world = World::new(&[("a", &[24, 40, 80]), ("b", &[24])]);
    world.nodes.reverse();
    let small = || pod("t/p", "4Gi");
    let mut avoids_model = small();
    avoids_model
        .info
        .selector
        .models
        .avoided
        .push("24GB".into());
    let mut wants_card = small();
    wants_card.info.selector.uuids.wanted.push(uuid("a", 2));
    let mut avoids_card = small().cards(2);
    avoids_card.info.selector.uuids.avoided.push(uuid("a", 1));
    for (pod, node, cards) in [
        (small(), "b", vec![0]),
        (small().policy(Policy::Spread), "a", vec![2]),
        (small().model("40gb"), "a", vec![1]),
        (avoids_model, "a", vec![1]),
        (wants_card, "a", vec![2]),
        (small().cards(2), "a", vec![0, 1]),
        (avoids_card, "a", vec![0, 2]),
    ] {
        let selector = pod.info.selector.clone();
        assert_eq!(world.submit(pod).unwrap(), node, "{selector:?}");
        assert_eq!(world.cards("t/p"), cards, "{selector:?}");
        world.delete("t/p");
    }
    for (pod, why) in [
        (small().model("T4"), "no available card matches"),
        (
            pod("t/p", "81Gi"),
            "no card is that large (the largest has 80Gi)",
        ),
        (
            pod("t/p", "30Gi").model("24GB"),
            "(the largest has 24Gi); only cards that match",
        ),
        (
            small().cards(4),
            "on each of 4 cards, but no node has more than 3",
        ),
        (
            pod("t/p", "50Gi").cards(2),
            "the most free on each of 2 cards is 40Gi",
        ),
    ] {
        let message = world.why_not(pod);
        assert!(message.contains(why), "{message}");
    }
    world.fill("u", &["20Gi", "20Gi"]);
    let message = world.why_not(pod("t/p", "20Gi").model("24GB"));
    assert!(
        message.contains("on one card is 4Gi (of 24Gi, on node a); only cards"),
        "{message}"
    );
}

#[test]
fn a_lack_of_slices_or_of_any_card_is_named() {
    let mut world = World::new(&[("a", &[24])]);
    let mut greedy = pod("t/p", "1Gi");
    greedy.info.slices = 97;
    assert!(world.why_not(greedy).starts_with("InsufficientSlices"));
    world.nodes.clear();
    assert!(
        world
            .why_not(pod("t/p", "1Gi"))
            .starts_with("NoCardsAvailable")
    );
}

#[test]
fn pods_that_are_to_be_apart_get_different_cards() {
    let mut world = World::new(&[("a", &[24, 24])]);
    let member_of = |job| move |pod: Pod| pod.label("job", job).apart_by("job");
    world.fill_with("t", &["1Gi", "1Gi"], member_of("x"));
    assert_ne!(world.cards("t/0"), world.cards("t/1"));
    // It is enough that one of two pods asks for it.
    let third = pod("t/third", "1Gi").label("job", "x");
    for pod in [third.clone().apart_by("job"), third] {
        assert!(world.why_not(pod).contains("must be apart from"));
    }
    world.submit(member_of("y")(pod("t/other", "1Gi"))).unwrap();
    world
        .submit(member_of("x")(pod("elsewhere/p", "1Gi")))
        .unwrap();
}

/// What part of 800 cards of 80 GiB is booked when the first pod has to wait.
fn booked_when_full(policy: Policy, seed: u64) -> f64 {
    let names: Vec<_> = (0..100).map(|node| node.to_string()).collect();
    let nodes: Vec<_> = names
        .iter()
        .map(|name| (name.as_str(), &[80u64; 8][..]))
        .collect();
    let mut scheduler = World::new(&nodes).scheduler;
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut placed = Vec::new();
    for serial in 1.. {
        let id = format!("t/{serial}");
        let gib: u32 = [2, 4, 8, 10, 16, 20, 24, 40][rng.usize(..8)];
        let info = pod(&id, &format!("{gib}Gi")).policy(policy).shared_info();
        if scheduler
            .filter(&info, &names, Candidates::Best, 0)
            .is_err()
        {
            break;
        }
        placed.push((id, gib));
        // Two pods end for each three that start.
        if serial % 3 == 0 {
            for _ in 0..2 {
                let (ended, _) = placed.swap_remove(rng.usize(..placed.len()));
                scheduler.apply(Event::PodDeleted(ended));
            }
        }
    }
    let booked: u32 = placed.iter().map(|(_, gib)| gib).sum();
    f64::from(booked) / (800.0 * 80.0)
}

#[test]
fn packing_books_99_percent_before_a_pod_waits() {
    let packed: Vec<_> = (0..10)
        .map(|seed| booked_when_full(Policy::Pack, seed))
        .collect();
    let spread = booked_when_full(Policy::Spread, 0);
    println!("pack {packed:.4?}, spread {spread:.4}");
    assert!(
        packed.iter().all(|part| *part >= 0.99) && spread < 0.9,
        "{packed:?} {spread}"
    );
}
