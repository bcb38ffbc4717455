use serde_json::{Value, json};
use tranche_api::{PodUse, names::POLICY};
use tranche_runtime::Change;

use crate::world::*;

fn owned_by(kind: &str, uid: &str) -> Value {
    let owner =
        json!({"apiVersion": "v1", "kind": kind, "name": uid, "uid": uid, "controller": true});
    json!({"metadata": {"ownerReferences": [owner]}})
}

/// Places a pod. Gives its node and card, such as `a1`.
fn place(world: &mut World, id: &str, share: &str, extra: &Value) -> String {
    let node = world.submit(id, share, extra.clone()).unwrap();
    format!("{node}{}", world.cards(id)[0])
}

fn place_six(extra: &Value) -> [String; 6] {
    let mut world = World::small();
    std::array::from_fn(|number| place(&mut world, &format!("t/{number}"), "2Gi", extra))
}

#[test]
fn replicas_take_different_nodes_and_then_different_cards() {
    for kind in ["ReplicaSet", "StatefulSet"] {
        let mut replica = owned_by(kind, "api");
        assert_eq!(place_six(&replica), ["a0", "b0", "a1", "b0", "a0", "a1"]);
        replica["metadata"]["annotations"][POLICY] = "spread".into();
        assert_eq!(place_six(&replica)[..3], ["b0", "a0", "a1"]);
    }
    assert_eq!(place_six(&owned_by("Job", "batch")), ["a0"; 6]);
}

#[test]
fn replicas_never_wait_to_be_apart_and_heed_only_their_own_that_stay() {
    let (mut world, api) = (World::small(), owned_by("ReplicaSet", "api"));
    assert_eq!(place(&mut world, "t/0", "2Gi", &api), "a0");
    assert_eq!(
        place(&mut world, "t/web", "2Gi", &owned_by("ReplicaSet", "web")),
        "a0"
    );
    world.patch("t/0", deleted(0, 30));
    assert_eq!(place(&mut world, "t/1", "2Gi", &api), "a0");
    world.fill("u", &["24Gi", "80Gi"], json!({}));
    assert_eq!(place(&mut world, "t/2", "2Gi", &api), "a0");
}

#[test]
fn a_pod_that_is_restarted_for_a_larger_one_goes_to_another_card() {
    // A Deployment replaces a pod while it is still leaving, and a StatefulSet once it has gone.
    for has_gone in [false, true] {
        let mut world = World::new(&[("a", &[80]), ("b", &[40])]);
        // The large pod needs something that only the first node has.
        world.nodes.pop();
        world.fill("t", &["50Gi", "4Gi"], json!({}));
        world.submit("t/large", "28Gi", json!({})).unwrap_err();
        world.nodes.push("b".into());
        if has_gone {
            world.delete("t/1");
        } else {
            world.patch("t/1", deleted(0, 30));
        }
        assert_eq!(place(&mut world, "t/harmless", "2Gi", &json!({})), "a0");
        assert_eq!(place(&mut world, "t/again", "4Gi", &json!({})), "b0");
        world.fill("u", &["36Gi"], json!({}));
        // With nowhere else to go, a pod does not wait.
        assert_eq!(place(&mut world, "t/last", "4Gi", &json!({})), "a0");
    }
}

#[test]
fn a_card_is_passed_over_while_a_pod_that_was_deleted_by_force_may_be_on_it() {
    let mut world = World::new(&[("a", &[24, 40])]);
    let report = |world: &mut World, uids: &[&str]| {
        let uses: Vec<_> = uids
            .iter()
            .map(|uid| PodUse {
                uid: uid.to_string(),
                ..PodUse::default()
            })
            .collect();
        world
            .books
            .cards_changed(Change::Apply(gpu_node("a", &[24, 40], &uses)));
    };
    world.fill("t", &["10Gi", "10Gi"], json!({}));
    report(&mut world, &["t/0", "t/1"]);
    world.patch("t/0", json!({"status": {"phase": "Succeeded"}}));
    world.delete("t/0");
    assert_eq!(place(&mut world, "u/0", "1Gi", &json!({})), "a0");
    world.delete("t/1");
    report(&mut world, &["t/1"]);
    assert_eq!(place(&mut world, "u/1", "1Gi", &json!({})), "a1");
    report(&mut world, &[]);
    assert_eq!(place(&mut world, "u/2", "1Gi", &json!({})), "a0");
}
