use serde_json::json;
use tranche_api::names::GPU_MEMORY;
use tranche_scheduler::WakeFailure;

use crate::world::*;

/// A full card, and so many pods of 40Gi that wait for it. They are `w/0` and so on.
fn queue(length: usize) -> World {
    let mut world = World::new(&[("a", &[80])]);
    world.fill("t", &["40Gi", "40Gi"], json!({}));
    for number in 0..length {
        world
            .submit(&format!("w/{number}"), "40Gi", json!({}))
            .unwrap_err();
    }
    world
}

#[test]
fn only_as_many_are_woken_as_fit_by_priority_and_then_in_order() {
    let mut world = queue(20);
    let polite = json!({"spec": {"priority": 1, "preemptionPolicy": "Never"}});
    world.submit("w/urgent", "40Gi", polite).unwrap_err();
    world.delete("t/0");
    world.delete("t/1");
    assert_eq!([world.wake(), world.wake()].concat(), ["w/urgent", "w/0"]);
    world.delete("w/0");
    assert_eq!(world.wake(), ["w/1"]);
    // A wake keeps nobody from being placed.
    world.submit("u/p", "80Gi", json!({})).unwrap();
}

#[test]
fn pods_about_which_the_scheduler_does_not_ask_hold_up_the_queue_only_briefly() {
    let mut world = queue(40);
    world.delete("t/0");
    while !world.wake().contains(&"w/39".into()) {
        world.now += 1;
        assert!(world.now <= 25);
    }
}

#[test]
fn a_pod_that_cannot_be_woken_holds_up_nobody() {
    for (failure, is_still_tried) in [(WakeFailure::Refused, false), (WakeFailure::Passing, true)] {
        let mut world = queue(2);
        world.delete("t/0");
        assert_eq!(world.wake(), ["w/0"]);
        world.books.wake_failed("w/0", failure, 0);
        assert_eq!(world.wake(), ["w/1"]);
        world.delete("w/1");
        let mut last_try = 0;
        for now in 1..100 {
            world.now = now;
            if !world.wake().is_empty() {
                world.books.wake_failed("w/0", failure, now);
                last_try = now;
            }
        }
        assert_eq!(last_try > 30, is_still_tried, "{failure:?}");
    }
}

#[test]
fn a_long_queue_keeps_its_figures_until_a_pod_changes_or_lacks_something_else() {
    let mut world = queue(100);
    let count = |world: &mut World, text: &str| {
        let reasons =
            (0..100).map(|number| world.schedule(&format!("w/{number}")).unwrap_err().why);
        reasons.filter(|why| why.contains(text)).count()
    };
    world.delete("t/0");
    world.fill("u", &["30Gi"], json!({}));
    assert_eq!(count(&mut world, "on one card is 10Gi"), 16);
    world.patch("w/99", annotations(json!({GPU_MEMORY: "41Gi"})));
    assert_eq!(count(&mut world, "needs 41Gi"), 1);

    // Another team's answers are its own.
    world.submit("other/p", "20Gi", json!({})).unwrap_err();
    world.submit("u/more", "1Gi", json!({})).unwrap();
    assert!(
        world
            .schedule("other/p")
            .unwrap_err()
            .why
            .contains("on one card is 9Gi")
    );

    world.quota("w/q", json!({"limit": "1Gi"}));
    world.now = 60;
    assert_eq!(count(&mut world, "quota q has 1Gi left"), 100);
}
