use serde_json::json;
use tranche_api::{GrantUse, PodUse, StuckResize, names::GPU_MEMORY, placement::Placement};
use tranche_runtime::Change;

use crate::world::*;

/// Lets the leader write. Gives what it tells the pod's owner.
fn settle(world: &mut World) -> String {
    let mut told = String::new();
    for amendment in world.books.amendments(world.now) {
        world.patch(&amendment.pod.uid, amending(&amendment));
        told.extend(
            amendment
                .news
                .map(|news| format!("{}: {}", news.reason, news.message)),
        );
    }
    told
}

fn ask(world: &mut World, share: &str) -> String {
    world.patch("t/0", annotations(json!({GPU_MEMORY: share})));
    settle(world)
}

/// The limit and the booking, in GiB.
fn sizes(world: &World) -> (u64, u64) {
    let grant = Placement::of(&world.pods["t/0"]).unwrap().pools[0].cards[0].clone();
    (grant.limit >> 30, grant.booked >> 30)
}

fn report(world: &mut World, revision: u32, limit: u64, used: u64) -> String {
    let grant = GrantUse {
        pool: 0,
        uuid: uuid("a", 0),
        limit_bytes: limit << 30,
        used_bytes: used << 30,
        ..GrantUse::default()
    };
    let pod = PodUse {
        uid: "t/0".into(),
        revision,
        grants: vec![grant],
        ..PodUse::default()
    };
    world
        .books
        .cards_changed(Change::Apply(gpu_node("a", &[80], &[pod])));
    settle(world)
}

#[test]
fn a_raise_waits_with_a_reason_until_card_and_quota_have_room() {
    let mut world = World::new(&[("a", &[80])]);
    world.quota("t/q", json!({"limit": "40Gi"}));
    world.fill("t", &["10Gi"], json!({}));
    world.fill("u", &["50Gi"], json!({}));
    ask(&mut world, "25%");
    assert_eq!(
        report(&mut world, 1, 20, 1),
        "Resized: the pod has been granted 25% of GPU memory"
    );
    let kept = "the pod asks for 50Gi and keeps 25%, because it needs 30Gi more and";
    assert_eq!(
        ask(&mut world, "50Gi"),
        format!("OverQuota: {kept} quota q has 20Gi left (20Gi of 40Gi booked)")
    );
    world.quota("t/q", json!({"perPod": {"max": "45Gi"}}));
    assert!(ask(&mut world, "46Gi").ends_with("quota q allows a pod at most 45Gi"));
    world.quota("t/q", json!({"limit": "50Gi"}));
    assert_eq!(
        ask(&mut world, "50Gi"),
        format!("NoRoom: {kept} its card has 10Gi free")
    );
    assert_eq!((settle(&mut world).as_str(), sizes(&world)), ("", (20, 20)));
    assert!(ask(&mut world, "0.25").starts_with("Resized"));
    ask(&mut world, "50Gi");
    world.delete("u/0");
    assert!(settle(&mut world).starts_with("Applying"));
    assert!(report(&mut world, 2, 50, 1).starts_with("Resized"));
    assert_eq!(sizes(&world), (50, 50));
}

#[test]
fn a_raise_stays_booked_until_its_outcome_is_known() {
    let mut world = World::new(&[("a", &[80])]);
    world.fill("t", &["10Gi"], json!({}));
    world.patch("t/0", annotations(json!({GPU_MEMORY: "80Gi"})));
    assert_eq!(world.books.amendments(0).len(), 1);
    world
        .books
        .pod_changed(Change::Apply(world.pods["t/0"].clone()));
    world.why_not("u/p", "1Gi", json!({}));
    assert_eq!(world.books.amendments(2).len(), 1);
    ask(&mut world, "10Gi");
    world.submit("u/p", "70Gi", json!({})).unwrap();
}

#[test]
fn a_cut_is_offered_to_others_only_as_the_node_sees_it_freed() {
    let mut world = World::new(&[("a", &[80])]);
    world.fill("t", &["80Gi"], json!({}));
    world.submit("u/p", "40Gi", json!({})).unwrap_err();
    ask(&mut world, "10Gi");
    report(&mut world, 0, 10, 1);
    assert_eq!(sizes(&world), (10, 80));
    report(&mut world, 1, 10, 60);
    assert_eq!((sizes(&world), world.wake().len()), ((10, 60), 0));
    report(&mut world, 2, 10, 1);
    assert_eq!((sizes(&world), world.wake().len()), ((10, 10), 1));
}

#[test]
fn a_fraction_is_not_resized_by_a_change_of_its_card() {
    let mut world = World::new(&[("a", &[80])]);
    world.fill("t", &["50%"], json!({}));
    add_node(&mut world.books, "a", &[60]);
    assert_eq!(
        (ask(&mut world, "50 %").as_str(), sizes(&world)),
        ("", (40, 40))
    );
}

#[test]
fn a_resize_is_done_only_when_the_node_says_so() {
    let mut world = World::new(&[("a", &[80])]);
    world.fill("t", &["20Gi"], json!({}));
    let granted = "the pod has been granted 10Gi of GPU memory";
    let applying = format!("Applying: {granted}, which its node has yet to apply");
    assert_eq!(ask(&mut world, "10Gi"), applying);
    world.now = 100;
    assert_eq!(report(&mut world, 0, 20, 1), "");

    let mut node = gpu_node("a", &[80], &[]);
    let stuck = StuckResize {
        uid: "t/0".into(),
        revision: 1,
        message: "the disk is full".into(),
    };
    node.status.as_mut().unwrap().stuck_resizes.push(stuck);
    world.books.cards_changed(Change::Apply(node));
    assert_eq!(settle(&mut world), format!("{applying}: the disk is full"));

    assert_eq!(report(&mut world, 1, 10, 1), format!("Resized: {granted}"));
    assert_eq!((sizes(&world), settle(&mut world).as_str()), ((10, 10), ""));
}
