//! What quotas allow, and the figures that they report.

use tranche_scheduler::{CardReport, Event};

use crate::{
    objects::{add_node, card_report, key, pod, quota},
    world::{World, assert_nothing_leaked},
};

/// A quota's limit, guarantee and bookings.
fn figures(world: &World, id: &str) -> [String; 3] {
    let report = world.quota_report(id);
    [report.limit.unwrap(), report.guarantee, report.booked].map(|bytes| bytes.to_string())
}

#[test]
fn every_quota_applies() {
    let mut world = World::small();
    world.quota(quota("t/tight").limit("25%"));
    world.quota(quota("t/loose").limit("100Gi"));
    world.fill("t", &["30Gi"]);
    assert_eq!(
        world.why_not(pod("t/second", "25%")),
        "QuotaExceeded: the pod needs 6Gi of GPU memory, but quota \"tight\" has only 2Gi left \
         (limit: 32Gi, booked: 30Gi)"
    );
}

#[test]
fn a_pod_selector_divides_a_namespace_and_follows_labels() {
    let mut world = World::small();
    world.fill_with("t", &["8Gi"], |pod| pod.label("kind", "batch"));
    world.quota(
        quota("t/batch")
            .limit("10Gi")
            .pods_labelled("kind", "batch"),
    );
    world.submit(pod("t/free", "20Gi")).unwrap();
    world
        .submit(pod("t/waits", "4Gi").label("kind", "batch"))
        .unwrap_err();
    assert_eq!(world.quota_report("t/batch").waiting_pods, 1);
    world.update("t/0", |pod| pod.label("kind", "web"));
    assert_eq!(world.requeue(), ["t/waits"]);
}

#[test]
fn a_gpu_selector_counts_only_its_cards_and_fractions_follow_the_cluster() {
    for selecting in [quota("t/q").on_model("24gb"), quota("t/q").on_node("a")] {
        let mut world = World::small();
        world.quota(selecting.limit("25%"));
        assert_eq!(world.submit(pod("t/0", "10Gi")).unwrap(), "a");
        assert_eq!(world.submit(pod("t/1", "10Gi")).unwrap(), "b");
        assert_eq!(figures(&world, "t/q"), ["12Gi", "0", "10Gi"]);
        add_node(&mut world.scheduler, "a", &[24, 24, 24, 24]);
        assert_eq!(figures(&world, "t/q"), ["24Gi", "0", "10Gi"]);
        // The pod may well be running still.
        world.apply(Event::GpuNodeDeleted(key("a")));
        assert_eq!(figures(&world, "t/q"), ["0", "0", "10Gi"]);
    }
}

#[test]
fn a_maximum_bounds_each_pod() {
    let mut world = World::small();
    world.quota(quota("t/q").max_per_pod("10Gi"));
    world.quota(quota("u/q").max_per_pod("25%"));
    assert_eq!(
        world.why_not(pod("t/p", "6Gi").cards(2)),
        "PodMaximumExceeded: the pod needs 12Gi of GPU memory, but quota \"q\" allows a pod at most 10Gi"
    );
    assert!(world.why_not(pod("u/p", "21Gi")).ends_with("at most 25%"));
    assert_eq!(world.submit(pod("u/p", "7Gi")).unwrap(), "b");
    assert_eq!(world.submit(pod("t/p", "25%")).unwrap(), "a");
}

#[test]
fn guarantees_beyond_their_cards_are_reported() {
    let mut world = World::small();
    let backing = |world: &World, id| {
        let backing = world.quota_report(id).backing.unwrap();
        let verdict = if backing.is_oversubscribed() {
            "exceeds"
        } else {
            "fits in"
        };
        format!("{} {verdict} {}", backing.guaranteed, backing.capacity)
    };
    world.quota(quota("t/all").guaranteed("50%"));
    world.quota(quota("t/part").guaranteed("40Gi").pods_labelled("a", "b"));
    world.quota(quota("u/small").guaranteed("48Gi").on_model("24GB"));
    assert_eq!(backing(&world, "t/all"), "112Gi fits in 128Gi");
    world.quota(quota("v/small").guaranteed("1Gi").on_node("a"));
    assert_eq!(backing(&world, "u/small"), "49Gi exceeds 48Gi");
    assert_eq!(backing(&world, "t/all"), "113Gi fits in 128Gi");
    world.quota(quota("v/small").guaranteed("17Gi"));
    for id in ["t/all", "u/small"] {
        assert_eq!(backing(&world, id), "129Gi exceeds 128Gi");
    }
}

#[test]
fn a_pod_that_is_stuck_in_its_deletion_keeps_its_card_and_not_its_quota() {
    let mut world = World::new(&[("a", &[80]), ("b", &[80])]);
    world.quota(quota("t/q").limit("80Gi"));
    assert_eq!(world.submit(pod("t/old", "80Gi")).unwrap(), "a");
    world.update("t/old", |pod| pod.deleted(0, 30));
    world.submit(pod("t/new", "80Gi")).unwrap_err();
    world.now = 60;
    assert_eq!(world.requeue(), [""; 0]);
    world.now = 61;
    assert_eq!(world.requeue(), ["t/new"]);
    world.update("t/old", |pod| pod.label("seen", "again"));
    assert_eq!(figures(&world, "t/q"), ["80Gi", "0", "0"]);
    assert_eq!(world.schedule("t/new").unwrap(), "b");
    assert!(
        world
            .why_not(pod("u/p", "1Gi"))
            .contains("the most free on one card is 0")
    );

    world.delete("t/old");
    assert_eq!(figures(&world, "t/q"), ["80Gi", "0", "80Gi"]);
    world.delete("t/new");
    assert_nothing_leaked(&world.scheduler);
}

#[test]
fn a_node_that_is_away_or_unreadable_is_closed_and_does_not_shrink_a_quota() {
    let before = card_report("b", &[80]);
    let away = CardReport {
        away: before.cards.clone(),
        ..CardReport::default()
    };
    for after in [Some(away), None] {
        let mut world = World::small();
        world.quota(quota("t/q").limit("25%").guaranteed("12.5%"));
        world.quota(quota("t/small").limit("50%").on_model("24GB"));
        world.submit(pod("t/drained", "30Gi")).unwrap();
        for _ in 0..2 {
            world.apply(Event::GpuNodeApplied(key("b"), after.clone()));
        }
        assert_eq!(figures(&world, "t/q"), ["32Gi", "16Gi", "30Gi"]);
        assert_eq!(figures(&world, "t/small"), ["24Gi", "0", "0"]);
        world.delete("t/drained");
        assert_eq!(world.submit(pod("t/moved", "20Gi")).unwrap(), "a");
        assert!(
            world
                .why_not(pod("u/p", "80Gi"))
                .starts_with("InsufficientGpuMemory")
        );

        world.report("b", before.clone());
        assert_eq!(figures(&world, "t/q")[0], "32Gi");
        world.apply(Event::GpuNodeDeleted(key("b")));
        assert_eq!(figures(&world, "t/q")[0], "12Gi");
    }
}
