//! Which place a pod takes, of those in which it fits.

use std::convert::identity;

use tranche_core::Policy;
use tranche_scheduler::{Event, PodUsage};

use crate::{
    objects::{Pod, card_report, pod},
    world::World,
};

/// Places a pod. Gives its node and card, such as `a1`.
fn place(world: &mut World, pod: Pod) -> String {
    let id = pod.id().to_owned();
    let node = world.submit(pod).unwrap();
    format!("{node}{}", world.cards(&id)[0])
}

fn place_six(change: impl Fn(Pod) -> Pod) -> [String; 6] {
    let mut world = World::small();
    std::array::from_fn(|number| place(&mut world, change(pod(&format!("t/{number}"), "2Gi"))))
}

#[test]
fn replicas_take_different_nodes_and_then_different_cards() {
    assert_eq!(
        place_six(|pod| pod.replica_of("api")),
        ["a0", "b0", "a1", "b0", "a0", "a1"]
    );
    let spread = place_six(|pod| pod.replica_of("api").policy(Policy::Spread));
    assert_eq!(spread[..3], ["b0", "a0", "a1"]);
    assert_eq!(place_six(identity), ["a0"; 6]);
}

#[test]
fn replicas_never_wait_to_be_apart_and_heed_only_their_own_that_stay() {
    let mut world = World::small();
    let replica = |id, owner| pod(id, "2Gi").replica_of(owner);
    assert_eq!(place(&mut world, replica("t/0", "api")), "a0");
    assert_eq!(place(&mut world, replica("t/web", "web")), "a0");
    world.update("t/0", |pod| pod.deleted(0, 30));
    assert_eq!(place(&mut world, replica("t/1", "api")), "a0");
    world.fill("u", &["24Gi", "80Gi"]);
    assert_eq!(place(&mut world, replica("t/2", "api")), "a0");
}

#[test]
fn a_pod_that_is_restarted_for_a_larger_one_goes_to_another_card() {
    // A Deployment replaces a pod while it is still leaving, and a StatefulSet once it has gone.
    for has_gone in [false, true] {
        let mut world = World::new(&[("a", &[80]), ("b", &[40])]);
        // The large pod needs something that only the first node has.
        world.nodes.pop();
        world.fill("t", &["50Gi", "4Gi"]);
        world.submit(pod("t/large", "28Gi")).unwrap_err();
        world.nodes.push("b".into());
        if has_gone {
            world.delete("t/1");
        } else {
            world.update("t/1", |pod| pod.deleted(0, 30));
        }
        assert_eq!(place(&mut world, pod("t/harmless", "2Gi")), "a0");
        assert_eq!(place(&mut world, pod("t/again", "4Gi")), "b0");
        world.fill("u", &["36Gi"]);
        // With nowhere else to go, a pod does not wait.
        assert_eq!(place(&mut world, pod("t/last", "4Gi")), "a0");
    }
}

#[test]
fn a_card_is_passed_over_while_a_pod_that_was_deleted_by_force_may_be_on_it() {
    let mut world = World::new(&[("a", &[24, 40])]);
    let report_running = |world: &mut World, uids: &[&str]| {
        let mut report = card_report("a", &[24, 40]);
        report.pods.extend(uids.iter().map(|uid| PodUsage {
            uid: uid.to_string(),
            ..PodUsage::default()
        }));
        world.report("a", report);
    };
    world.fill("t", &["10Gi", "10Gi"]);
    report_running(&mut world, &["t/0", "t/1"]);
    world.apply(Event::PodEnded("t/0".into()));
    world.delete("t/0");
    assert_eq!(place(&mut world, pod("u/0", "1Gi")), "a0");
    world.delete("t/1");
    report_running(&mut world, &["t/1"]);
    assert_eq!(place(&mut world, pod("u/1", "1Gi")), "a1");
    report_running(&mut world, &[]);
    assert_eq!(place(&mut world, pod("u/2", "1Gi")), "a0");
}
