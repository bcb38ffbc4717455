//! Quotas that span namespaces, the default quota, and guarantees within guarantees.

use tranche_core::{Bytes, QuotaName};
use tranche_scheduler::{
    Event, EvictionCause, LabelRequirement, LabelSelector, PdbSpec, QuotaScope,
};

use crate::{
    objects::{Pod, key, namespace, pod, quota, team},
    world::{World, assert_nothing_leaked},
};

/// The namespaces `a` and `b` are in the team `v`, and `x` is in the team `w`.
fn with_teams(cards: &[u64]) -> World {
    let mut world = World::new(&[("n", cards)]);
    for (name, team) in [("a", "v"), ("b", "v"), ("x", "w")] {
        world.apply(namespace(name, team));
    }
    world
}

fn booked(world: &World, id: &str) -> u64 {
    world.quota_report(id).booked.0 >> 30
}

/// The namespaces of the pods that are evicted for a new one.
fn victims(world: &mut World, pod: Pod) -> Vec<String> {
    let eviction = world.submit(pod).unwrap_err().eviction;
    let victims = eviction
        .map(|eviction| eviction.victims)
        .unwrap_or_default();
    victims.into_iter().map(|(key, _)| key.namespace).collect()
}

#[test]
fn a_team_has_one_limit_over_its_namespaces_beside_their_own() {
    let mut world = with_teams(&[80]);
    world.quota(team("v").limit("30Gi"));
    world.quota(quota("a/v").limit("12Gi"));
    world.fill("a", &["10Gi"]);
    world.fill("b", &["16Gi"]);
    world.fill("x", &["40Gi"]);
    assert_eq!(
        world.why_not(pod("b/p", "5Gi")),
        "QuotaExceeded: the pod needs 5Gi of GPU memory, but cluster quota \"v\" has only 4Gi left \
         (limit: 30Gi, booked: 26Gi)"
    );
    assert!(
        world
            .why_not(pod("a/p", "3Gi"))
            .contains("but quota \"v\" has only 2Gi")
    );
}

#[test]
fn relabelling_a_namespace_moves_its_use_and_evicts_nobody() {
    let mut world = with_teams(&[80]);
    world.quota(team("v").limit("40Gi"));
    world.quota(team("w").limit("20Gi").guaranteed("20Gi"));
    world.fill("a", &["30Gi"]);
    world.submit(pod("b/waits", "20Gi")).unwrap_err();

    world.apply(namespace("a", "w"));
    assert_eq!([booked(&world, "v"), booked(&world, "w")], [0, 30]);
    assert_eq!(world.requeue(), ["b/waits"]);
    assert!(
        world
            .why_not(pod("x/p", "1Gi").priority(9))
            .contains("\"w\" has none left")
    );
}

#[test]
fn the_default_quota_is_for_each_namespace_that_has_no_quota_and_no_team() {
    let mut world = with_teams(&[80]);
    world.fill("a", &["8Gi"]);
    world.quota(quota("").scope(QuotaScope::Default).limit("10Gi"));
    let is_held = |world: &mut World| {
        let result = world.submit(pod("a/p", "4Gi"));
        world.delete("a/p");
        result.is_err_and(|failure| failure.diagnosis.to_string().contains("the default quota"))
    };
    assert!(is_held(&mut world));
    world.fill("b", &["10Gi"]);

    for (other, id, replaces_it) in [
        (quota("a/q").limit("50Gi"), "a/q", true),
        (team("v").limit("50Gi"), "v", true),
        (team("v").limit("0").on_model("H100"), "v", false),
        (
            quota("all").scope(QuotaScope::Cluster(LabelSelector::default())),
            "all",
            false,
        ),
    ] {
        world.quota(other);
        assert_eq!(is_held(&mut world), !replaces_it, "{id}");
        world.apply(Event::QuotaDeleted(key(id)));
        assert!(is_held(&mut world), "{id}");
    }
    let reports = world.scheduler.quota_reports();
    assert!(
        reports.len() == 3
            && reports
                .iter()
                .all(|report| report.name == QuotaName::Default)
    );
}

