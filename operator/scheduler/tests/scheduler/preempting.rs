//! Who is evicted for a pod that fits nowhere.

use tranche_core::unschedulable::Unschedulable;
use tranche_scheduler::{Candidates, Event, Eviction, EvictionCause, NodeVictims, PdbSpec};

use crate::{
    objects::{Pod, key, pod, quota, with_label},
    world::World,
};

fn eviction(world: &mut World, pod: Pod) -> Eviction {
    world
        .submit(pod)
        .unwrap_err()
        .eviction
        .expect("nobody is evicted")
}

fn victims(world: &mut World, pod: Pod) -> Vec<String> {
    let victims = eviction(world, pod).victims.into_iter();
    let mut ids: Vec<_> = victims.map(|(victim, _)| victim.uid).collect();
    ids.sort();
    ids
}

/// One card of 80 GiB, of which the namespace `own` is guaranteed half.
fn half_guaranteed() -> World {
    let mut world = World::new(&[("a", &[80])]);
    world.quota(quota("own/q").guaranteed("50%"));
    world
}

fn set_pdb(world: &mut World, disruptions_allowed: usize) {
    world.apply(Event::PdbApplied(PdbSpec {
        key: key("t/pdb"),
        pods: with_label("safe", "yes"),
        disruptions_allowed,
    }));
}

#[track_caller]
fn assert_waits_on_node_a_and_evicts_no_more(world: &mut World, id: &str) {
    let failure = world.schedule(id).unwrap_err();
    let waits = matches!(
        &failure.diagnosis.reason,
        Unschedulable::WaitingForEvictions { node, .. } if node == "a"
    );
    assert!(waits && failure.eviction.is_none(), "{failure:?}");
}

#[test]
fn what_is_reclaimed_is_kept_until_the_pod_has_it() {
    let mut world = half_guaranteed();
    world.fill_with("t", &["10Gi", "10Gi", "20Gi", "36Gi"], |pod| {
        pod.priority(100)
    });
    let eviction = eviction(&mut world, pod("own/p", "24Gi"));
    assert_eq!(eviction.victims, [(key("t/2"), EvictionCause::Reclaimed)]);
    assert_waits_on_node_a_and_evicts_no_more(&mut world, "own/p");
    world.why_not(pod("t/small", "1Gi").priority(100));
    world.delete("t/2");
    world.why_not(pod("t/replacement", "20Gi").priority(100));
    assert_eq!(world.requeue(), ["own/p"]);
    world.schedule("own/p").unwrap();
}

#[test]
fn a_nomination_takes_nothing_from_another_card() {
    let mut world = World::new(&[("a", &[80, 24])]);
    world.quota(quota("own/q").guaranteed("80Gi"));
    world.fill_with("t", &["80Gi"], Pod::with_slices);
    assert_eq!(
        victims(&mut world, pod("own/p", "80Gi").with_slices()),
        ["t/0"]
    );
    world.submit(pod("t/beside", "24Gi").with_slices()).unwrap();
}

#[test]
fn the_least_important_go_first_and_on_one_card() {
    let mut world = World::new(&[("a", &[24, 24])]);
    world.quota(quota("own/q").guaranteed("20Gi"));
    world.fill_with("t", &["12Gi"], |pod| pod.priority(1));
    world.fill_with("t", &["12Gi", "4Gi"], |pod| pod.priority(9));
    world.fill_with("t", &["10Gi", "10Gi"], |pod| pod.priority(2));
    assert_eq!(victims(&mut world, pod("own/p", "20Gi")), ["t/3", "t/4"]);
}

