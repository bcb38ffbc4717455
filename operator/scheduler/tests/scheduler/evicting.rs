use serde_json::{Value, json};
use tranche_api::names::GPUS;
use tranche_runtime::Change;
use tranche_scheduler::{Cause, Claim, Eviction};

use crate::world::*;

fn eviction(world: &mut World, id: &str, share: &str, extra: Value) -> Eviction {
    world
        .submit(id, share, extra)
        .unwrap_err()
        .eviction
        .expect("nobody is evicted")
}

fn victims(world: &mut World, id: &str, share: &str, extra: Value) -> Vec<String> {
    let mut ids: Vec<_> = eviction(world, id, share, extra)
        .victims
        .into_iter()
        .map(|it| it.0.uid)
        .collect();
    ids.sort();
    ids
}

/// One card of 80 GiB, of which the namespace `own` is guaranteed half.
fn lent() -> World {
    let mut world = World::new(&[("a", &[80])]);
    world.quota("own/q", json!({"guaranteed": "50%"}));
    world
}

fn budget(world: &mut World, allowed: i32) {
    let status = json!({"disruptionsAllowed": allowed, "currentHealthy": 0, "desiredHealthy": 0, "expectedPods": 0});
    let budget = json!({"spec": {"selector": {"matchLabels": {"safe": "yes"}}}, "status": status});
    world
        .books
        .budget_changed(Change::Apply(object("t/budget", budget)));
}

#[test]
fn what_is_reclaimed_is_held_until_the_pod_has_it() {
    let mut world = lent();
    world.fill("t", &["10Gi", "10Gi", "20Gi", "36Gi"], priority(100));
    let eviction = eviction(&mut world, "own/p", "24Gi", json!({}));
    assert_eq!(
        eviction
            .victims
            .iter()
            .map(|it| (it.0.name.as_str(), it.1))
            .collect::<Vec<_>>(),
        [("2", Cause::Reclaimed)]
    );
    let again = world.schedule("own/p").unwrap_err();
    assert!(
        again.eviction.is_none() && again.why.contains("held for it on a"),
        "{again:?}"
    );
    world.why_not("t/small", "1Gi", priority(100));
    world.delete("t/2");
    world.why_not("t/replacement", "20Gi", priority(100));
    assert_eq!(world.wake(), ["own/p"]);
    world.schedule("own/p").unwrap();
}

#[test]
fn a_hold_takes_nothing_from_another_card() {
    let mut world = World::new(&[("a", &[80, 24])]);
    world.quota("own/q", json!({"guaranteed": "80Gi"}));
    world.fill("t", &["80Gi"], sized(80));
    assert_eq!(victims(&mut world, "own/p", "80Gi", sized(80)), ["t/0"]);
    world.submit("t/beside", "24Gi", sized(24)).unwrap();
}

#[test]
fn the_least_important_go_first_and_on_one_card() {
    let mut world = World::new(&[("a", &[24, 24])]);
    world.quota("own/q", json!({"guaranteed": "20Gi"}));
    world.fill("t", &["12Gi"], priority(1));
    world.fill("t", &["12Gi", "4Gi"], priority(9));
    world.fill("t", &["10Gi", "10Gi"], priority(2));
    assert_eq!(
        victims(&mut world, "own/p", "20Gi", json!({})),
        ["t/3", "t/4"]
    );
}

#[test]
fn nobody_is_evicted_for_a_pod_beyond_its_guarantee_or_its_limit_or_that_forbids_it() {
    let mut world = lent();
    world.fill("t", &["40Gi", "40Gi"], json!({}));
    world.why_not("own/p", "41Gi", json!({}));
    world.why_not(
        "own/p",
        "1Gi",
        json!({"spec": {"preemptionPolicy": "Never"}}),
    );
    world.why_not("own/p", "1Gi", annotations(json!({GPUS: "2"})));
    world.why_not("unguaranteed/p", "1Gi", json!({}));
    world.quota("own/cap", json!({"limit": "1Gi"}));
    world.why_not("own/p", "2Gi", priority(9));
    world.quota("t/q", json!({"limit": "79Gi"}));
    world.why_not("t/p", "2Gi", priority(9));
}

#[test]
fn nobody_is_pushed_below_a_guarantee() {
    let mut world = lent();
    world.quota("t/q", json!({"guaranteed": "70Gi"}));
    world.fill("t", &["64Gi", "6Gi", "5Gi", "5Gi"], json!({}));
    world.why_not("urgent/p", "11Gi", priority(9));
    // That would take a pod of 5Gi that is not borrowed at all.
    world.why_not("own/p", "12Gi", priority(9));
    assert_eq!(
        victims(&mut world, "own/p", "10Gi", json!({})),
        ["t/2", "t/3"]
    );
    // They have yet to leave, and their room is spoken for.
    world.why_not("own/next", "6Gi", json!({}));
}

#[test]
fn room_that_is_held_for_a_team_does_not_expose_its_guarantee() {
    let mut world = World::new(&[("a", &[80]), ("b", &[80])]);
    world.quota("t/q", json!({"guaranteed": "80Gi"}));
    world.fill("t", &["80Gi"], json!({}));
    world.fill("low", &["80Gi"], priority(-1));
    assert_eq!(
        victims(&mut world, "t/urgent", "80Gi", priority(9)),
        ["low/0"]
    );
    world.why_not("other/p", "80Gi", priority(5));
}

