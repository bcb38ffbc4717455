use std::collections::VecDeque;

use serde_json::json;

use crate::world::*;

/// Pods of 10 GiB arrive every second, always asked about first, and last `life` seconds. Gives how
/// long a pod of 60 GiB waits among them.
fn wait_in_a_stream(mut world: World, life: i64) -> i64 {
    let mut running = VecDeque::new();
    for now in 0..20 * life {
        world.now = now;
        while let Some((id, _)) =
            running.pop_front_if(|(_, since): &mut (String, i64)| now - *since >= life)
        {
            world.delete(&id);
        }
        // At first they come slowly, so that they do not all end together.
        if now >= life || now % (life / 8) == 0 {
            let id = format!("t/{now}");
            match world.submit(&id, "10Gi", json!({})) {
                Ok(_) => running.push_back((id, now)),
                Err(_) => world.delete(&id),
            }
        }
        if now == life {
            world.submit("t/large", "60Gi", json!({})).unwrap_err();
        }
        if !world.wake().is_empty() && world.schedule("t/large").is_ok() {
            return now - life;
        }
    }
    i64::MAX
}

#[test]
fn a_large_pod_is_not_starved_of_a_card_or_of_quota() {
    for life in [16, 800] {
        let mut bounded = World::new(&[("a", &[800])]);
        bounded.quota("t/q", json!({"limit": "80Gi"}));
        for world in [World::new(&[("a", &[80])]), bounded] {
            let waited = wait_in_a_stream(world, life);
            assert!(waited <= 3 * life, "{waited} s among pods of {life} s");
        }
    }
}

/// A pod of 60 GiB that has been overtaken by one of 30 GiB.
fn overtaken() -> World {
    let mut world = World::new(&[("a", &[80])]);
    world.fill("t", &["50Gi"], json!({}));
    world.submit("t/large", "60Gi", json!({})).unwrap_err();
    world.now = 20;
    world.wake();
    // Nothing is kept idle while only older pods are in its way.
    world.submit("t/passer", "30Gi", json!({})).unwrap();
    world.delete("t/0");
    world.wake();
    world
}

#[test]
fn a_hold_yields_to_priority_and_to_a_guarantee() {
    let mut world = overtaken();
    assert!(
        world
            .schedule("t/large")
            .unwrap_err()
            .why
            .ends_with("later pods are leaving room for it")
    );
    world.why_not("t/small", "1Gi", json!({}));
    world.submit("t/urgent", "1Gi", priority(1)).unwrap();
    world.quota("own/q", json!({"guaranteed": "1Gi"}));
    world.submit("own/p", "1Gi", json!({})).unwrap();
}

#[test]
fn a_hold_ends_when_the_pod_in_its_way_stays() {
    let mut world = overtaken();
    world.submit("t/small", "1Gi", json!({})).unwrap_err();
    world.now = 80;
    assert_eq!([world.wake(), world.wake()].concat(), ["t/small"]);
}

#[test]
fn a_hold_ends_when_the_scheduler_stops_asking() {
    let mut world = overtaken();
    world.delete("t/passer");
    assert_eq!(world.wake(), ["t/large"]);
    world.why_not("t/next", "30Gi", json!({}));
    world.now += 30;
    world.wake();
    world.submit("t/next", "30Gi", json!({})).unwrap();
}

#[test]
fn time_behind_a_gate_earns_no_hold() {
    let mut world = World::new(&[("a", &[80])]);
    world.create("t/large", "60Gi", json!({}));
    world.now = 1000;
    world.submit("t/earlier", "30Gi", json!({})).unwrap();
    world.schedule("t/large").unwrap_err();
    world.now += 20;
    world.wake();
    world.submit("t/small", "1Gi", json!({})).unwrap();
}