#[test]
fn nobody_is_evicted_for_a_pod_beyond_its_guarantee_or_its_limit_or_that_forbids_it() {
    let mut world = half_guaranteed();
    world.fill("t", &["40Gi", "40Gi"]);
    world.why_not(pod("own/p", "41Gi"));
    world.why_not(pod("own/p", "1Gi").never_preempting());
    world.why_not(pod("own/p", "1Gi").cards(2));
    world.why_not(pod("unguaranteed/p", "1Gi"));
    world.quota(quota("own/cap").limit("1Gi"));
    world.why_not(pod("own/p", "2Gi").priority(9));
    world.quota(quota("t/q").limit("79Gi"));
    world.why_not(pod("t/p", "2Gi").priority(9));
}

#[test]
fn nobody_is_pushed_below_a_guarantee() {
    let mut world = half_guaranteed();
    world.quota(quota("t/q").guaranteed("70Gi"));
    world.fill("t", &["64Gi", "6Gi", "5Gi", "5Gi"]);
    world.why_not(pod("urgent/p", "11Gi").priority(9));
    // That would take a pod of 5Gi that is not borrowed at all.
    world.why_not(pod("own/p", "12Gi").priority(9));
    assert_eq!(victims(&mut world, pod("own/p", "10Gi")), ["t/2", "t/3"]);
    // They have yet to leave, and their room is kept for that pod.
    world.why_not(pod("own/next", "6Gi"));
}

#[test]
fn a_teams_nomination_does_not_expose_its_guarantee() {
    let mut world = World::new(&[("a", &[80]), ("b", &[80])]);
    world.quota(quota("t/q").guaranteed("80Gi"));
    world.fill("t", &["80Gi"]);
    world.fill_with("low", &["80Gi"], |pod| pod.priority(-1));
    assert_eq!(
        victims(&mut world, pod("t/urgent", "80Gi").priority(9)),
        ["low/0"]
    );
    world.why_not(pod("other/p", "80Gi").priority(5));
}

#[test]
fn a_team_does_not_reclaim_from_itself_but_its_parts_do() {
    let mut world = half_guaranteed();
    world.quota(quota("t/q").guaranteed("40Gi"));
    world.fill("t", &["40Gi"]);
    world.fill("own", &["30Gi", "10Gi"]);
    let web = pod("own/p", "10Gi").label("part", "web");
    world.why_not(web.clone());
    world.quota(
        quota("own/web")
            .guaranteed("10Gi")
            .pods_labelled("part", "web"),
    );
    assert_eq!(victims(&mut world, web), ["own/1"]);
}

#[test]
fn disruption_budgets_and_critical_pods_are_respected() {
    let mut world = half_guaranteed();
    world.fill_with("t", &["20Gi", "20Gi"], |pod| pod.label("safe", "yes"));
    world.fill_with("system", &["40Gi"], |pod| pod.priority(2_000_000_000));
    set_pdb(&mut world, 1);
    let failure = world.submit(pod("own/p", "30Gi")).unwrap_err();
    assert!(failure.eviction.is_none());
    set_pdb(&mut world, 2);
    assert_eq!(world.requeue(), ["own/p"]);
    let failure = world.schedule("own/p").unwrap_err();
    assert_eq!(failure.eviction.unwrap().victims.len(), 2);
}

#[test]
fn a_victim_that_cannot_be_evicted_or_never_leaves_is_passed_over() {
    let mut world = half_guaranteed();
    world.fill("t", &["20Gi", "25Gi", "35Gi"]);
    let first = eviction(&mut world, pod("own/p", "20Gi"));
    world.scheduler.eviction_failed(&first, 0, Some(0), 0);
    let victim_at = |now| {
        world.now = now;
        assert_eq!(world.requeue(), ["own/p"]);
        let eviction = world.schedule("own/p").unwrap_err().eviction.unwrap();
        eviction.victims[0].0.uid.clone()
    };
    assert_eq!([0, 100].map(victim_at), ["t/1", "t/0"]);
}

