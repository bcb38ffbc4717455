//! Taints, and the pods that must leave a node or a card.

use tranche_scheduler::{Event, Taint, TaintAction};

use crate::{
    objects::{card_report, key, node_spec, uuid},
    world::World,
};

fn taint_changes(world: &World) -> Vec<(Taint, TaintAction)> {
    let changes = world.scheduler.taint_changes().into_iter();
    changes
        .map(|change| (change.taint, change.action))
        .collect()
}

#[test]
fn a_node_is_tainted_while_a_contested_card_has_shares() {
    let mut world = World::new(&[("a", &[80])]);
    world.fill("t", &["1Gi"]);
    let mut report = card_report("a", &[]);
    report.contested.push(uuid("a", 0));
    world.report("a", report);
    assert_eq!(
        taint_changes(&world),
        [(Taint::Contested, TaintAction::Add)]
    );

    let mut spec = node_spec("a", &[80]);
    spec.taints = vec![Taint::Contested, Taint::Startup];
    world.apply(Event::NodeApplied(key("a"), spec));
    // An agent that is not ready may not have looked for other plugins yet.
    world.apply(Event::GpuNodeApplied(key("a"), None));
    assert_eq!(taint_changes(&world), []);
    world.report("a", card_report("a", &[80]));
    let removals = [Taint::Contested, Taint::Startup].map(|taint| (taint, TaintAction::Remove));
    assert_eq!(taint_changes(&world), removals);
}

#[test]
fn only_pods_that_stay_must_be_told_to_leave() {
    let mut world = World::new(&[("a", &[24, 24])]);
    world.fill("t", &["10Gi", "10Gi", "10Gi"]);
    world.update("t/0", |pod| pod.deleted(0, 30));
    let mut report = card_report("a", &[24, 24]);
    report.failed.push(report.cards.remove(0).uuid);
    world.report("a", report);
    let on_failed = world.scheduler.pods_on_failed_cards();
    let ids: Vec<_> = on_failed.iter().map(|found| &found.pod.uid).collect();
    assert_eq!(ids, ["t/1"]);

    assert_eq!(world.scheduler.pods_blocking_upgrades(), []);
    let mut spec = node_spec("a", &[24, 24]);
    spec.awaits_driver_upgrade = true;
    world.apply(Event::NodeApplied(key("a"), spec));
    assert_eq!(world.scheduler.pods_blocking_upgrades().len(), 2);
}