#[test]
fn a_new_namespace_is_awaited_only_if_its_labels_can_matter() {
    let mut world = with_teams(&[80]);
    assert!(!world.scheduler.awaits_namespace("new"));
    world.quota(team("v").limit("1Gi"));
    assert!(world.scheduler.awaits_namespace("new"));
    world.apply(namespace("new", "v"));
    assert!(!world.scheduler.awaits_namespace("new"));
}

#[test]
fn a_team_reclaims_its_whole_guarantee_from_any_of_its_namespaces() {
    for own in ["0", "10Gi"] {
        let mut world = with_teams(&[80]);
        world.quota(team("v").guaranteed("40Gi"));
        world.quota(quota("a/q").guaranteed(own));
        world.fill("a", &["10Gi"]);
        world.fill("b", &["10Gi"]);
        world.fill("x", &["20Gi"; 3]);
        assert_eq!(victims(&mut world, pod("a/large", "30Gi")), [""; 0]);
        world.delete("a/large");
        assert_eq!(victims(&mut world, pod("a/p", "20Gi")), ["x"], "{own}");
    }
}

#[test]
fn a_namespace_takes_its_guarantee_from_its_own_team_however_much_that_has_borrowed() {
    for teammates in [4, 7] {
        let mut world = with_teams(&[80]);
        world.quota(team("v").guaranteed("40Gi"));
        world.quota(quota("a/q").guaranteed("10Gi"));
        world.fill("b", &vec!["10Gi"; teammates]);
        world.now = 1;
        world.fill("x", &vec!["10Gi"; 8 - teammates]);
        assert_eq!(victims(&mut world, pod("a/p", "10Gi")), ["b"]);
        assert_eq!(victims(&mut world, pod("b/again", "10Gi")), [""; 0]);
    }
}

#[test]
fn a_pod_is_protected_by_its_namespaces_guarantee_and_by_its_teams() {
    let mut world = with_teams(&[80]);
    world.quota(team("v").guaranteed("40Gi"));
    world.quota(team("w").guaranteed("60Gi"));
    world.quota(quota("a/q").guaranteed("30Gi"));
    world.fill("b", &["10Gi"; 5]);
    world.now = 1;
    world.fill("a", &["10Gi"; 3]);
    assert_eq!(victims(&mut world, pod("x/large", "50Gi")), [""; 0]);
    world.delete("x/large");
    assert_eq!(victims(&mut world, pod("x/p", "40Gi")), ["b"; 4]);
}

#[test]
fn a_namespaces_guarantee_is_part_of_its_teams() {
    let mut world = with_teams(&[100]);
    let backing = |world: &World, id| {
        let backing = world.quota_report(id).backing.unwrap();
        (
            backing.guaranteed.0 >> 30,
            backing.capacity.0 >> 30,
            backing.team,
        )
    };
    world.quota(team("v").guaranteed("60Gi"));
    world.quota(quota("a/q").guaranteed("30Gi"));
    world.quota(quota("b/q").guaranteed("30Gi"));
    world.quota(quota("x/q").guaranteed("20Gi"));
    assert_eq!(backing(&world, "a/q"), (80, 100, None));

    world.quota(quota("b/q").guaranteed("40Gi"));
    assert_eq!(backing(&world, "a/q"), (70, 60, Some("v".into())));
    assert_eq!(backing(&world, "x/q"), (90, 100, None));

    let department = LabelSelector(vec![LabelRequirement::Exists("team".into())]);
    world.quota(
        quota("d")
            .scope(QuotaScope::Cluster(department))
            .guaranteed("95Gi"),
    );
    assert_eq!(backing(&world, "d"), (95, 100, None));
    assert!(world.scheduler.teams().contains(&("a".into(), "v".into())));
}