#[test]
fn priority_frees_cards_and_not_a_total() {
    let mut world = World::new(&[("a", &[24, 24])]);
    world.fill_with("t", &["20Gi", "2Gi"], |pod| pod.priority(1));
    world.fill_with("t", &["18Gi"], |pod| pod.priority(5));
    world.why_not(pod("t/equal", "16Gi").priority(1));
    world.why_not(pod("t/both", "8Gi").priority(5).cards(2));

    let on = |node: &str, victims: &[&str]| NodeVictims {
        node: node.into(),
        victims: victims.iter().map(|uid| uid.to_string()).collect(),
    };
    let hungry = pod("t/hungry", "16Gi").priority(5);
    let proposals = vec![on("a", &["t/1"]), on("unknown", &[])];
    assert_eq!(
        world.scheduler.preempt(&hungry.info, proposals, 0),
        [on("a", &["t/1", "t/0"])]
    );

    let eviction = eviction(&mut world, pod("t/urgent", "16Gi").priority(5));
    assert_eq!(eviction.victims[0], (key("t/0"), EvictionCause::Preempted));
}

#[test]
fn a_pod_that_is_over_half_borrowed_yields_to_a_guarantee() {
    for (guarantee, shares, evicted) in [
        ("1Gi", &["80Gi"][..], 1),
        ("39Gi", &["80Gi"], 1),
        ("40Gi", &["80Gi"], 0),
        ("1Gi", &["40Gi", "40Gi"], 2),
        ("20Gi", &["40Gi", "40Gi"], 0),
    ] {
        let mut world = World::new(&[("a", &[80]), ("b", &[24, 24])]);
        world.quota(quota("own/q").guaranteed("60Gi"));
        world.quota(quota("t/q").guaranteed(guarantee));
        world.fill("t", shares);
        world.why_not(pod("urgent/p", "60Gi").priority(9));
        let eviction = world.submit(pod("own/p", "60Gi")).unwrap_err().eviction;
        let victims = eviction
            .map(|eviction| eviction.victims)
            .unwrap_or_default();
        let causes: Vec<_> = victims.into_iter().map(|(_, cause)| cause).collect();
        assert_eq!(
            causes,
            vec![EvictionCause::Reclaimed; evicted],
            "{guarantee} {shares:?}"
        );
    }
}

#[test]
fn a_pod_that_is_partly_guaranteed_is_the_last_choice() {
    let mut world = World::new(&[("a", &[80]), ("b", &[80])]);
    world.quota(quota("own/q").guaranteed("80Gi"));
    world.quota(quota("t/q").guaranteed("1Gi"));
    world.fill_with("t", &["80Gi"], |pod| pod.priority(-1));
    world.fill_with("u", &["40Gi", "40Gi"], |pod| pod.priority(9));
    assert_eq!(victims(&mut world, pod("own/p", "80Gi")), ["u/0", "u/1"]);
}

#[test]
fn room_that_has_been_made_does_not_wait_for_the_victim_of_an_equal() {
    let mut world = half_guaranteed();
    world.fill("t", &["20Gi", "20Gi", "40Gi"]);
    let first = victims(&mut world, pod("own/p", "20Gi"));
    assert_ne!(victims(&mut world, pod("own/next", "20Gi")), first);
    world.delete(&first[0]);
    assert!(world.requeue().contains(&"own/p".into()));
    world.schedule("own/p").unwrap();
    assert_waits_on_node_a_and_evicts_no_more(&mut world, "own/next");
}

#[test]
fn a_pod_keeps_its_room_between_a_bind_that_conflicts_and_the_next() {
    let mut world = World::new(&[("a", &[24])]);
    world.create(pod("t/owner", "20Gi"));
    let owner = world.pods["t/owner"].shared_info();
    let offered = world.scheduler.filter(&owner, &["a"], Candidates::Best, 0);
    assert_eq!(offered.unwrap(), ["a"]);
    world.scheduler.begin_bind(&owner, "a", 0).unwrap();
    world.scheduler.reserve_again(&owner, 0);

    world.submit(pod("t/cuts-in", "10Gi")).unwrap_err();
    world.scheduler.begin_bind(&owner, "a", 1).unwrap();
}
