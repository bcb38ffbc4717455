//! Room is kept for a pod that later ones overtake.

use std::collections::VecDeque;

use tranche_scheduler::{Seconds, Timestamp};

use crate::{
    objects::{pod, quota},
    world::World,
};

/// Pods of 10 GiB arrive every second, always asked about first, and last `life` seconds. Gives how
/// long a pod of 60 GiB waits among them.
fn wait_in_a_stream(mut world: World, life: Seconds) -> Seconds {
    let mut running = VecDeque::<(String, Timestamp)>::new();
    for now in 0..20 * life {
        world.now = now;
        while let Some((id, _)) = running.pop_front_if(|(_, since)| now - *since >= life) {
            world.delete(&id);
        }
        // At first they come slowly, so that they do not all end together.
        if now >= life || now % (life / 8) == 0 {
            let id = format!("t/{now}");
            match world.submit(pod(&id, "10Gi")) {
                Ok(_) => running.push_back((id, now)),
                Err(_) => world.delete(&id),
            }
        }
        if now == life {
            world.submit(pod("t/large", "60Gi")).unwrap_err();
        }
        if !world.requeue().is_empty() && world.schedule("t/large").is_ok() {
            return now - life;
        }
    }
    Seconds::MAX
}

#[test]
fn a_large_pod_is_not_starved_of_a_card_or_of_quota() {
    for life in [16, 800] {
        let mut bounded = World::new(&[("a", &[800])]);
        bounded.quota(quota("t/q").limit("80Gi"));
        for world in [World::new(&[("a", &[80])]), bounded] {
            let waited = wait_in_a_stream(world, life);
            assert!(waited <= 3 * life, "{waited} s among pods of {life} s");
        }
    }
}

/// A pod of 60 GiB that has been overtaken by one of 30 GiB.
fn overtaken() -> World {
    let mut world = World::new(&[("a", &[80])]);
    world.fill("t", &["50Gi"]);
    world.submit(pod("t/large", "60Gi")).unwrap_err();
    world.now = 20;
    world.requeue();
    // Nothing is kept idle while only older pods are in its way.
    world.submit(pod("t/passer", "30Gi")).unwrap();
    world.delete("t/0");
    world.requeue();
    world
}

#[test]
fn a_nomination_yields_to_priority_and_to_a_guarantee() {
    let mut world = overtaken();
    assert!(
        world
            .schedule("t/large")
            .unwrap_err()
            .diagnosis
            .is_nominated
    );
    world.why_not(pod("t/small", "1Gi"));
    world.submit(pod("t/urgent", "1Gi").priority(1)).unwrap();
    world.quota(quota("own/q").guaranteed("1Gi"));
    world.submit(pod("own/p", "1Gi")).unwrap();
}

#[test]
fn a_nomination_ends_when_the_pod_in_its_way_stays() {
    let mut world = overtaken();
    world.submit(pod("t/small", "1Gi")).unwrap_err();
    world.now = 80;
    assert_eq!([world.requeue(), world.requeue()].concat(), ["t/small"]);
}

#[test]
fn a_nomination_ends_when_kube_scheduler_stops_asking() {
    let mut world = overtaken();
    world.delete("t/passer");
    assert_eq!(world.requeue(), ["t/large"]);
    world.why_not(pod("t/next", "30Gi"));
    world.now += 30;
    world.requeue();
    world.submit(pod("t/next", "30Gi")).unwrap();
}

#[test]
fn time_behind_a_gate_earns_no_nomination() {
    let mut world = World::new(&[("a", &[80])]);
    world.create(pod("t/large", "60Gi"));
    world.now = 1000;
    world.submit(pod("t/earlier", "30Gi")).unwrap();
    world.schedule("t/large").unwrap_err();
    world.now += 20;
    world.requeue();
    world.submit(pod("t/small", "1Gi")).unwrap();
}
