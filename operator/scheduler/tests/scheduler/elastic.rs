//! Pods that book their share, and need room for their limit.

use tranche_core::{Bytes, Policy, elastic::HostMemory};
use tranche_scheduler::{CardReport, CardUsage, Event, NodeSpec, PodUsage, ScaleDown};

use crate::{
    objects::{card_report, elastic, key, node_spec, pod, quota, uuid},
    world::World,
};

/// Places pods that book nothing. Their names are numbers, from 0.
fn fill(world: &mut World, namespace: &str, limits: &[&str]) {
    world.fill_with(namespace, limits, |pod| {
        let limit = pod.info.requests[0].share.to_string();
        pod.limit(&limit).share("0")
    });
}

/// What a pod holds of one card of node `a`.
fn usage(world: &World, id: &str, used_gib: u64) -> PodUsage {
    let assignment = &world.pods[id].binding.as_ref().unwrap().assignment;
    let card = &assignment.pools[0].cards[0];
    let usage = CardUsage {
        pool: 0,
        uuid: card.uuid.clone(),
        limit: card.resources.limit,
        used: Bytes::gib(used_gib),
    };
    PodUsage {
        uid: id.into(),
        revision: assignment.revision,
        cards: vec![usage],
    }
}

#[test]
fn a_pod_books_its_share_on_a_card_that_could_hold_its_limit() {
    let mut world = World::new(&[("a", &[24])]);
    world.quota(quota("t/q").limit("100%"));
    world.fill("u", &["10Gi"]);
    assert_eq!(
        world.why_not(elastic("t/p", "1Gi", "15Gi")),
        "InsufficientGpuMemory: the pod needs 15Gi of GPU memory for its limit, but the most free on one card is 14Gi (of 24Gi, on node a)"
    );
    assert!(
        world
            .why_not(elastic("u/p", "0", "25Gi"))
            .starts_with("CardsTooSmall")
    );
    world.submit(elastic("t/p", "1Gi", "50%")).unwrap();
    let sizes = world.pods["t/p"].assigned_cards()[0].resources;
    assert_eq!((sizes.booked, sizes.limit), (Bytes::gib(1), Bytes::gib(12)));
    let report = world.quota_report("t/q");
    assert_eq!(
        (report.booked, report.elastic_total),
        (Bytes::gib(1), Bytes::gib(12))
    );
    // A pod with no limit never waits for a burst.
    world.fill("u", &["13Gi"]);
}

#[test]
fn a_card_is_oversubscribed_four_times_at_most() {
    let mut world = World::new(&[("a", &[24])]);
    world.fill("u", &["4Gi"]);
    fill(&mut world, "t", &["20Gi"; 4]);
    assert!(world.submit(elastic("t/p", "0", "13Gi")).is_err());
    assert!(
        world
            .why_still("t/p")
            .ends_with("would add up to over 4 times its capacity")
    );
    world.submit(elastic("t/small", "0", "12Gi")).unwrap();
    assert_eq!(world.requeue(), [""; 0]);
    world.delete("t/0");
    assert_eq!(world.requeue(), ["t/p"]);
}

#[test]
fn pods_are_spread_by_their_limits_and_their_use() {
    let mut world = World::new(&[("a", &[24, 24])]);
    fill(&mut world, "t", &["20Gi", "8Gi", "8Gi"]);
    assert_eq!(
        ["t/0", "t/1", "t/2"].map(|id| world.cards(id)),
        [[0], [1], [1]]
    );
    let pods = vec![usage(&world, "t/1", 8)];
    world.report(
        "a",
        CardReport {
            pods,
            ..card_report("a", &[24, 24])
        },
    );
    fill(&mut world, "t", &["8Gi"]);
    assert_eq!(world.cards("t/3"), [0]);
    world
        .submit(elastic("t/packed", "0", "8Gi").policy(Policy::Pack))
        .unwrap();
    assert_eq!(world.cards("t/packed"), [0]);
}

#[test]
fn cards_of_different_sizes_are_filled_in_proportion() {
    let mut world = World::new(&[("a", &[20]), ("b", &[80])]);
    fill(&mut world, "t", &["10Gi"; 20]);
    let on_small = world
        .pods
        .values()
        .filter(|pod| pod.assigned_cards()[0].uuid == uuid("a", 0));
    assert!((3..=4).contains(&on_small.count()));
}

#[test]
fn later_bookings_leave_limits_reachable_while_they_fit_elsewhere() {
    let mut world = World::new(&[("a", &[24]), ("b", &[24])]);
    assert_eq!(world.submit(elastic("t/e", "2Gi", "20Gi")).unwrap(), "a");
    let nodes = [("1", "4Gi"), ("2", "1Gi"), ("3", "20Gi"), ("4", "8Gi")]
        .map(|(name, share)| world.submit(pod(&format!("u/{name}"), share)).unwrap());
    assert_eq!(nodes, ["a", "b", "b", "a"]);
}

#[test]
fn a_node_needs_an_agent_for_them_and_host_memory_for_their_copies() {
    let mut world = World::new(&[("a", &[24])]);
    world.report(
        "a",
        CardReport {
            serves_elastic_pods: false,
            ..card_report("a", &[24])
        },
    );
    let failure = world.submit(elastic("t/p", "0", "20Gi")).unwrap_err();
    assert_eq!(failure.diagnosis.reason.token(), "NoElasticNode");
    assert_eq!(world.requeue(), [""; 0]);
    world.report("a", card_report("a", &[24]));
    assert_eq!(world.requeue(), ["t/p"]);
    world.schedule("t/p").unwrap();

    let spec = NodeSpec {
        host_memory: Bytes::gib(32),
        ..node_spec("a", &[24])
    };
    world.apply(Event::NodeApplied(key("a"), spec));
    let with_memory = |limit: Option<u64>| {
        let mut pod = elastic("t/q", "0", "12Gi");
        pod.info.host_memory = HostMemory {
            request: Bytes::gib(1),
            limit: limit.map(Bytes::gib),
        };
        pod
    };
    assert_eq!(
        world.why_not(with_memory(None)),
        "InsufficientHostMemory: the pod needs 13Gi of host memory in case it is parked, but node a has 12Gi left"
    );
    world.submit(with_memory(Some(12))).unwrap();
}

