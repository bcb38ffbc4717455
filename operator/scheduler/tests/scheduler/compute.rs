//! Pods that ask for a part of their cards' time.

use tranche_core::Policy;
use tranche_scheduler::CardReport;

use crate::{
    objects::{card_report, pod, quota},
    world::World,
};

#[test]
fn other_pods_keep_off_a_latency_pods_card_while_they_fit_elsewhere() {
    let mut world = World::new(&[("a", &[24, 24])]);
    world.submit(pod("t/server", "4Gi").latency()).unwrap();
    world.fill("u", &["10Gi", "10Gi", "10Gi"]);
    assert_eq!(
        ["t/server", "u/0", "u/1", "u/2"].map(|id| world.cards(id)),
        [[0], [1], [1], [0]]
    );
    world.delete("t/server");
    world.delete("u/1");
    world.fill("v", &["4Gi"]);
    assert_eq!(world.cards("v/0"), [0]);
}

#[test]
fn pods_with_a_weight_get_cards_of_their_own_first_unless_they_ask_to_be_packed() {
    let mut world = World::small();
    world.fill_with("t", &["4Gi"; 3], |pod| pod.weight(30));
    let mut cards: Vec<_> = world
        .pods
        .values()
        .map(|pod| pod.assigned_cards()[0].uuid.clone())
        .collect();
    cards.sort();
    cards.dedup();
    assert_eq!(cards.len(), 3);
    assert_eq!(world.submit(pod("t/spread", "4Gi").weight(5)).unwrap(), "b");
    assert_eq!(
        world
            .submit(pod("t/packed", "4Gi").weight(5).policy(Policy::Pack))
            .unwrap(),
        "a"
    );
}

#[test]
fn a_quota_bounds_the_weight_and_must_allow_the_class_on_its_cards() {
    let mut world = World::small();
    world.quota(quota("t/large").on_node("b").limit("100%"));
    assert_eq!(world.submit(pod("t/0", "4Gi").latency()).unwrap(), "a");
    assert_eq!(
        world.why_not(pod("t/p", "40Gi").latency()),
        "LatencyNotAllowed: the pod is in the latency class, but quota \"large\" does not allow that"
    );
    world.quota(quota("t/large").on_node("b").compute(20, true));
    assert!(
        world
            .why_not(pod("t/p", "40Gi").weight(21))
            .ends_with("allows at most 20")
    );
    world
        .submit(pod("t/1", "40Gi").latency().weight(20))
        .unwrap();
}

#[test]
fn a_node_that_cannot_divide_time_takes_only_other_pods() {
    let mut world = World::new(&[("a", &[24])]);
    world.report(
        "a",
        CardReport {
            divides_compute: false,
            ..card_report("a", &[24])
        },
    );
    world.fill("u", &["4Gi"]);
    let failure = world.submit(pod("t/p", "4Gi").weight(30)).unwrap_err();
    assert_eq!(failure.diagnosis.reason.token(), "NoComputeNode");
    world.update("u/0", |pod| pod.weight(5));
    assert!(
        world
            .write_resize_patches()
            .contains("its node cannot divide")
    );
    world.report("a", card_report("a", &[24]));
    assert_eq!(world.requeue(), ["t/p"]);
}

#[test]
fn a_running_pods_weight_rises_only_within_its_quota_and_its_class_stays() {
    let mut world = World::new(&[("a", &[24])]);
    world.submit(pod("t/0", "4Gi").weight(50)).unwrap();
    world.quota(quota("t/q").compute(20, true));
    let mut ask = |weight| {
        world.now += 60;
        world.update("t/0", |pod| pod.weight(weight).latency());
        let told = world.write_resize_patches();
        let assignment = &world.pods["t/0"].binding.as_ref().unwrap().assignment;
        assert!(!assignment.compute.unwrap().is_latency);
        (
            told,
            assignment.compute.unwrap().weight(),
            assignment.revision,
        )
    };
    let (told, weight, revision) = ask(60);
    assert!(
        told.starts_with("OverQuota: the pod keeps a compute weight of 50"),
        "{told}"
    );
    assert_eq!((weight, revision), (50, 0));
    let (told, weight, revision) = ask(40);
    assert!(
        told.starts_with("Applying") && told.contains("a compute weight of 40"),
        "{told}"
    );
    assert_eq!((weight, revision), (40, 1));
}