#[test]
fn a_guarantee_overrides_a_disruption_budget_only_after_its_time() {
    for after in [Some(600), None] {
        let mut world = with_teams(&[80]);
        let guarantee = team("v").guaranteed("40Gi");
        world.quota(match after {
            Some(after) => guarantee.overriding_budgets_after(after),
            None => guarantee,
        });
        world.fill("x", &["40Gi"; 2]);
        world.apply(Event::PdbApplied(PdbSpec {
            key: key("x/budget"),
            pods: LabelSelector::default(),
            disruptions_allowed: 0,
        }));
        world
            .submit(pod("a/beyond", "50Gi").priority(9))
            .unwrap_err();
        world.submit(pod("a/p", "40Gi")).unwrap_err();
        world.now = 599;
        assert_eq!(world.requeue(), [""; 0]);
        world.now = 610;
        assert_eq!(world.requeue(), Vec::from_iter(after.map(|_| "a/p")));
        let eviction = world.schedule("a/p").unwrap_err().eviction;
        assert_eq!(
            eviction.map(|eviction| (eviction.victims.len(), eviction.victims[0].1)),
            after.map(|_| (1, EvictionCause::ReclaimedOverBudget))
        );
    }
}

#[test]
fn what_is_free_is_grouped_only_by_what_quotas_can_tell_apart() {
    let mut world = World::new(&[("a", &[24, 24]), ("b", &[24]), ("c", &[80])]);
    world.fill("t", &["70Gi", "20Gi", "21Gi"]);
    let most_free = |world: &World| -> Vec<_> {
        let groups = world.scheduler.card_groups().into_iter();
        groups
            .map(|group| (group.node_labels.len(), group.most_free))
            .collect()
    };
    assert_eq!(
        most_free(&world),
        [(0, Bytes::gib(24)), (0, Bytes::gib(10))]
    );
    world.quota(quota("t/q").on_node("b"));
    assert_eq!(
        most_free(&world)[..2],
        [(0, Bytes::gib(24)), (1, Bytes::gib(4))]
    );
}

/// `World` counts every total again after each step.
#[test]
fn totals_and_limits_hold_through_any_change_of_quotas_and_namespaces() {
    for seed in 0..20 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let mut world = World::small();
        if seed % 2 == 0 {
            world.quota(quota("").scope(QuotaScope::Default).limit("12Gi"));
        }
        for serial in 0..200 {
            let name = rng.choice(["a", "b", "c"]).unwrap();
            let group = rng.choice(["v", "w"]).unwrap();
            match rng.u8(..10) {
                0 | 1 => world.apply(namespace(name, group)),
                2 => world.apply(Event::NamespaceDeleted(key(name))),
                3 if rng.bool() => world.quota(team(group).limit("20Gi").on_model("24GB")),
                3 => world.quota(team(group).limit("20Gi")),
                4 => world.quota(quota(&format!("{name}/q")).limit("16Gi")),
                5 if rng.bool() => world.apply(Event::QuotaDeleted(key(group))),
                5 => world.apply(Event::QuotaDeleted(key(&format!("{name}/q")))),
                6 => {
                    if let Some(id) = rng.choice(world.pods.keys()).cloned() {
                        world.delete(&id);
                    }
                }
                _ => {
                    let before = world.scheduler.quota_reports();
                    let _ = world.submit(pod(&format!("{name}/{serial}"), "4Gi"));
                    for now in world.scheduler.quota_reports() {
                        let then = before.iter().find(|then| then.key == now.key).unwrap();
                        assert!(now.booked <= now.limit.unwrap().max(then.booked), "{now:?}");
                    }
                }
            }
        }
        for id in world.pods.keys().cloned().collect::<Vec<_>>() {
            world.delete(&id);
        }
        assert_nothing_leaked(&world.scheduler);
    }
}