#[test]
fn a_quota_caps_each_limit_unless_it_bounds_their_sum() {
    let mut world = World::new(&[("a", &[80])]);
    for (quota, max) in [
        (quota("t/q").limit("16Gi"), "16Gi"),
        (quota("t/q").limit("0"), "0"),
        (quota("t/q").limit("40Gi").max_per_pod("8Gi"), "8Gi"),
        (quota("t/q").max_per_pod("10%"), "10%"),
    ] {
        world.quota(quota);
        assert_eq!(
            world.why_not(elastic("t/p", "0", "20Gi")),
            format!(
                "LimitAboveQuota: the pod needs 20Gi of GPU memory for its limit, but quota \"q\" allows a pod at most {max}"
            )
        );
    }
    world.quota(
        quota("t/q")
            .limit("4Gi")
            .max_per_pod("3Gi")
            .elastic_limit("50Gi"),
    );
    fill(&mut world, "t", &["20Gi"; 2]);
    assert!(
        world
            .why_not(elastic("t/p", "0", "20Gi"))
            .ends_with("its elasticLimit left (10Gi of 50Gi)")
    );
    assert!(
        world
            .why_not(elastic("t/p", "4Gi", "5Gi"))
            .starts_with("PodMaximumExceeded")
    );
    world.fill("t", &["3Gi"]);
    assert!(
        world
            .why_not(elastic("t/p", "2Gi", "5Gi"))
            .starts_with("QuotaExceeded")
    );
}

#[test]
fn a_guarantee_makes_room_only_for_limits_that_fit_within_it() {
    let mut world = World::new(&[("a", &[24, 24])]);
    world.quota(quota("t/q").guaranteed("24Gi"));
    world.fill("u", &["24Gi", "24Gi"]);
    let eviction = world
        .submit(elastic("t/0", "0", "20Gi"))
        .unwrap_err()
        .eviction
        .unwrap();
    world.delete(&eviction.victims[0].0.uid);
    // The room for its whole limit is kept for it.
    world.why_not(pod("u/again", "5Gi"));
    world.schedule("t/0").unwrap();
    world.fill("v", &["10Gi"]);
    world.why_not(elastic("t/1", "0", "20Gi"));
}

#[test]
fn a_pod_that_books_nothing_is_not_reclaimed_from() {
    let mut world = World::new(&[("a", &[24])]);
    world.quota(quota("t/q").guaranteed("24Gi"));
    fill(&mut world, "u", &["24Gi"; 4]);
    world.why_not(elastic("t/0", "0", "20Gi"));
    let eviction = world
        .submit(elastic("t/1", "0", "20Gi").priority(1))
        .unwrap_err()
        .eviction;
    assert_eq!(eviction.unwrap().victims.len(), 1);
}

#[test]
fn a_pod_that_books_nothing_is_still_on_its_card() {
    let mut world = World::new(&[("a", &[24]), ("b", &[24])]);
    fill(&mut world, "t", &["20Gi"]);
    world.fill("u", &["10Gi"]);
    assert_eq!(
        world.scheduler.scale_down_changes(),
        [("a".into(), ScaleDown::Blocked)]
    );
    world.report(
        "a",
        CardReport {
            failed: vec![uuid("a", 0)],
            ..card_report("a", &[])
        },
    );
    assert_eq!(world.scheduler.pods_on_failed_cards().len(), 1);
}

#[test]
fn both_sizes_can_be_resized() {
    let mut world = World::new(&[("a", &[24])]);
    world.submit(elastic("t/0", "8Gi", "12Gi")).unwrap();
    world.fill("u", &["4Gi"]);
    let ask = |world: &mut World, share: &str, limit: &str| {
        world.now += 60;
        world.update("t/0", |pod| pod.share(share).limit(limit));
        world.write_resize_patches()
    };
    let sizes = |world: &World| {
        let sizes = world.pods["t/0"].assigned_cards()[0].resources;
        [sizes.request, sizes.limit, sizes.booked].map(|size| size.0 >> 30)
    };
    assert_eq!(
        ask(&mut world, "8Gi", "21Gi"),
        "NoRoom: the pod asks for 8Gi with a limit of 21Gi but keeps 8Gi with a limit of 12Gi, because other pods' bookings leave it only 20Gi of its card"
    );
    world.quota(quota("t/q").elastic_limit("16Gi"));
    assert!(ask(&mut world, "8Gi", "20Gi").starts_with("OverQuota"));
    assert!(ask(&mut world, "0", "16Gi").starts_with("Applying"));
    assert_eq!(sizes(&world), [0, 16, 8]);

    // Once the node knows the new share, all that the pod holds is burst.
    let pods = vec![usage(&world, "t/0", 10)];
    world.report(
        "a",
        CardReport {
            pods,
            ..card_report("a", &[24])
        },
    );
    assert_eq!(
        world.write_resize_patches(),
        "Resized: the pod has been given 0 with a limit of 16Gi"
    );
    assert_eq!(sizes(&world), [0, 16, 0]);

    world.update("u/0", |pod| pod.limit("8Gi"));
    assert!(world.scheduler.resize_patches(world.now).is_empty());
}
