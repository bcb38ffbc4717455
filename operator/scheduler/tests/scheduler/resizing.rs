//! Growing and shrinking the share of the pod `t/0`, which is on a card of 80 GiB.

use tranche_core::Bytes;
use tranche_scheduler::{CardUsage, PodUsage, StuckResize};

use crate::{
    objects::{add_node, card_report, pod, quota, uuid},
    world::World,
};

fn ask(world: &mut World, share: &str) -> String {
    world.update("t/0", |pod| pod.share(share));
    world.write_resize_patches()
}

/// The limit and the booking, in GiB.
fn sizes(world: &World) -> (u64, u64) {
    let resources = world.pods["t/0"].assigned_cards()[0].resources;
    (resources.limit.0 >> 30, resources.booked.0 >> 30)
}

fn report(world: &mut World, revision: u32, limit_gib: u64, used_gib: u64) -> String {
    let mut report = card_report("a", &[80]);
    report.pods.push(PodUsage {
        uid: "t/0".into(),
        revision,
        cards: vec![CardUsage {
            pool: 0,
            uuid: uuid("a", 0),
            limit: Bytes::gib(limit_gib),
            used: Bytes::gib(used_gib),
        }],
    });
    world.report("a", report);
    world.write_resize_patches()
}

#[test]
fn growth_waits_with_a_reason_until_card_and_quota_have_room() {
    let mut world = World::new(&[("a", &[80])]);
    world.quota(quota("t/q").limit("40Gi"));
    world.fill("t", &["10Gi"]);
    world.fill("u", &["50Gi"]);
    ask(&mut world, "25%");
    assert_eq!(
        report(&mut world, 1, 20, 1),
        "Resized: the pod has been given 25% of GPU memory"
    );
    let kept = "the pod asks for 50Gi but keeps 25%, because it needs 30Gi more and";
    assert_eq!(
        ask(&mut world, "50Gi"),
        format!("OverQuota: {kept} quota \"q\" has only 20Gi left (limit: 40Gi, booked: 20Gi)")
    );
    world.quota(quota("t/q").max_per_pod("45Gi"));
    assert!(ask(&mut world, "46Gi").ends_with("quota \"q\" allows a pod at most 45Gi"));
    world.quota(quota("t/q").limit("50Gi"));
    assert_eq!(
        ask(&mut world, "50Gi"),
        format!("NoRoom: {kept} its card has 10Gi free")
    );
    assert_eq!(world.write_resize_patches(), "");
    assert_eq!(sizes(&world), (20, 20));
    assert!(ask(&mut world, "0.25").starts_with("Resized"));
    ask(&mut world, "50Gi");
    world.delete("u/0");
    assert!(world.write_resize_patches().starts_with("Applying"));
    assert!(report(&mut world, 2, 50, 1).starts_with("Resized"));
    assert_eq!(sizes(&world), (50, 50));
}

#[test]
fn growth_stays_booked_until_its_outcome_is_known() {
    let mut world = World::new(&[("a", &[80])]);
    world.fill("t", &["10Gi"]);
    world.update("t/0", |pod| pod.share("80Gi"));
    assert_eq!(world.scheduler.resize_patches(0).len(), 1);
    world.apply(world.pods["t/0"].event());
    world.why_not(pod("u/p", "1Gi"));
    assert_eq!(world.scheduler.resize_patches(2).len(), 1);
    ask(&mut world, "10Gi");
    world.submit(pod("u/p", "70Gi")).unwrap();
}

#[test]
fn a_shrink_is_offered_to_others_only_as_the_node_sees_it_freed() {
    let mut world = World::new(&[("a", &[80])]);
    world.fill("t", &["80Gi"]);
    world.submit(pod("u/p", "40Gi")).unwrap_err();
    ask(&mut world, "10Gi");
    report(&mut world, 0, 10, 1);
    assert_eq!(sizes(&world), (10, 80));
    report(&mut world, 1, 10, 60);
    assert_eq!(sizes(&world), (10, 60));
    assert_eq!(world.requeue(), [""; 0]);
    report(&mut world, 2, 10, 1);
    assert_eq!(sizes(&world), (10, 10));
    assert_eq!(world.requeue(), ["u/p"]);
}

#[test]
fn a_fraction_is_not_resized_by_a_change_of_its_card() {
    let mut world = World::new(&[("a", &[80])]);
    world.fill("t", &["50%"]);
    add_node(&mut world.scheduler, "a", &[60]);
    assert_eq!(ask(&mut world, "50 %"), "");
    assert_eq!(sizes(&world), (40, 40));
}

#[test]
fn a_resize_is_done_only_when_the_node_says_so() {
    let mut world = World::new(&[("a", &[80])]);
    world.fill("t", &["20Gi"]);
    let given = "the pod has been given 10Gi of GPU memory";
    let applying = format!("Applying: {given}, which its node has yet to apply");
    assert_eq!(ask(&mut world, "10Gi"), applying);
    world.now = 100;
    assert_eq!(report(&mut world, 0, 20, 1), "");

    let mut stuck = card_report("a", &[80]);
    stuck.stuck_resizes.push(StuckResize {
        uid: "t/0".into(),
        revision: 1,
        message: "the disk is full".into(),
    });
    world.report("a", stuck);
    assert_eq!(
        world.write_resize_patches(),
        format!("{applying}: the disk is full")
    );

    assert_eq!(report(&mut world, 1, 10, 1), format!("Resized: {given}"));
    assert_eq!(sizes(&world), (10, 10));
    assert_eq!(world.write_resize_patches(), "");
}
