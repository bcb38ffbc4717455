//! Which waiting pods kube-scheduler is made to try again, and what they are told.

use tranche_scheduler::RequeueFailure;

use crate::{
    objects::{pod, quota},
    world::World,
};

/// A full card, and so many pods of 40Gi that wait for it. They are `w/0` and so on.
fn queue(length: usize) -> World {
    let mut world = World::new(&[("a", &[80])]);
    world.fill("t", &["40Gi", "40Gi"]);
    for number in 0..length {
        world
            .submit(pod(&format!("w/{number}"), "40Gi"))
            .unwrap_err();
    }
    world
}

#[test]
fn only_as_many_are_requeued_as_fit_by_priority_and_then_in_order() {
    let mut world = queue(20);
    world
        .submit(pod("w/urgent", "40Gi").priority(1).never_preempting())
        .unwrap_err();
    world.delete("t/0");
    world.delete("t/1");
    assert_eq!(
        [world.requeue(), world.requeue()].concat(),
        ["w/urgent", "w/0"]
    );
    world.delete("w/0");
    assert_eq!(world.requeue(), ["w/1"]);
    // A requeue keeps nobody from being placed.
    world.submit(pod("u/p", "80Gi")).unwrap();
}

#[test]
fn pods_about_which_kube_scheduler_does_not_ask_hold_up_the_queue_only_briefly() {
    let mut world = queue(40);
    world.delete("t/0");
    while !world.requeue().contains(&"w/39".into()) {
        world.now += 1;
        assert!(world.now <= 25);
    }
}

#[test]
fn a_pod_that_cannot_be_requeued_holds_up_nobody() {
    for (failure, is_still_tried) in [
        (RequeueFailure::Refused, false),
        (RequeueFailure::Transient, true),
    ] {
        let mut world = queue(2);
        world.delete("t/0");
        assert_eq!(world.requeue(), ["w/0"]);
        world.scheduler.requeue_failed("w/0", failure, 0);
        assert_eq!(world.requeue(), ["w/1"]);
        world.delete("w/1");
        let mut last_try = 0;
        for now in 1..100 {
            world.now = now;
            if !world.requeue().is_empty() {
                world.scheduler.requeue_failed("w/0", failure, now);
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
        let reasons = (0..100).map(|number| world.why_still(&format!("w/{number}")));
        reasons.filter(|why| why.contains(text)).count()
    };
    world.delete("t/0");
    world.fill("u", &["30Gi"]);
    assert_eq!(count(&mut world, "on one card is 10Gi"), 16);
    world.update("w/99", |pod| pod.share("41Gi"));
    assert_eq!(count(&mut world, "needs 41Gi"), 1);

    // Another team's answers are its own.
    world.submit(pod("other/p", "20Gi")).unwrap_err();
    world.submit(pod("u/more", "1Gi")).unwrap();
    assert!(world.why_still("other/p").contains("on one card is 9Gi"));

    world.quota(quota("w/q").limit("1Gi"));
    world.now = 60;
    assert_eq!(count(&mut world, "quota \"q\" has only 1Gi left"), 100);
}