#[test]
fn a_team_does_not_reclaim_from_itself_but_its_parts_do() {
    let mut world = lent();
    world.quota("t/q", json!({"guaranteed": "40Gi"}));
    world.fill("t", &["40Gi"], json!({}));
    world.fill("own", &["30Gi", "10Gi"], json!({}));
    let web = || labels(json!({"part": "web"}));
    world.why_not("own/p", "10Gi", web());
    world.quota(
        "own/web",
        json!({"guaranteed": "10Gi", "podSelector": {"matchLabels": {"part": "web"}}}),
    );
    assert_eq!(victims(&mut world, "own/p", "10Gi", web()), ["own/1"]);
}

#[test]
fn budgets_and_critical_pods_are_respected() {
    let mut world = lent();
    world.fill("t", &["20Gi", "20Gi"], labels(json!({"safe": "yes"})));
    world.fill("system", &["40Gi"], priority(2_000_000_000));
    budget(&mut world, 1);
    world
        .submit("own/p", "30Gi", json!({}))
        .unwrap_err()
        .eviction
        .ok_or(())
        .unwrap_err();
    budget(&mut world, 2);
    assert_eq!(world.wake(), ["own/p"]);
    assert_eq!(
        world
            .schedule("own/p")
            .unwrap_err()
            .eviction
            .unwrap()
            .victims
            .len(),
        2
    );
}

#[test]
fn a_victim_that_cannot_be_evicted_or_never_leaves_is_passed_over() {
    let mut world = lent();
    world.fill("t", &["20Gi", "25Gi", "35Gi"], json!({}));
    let first = eviction(&mut world, "own/p", "20Gi", json!({}));
    world.books.eviction_failed(&first, 0, 0, 0);
    let mut next = |now| {
        world.now = now;
        assert_eq!(world.wake(), ["own/p"]);
        world
            .schedule("own/p")
            .unwrap_err()
            .eviction
            .unwrap()
            .victims[0]
            .0
            .uid
            .clone()
    };
    assert_eq!([next(0), next(100)], ["t/1", "t/0"]);
}

#[test]
fn priority_frees_cards_and_not_a_total() {
    let mut world = World::new(&[("a", &[24, 24])]);
    world.fill("t", &["20Gi", "2Gi"], priority(1));
    world.fill("t", &["18Gi"], priority(5));
    world.why_not("t/equal", "16Gi", priority(1));
    let mut both = priority(5);
    both["metadata"]["annotations"][GPUS] = "2".into();
    world.why_not("t/both", "8Gi", both);

    let claim = Claim::of(&pod("t/hungry", "16Gi", 0, &priority(5))).unwrap();
    let mut plans = vec![
        ("a".into(), vec!["t/1".into()]),
        ("unknown".into(), Vec::new()),
    ];
    world.books.complete_victims(&claim, &mut plans, 0);
    assert_eq!(plans, [("a".into(), vec!["t/1".into(), "t/0".into()])]);

    let eviction = eviction(&mut world, "t/urgent", "16Gi", priority(5));
    assert_eq!(
        (eviction.victims[0].0.name.as_str(), eviction.victims[0].1),
        ("0", Cause::Preempted)
    );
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
        world.quota("own/q", json!({"guaranteed": "60Gi"}));
        world.quota("t/q", json!({"guaranteed": guarantee}));
        world.fill("t", shares, json!({}));
        world.why_not("urgent/p", "60Gi", priority(9));
        let eviction = world
            .submit("own/p", "60Gi", json!({}))
            .unwrap_err()
            .eviction;
        let causes: Vec<_> = eviction
            .iter()
            .flat_map(|it| &it.victims)
            .map(|it| it.1)
            .collect();
        assert_eq!(
            causes,
            vec![Cause::Reclaimed; evicted],
            "{guarantee} {shares:?}"
        );
    }
}

#[test]
fn a_pod_that_is_partly_guaranteed_is_the_last_choice() {
    let mut world = World::new(&[("a", &[80]), ("b", &[80])]);
    world.quota("own/q", json!({"guaranteed": "80Gi"}));
    world.quota("t/q", json!({"guaranteed": "1Gi"}));
    world.fill("t", &["80Gi"], priority(-1));
    world.fill("u", &["40Gi", "40Gi"], priority(9));
    assert_eq!(
        victims(&mut world, "own/p", "80Gi", json!({})),
        ["u/0", "u/1"]
    );
}

#[test]
fn room_that_has_been_made_does_not_wait_for_the_victim_of_an_equal() {
    let mut world = lent();
    world.fill("t", &["20Gi", "20Gi", "40Gi"], json!({}));
    let first = victims(&mut world, "own/p", "20Gi", json!({}));
    assert_ne!(victims(&mut world, "own/next", "20Gi", json!({})), first);
    world.delete(&first[0]);
    assert!(world.wake().contains(&"own/p".into()));
    world.schedule("own/p").unwrap();
    let refusal = world.schedule("own/next").unwrap_err();
    assert!(
        refusal.eviction.is_none() && refusal.why.contains("held for it"),
        "{refusal:?}"
    );
}
