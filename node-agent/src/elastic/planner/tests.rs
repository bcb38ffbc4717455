//! The planner's promises, on a simulated node.

use std::time::Duration;

use proptest::{prelude::*, test_runner::RngSeed};
use tranche_api::reasons::ParkedReason;
use tranche_ledger::Obstacle;

use super::{
    Failure,
    simulation::{GIB, Node, Phase, Pod, TURN},
};

const SECOND: Duration = Duration::from_secs(1);
const FOR_EVER: Duration = Duration::from_secs(1 << 20);

/// Each pod has its memory before the next starts, and all are then idle.
fn settled(capacity_gib: u64, pods: Vec<Pod>) -> Node {
    let sizes: Vec<_> = pods.iter().map(|pod| pod.size).collect();
    let mut node = Node::new(
        &[capacity_gib],
        pods.into_iter().map(|pod| Pod { size: 0, ..pod }).collect(),
    );
    for (place, size) in sizes.into_iter().enumerate() {
        node.pods[place].size = size;
        node.run_until(Node::all_done);
        node.run_for(3);
    }
    node
}

fn parkings(node: &Node) -> Vec<u32> {
    node.pods.iter().map(|pod| pod.parkings).collect()
}

fn evicted(node: &Node) -> Vec<bool> {
    node.pods.iter().map(|pod| pod.is_evicted).collect()
}

fn book_and_wait(node: &mut Node, gib: u64) -> Duration {
    node.book(0, gib * GIB);
    node.run_until(|node| node.cards[0].awaited.is_none())
}

fn managed(size_gib: u64) -> Pod {
    Pod {
        obstacle: Some(Obstacle::ManagedMemory),
        ..Pod::new(size_gib)
    }
}

#[test]
fn nine_servers_start_at_once_on_a_card_for_three_and_each_answers_within_15_s() {
    let mut node = Node::new(&[25], vec![Pod::new(8); 9]);
    assert!(node.run_until(Node::all_done) < 60 * SECOND);
    assert!(
        node.pods
            .iter()
            .all(|pod| pod.refusals == 0 && pod.held == 8 * GIB)
    );
    for request in 0..45 {
        node.pods[request * 7 % 9].work_left = SECOND / 10;
        assert!(node.run_until(Node::all_done) < 15 * SECOND);
    }
    assert!(parkings(&node).iter().all(|count| *count >= 2));
}

#[test]
fn two_busy_pods_that_do_not_fit_together_share_the_time_and_waste_little_of_it() {
    let mut node = Node::new(
        &[12],
        vec![
            Pod {
                work_left: FOR_EVER,
                ..Pod::new(8)
            };
            2
        ],
    );
    node.run_for(1200);
    let [first, second] = [0, 1].map(|place| node.pods[place].worked.as_secs());
    assert!(
        first + second >= 1020 && first.abs_diff(second) < 60,
        "{first} {second}"
    );
}

#[test]
fn the_time_that_a_pod_waits_is_no_part_of_its_turn() {
    let busy = Pod {
        work_left: FOR_EVER,
        ..Pod::new(8)
    };
    let mut node = Node::new(&[12], vec![busy; 2]);
    node.run_until(|node| node.pods.iter().all(|pod| !pod.worked.is_zero()));
    node.run_for(25);
    assert!(node.pods.iter().all(|pod| pod.worked >= 24 * SECOND));
}

#[test]
fn unused_grants_are_taken_back_before_anybody_is_parked() {
    let mut node = Node::new(
        &[16],
        vec![Pod {
            limit: 15 * GIB,
            work_left: FOR_EVER,
            ..Pod::new(8)
        }],
    );
    node.run_for(5);
    assert!(node.pools[0].grant.cards[0].granted > 9 * GIB);
    assert!(book_and_wait(&mut node, 8) < SECOND / 5);
    assert_eq!(parkings(&node), [0]);
}

#[test]
fn a_shared_allocator_gives_back_its_idle_memory_before_anybody_is_parked_or_evicted() {
    for pod in [Pod::new(8), managed(8)] {
        let mut node = settled(
            13,
            vec![
                Pod::new(4),
                Pod {
                    cached: 6 * GIB,
                    ..pod
                },
            ],
        );
        assert!(book_and_wait(&mut node, 7) < SECOND);
        assert_eq!(
            (parkings(&node), evicted(&node)),
            (vec![0; 2], vec![false; 2])
        );
    }
}

#[test]
fn the_longest_idle_is_parked_first_and_then_the_busy_by_priority() {
    let mut node = settled(
        17,
        [0, 0, 5, 1]
            .map(|priority| Pod {
                priority,
                ..Pod::new(4)
            })
            .into(),
    );
    node.pods[0].work_left = SECOND;
    node.pods[2].work_left = FOR_EVER;
    node.pods[3].work_left = FOR_EVER;
    node.run_for(5);
    for expected in [[0, 1, 0, 0], [1, 1, 0, 0], [1, 1, 0, 1]] {
        assert!(book_and_wait(&mut node, 4) < 3 * SECOND);
        assert_eq!(parkings(&node), expected);
    }
}

#[test]
fn a_pool_within_its_share_is_parked_only_by_park_after_and_wakes_on_a_full_card() {
    let within = Pod {
        share: 4 * GIB,
        limit: 8 * GIB,
        ..Pod::new(4)
    };
    let timed = Pod {
        park_after: Some(60 * SECOND),
        ..within.clone()
    };
    let mut node = settled(16, vec![within, timed]);
    book_and_wait(&mut node, 8);
    node.run_for(50);
    assert_eq!(parkings(&node), [0, 0]);
    node.run_for(15);
    assert_eq!(parkings(&node), [0, 1]);
    node.pods[1].work_left = SECOND / 10;
    assert!(node.run_until(Node::all_done) < 2 * SECOND);
}

#[test]
fn only_a_booking_evicts_and_only_when_parking_all_others_is_not_enough() {
    let mut node = settled(
        17,
        vec![
            managed(4),
            Pod {
                priority: -1,
                ..managed(4)
            },
            Pod::new(8),
        ],
    );
    book_and_wait(&mut node, 9);
    assert_eq!(
        (evicted(&node), parkings(&node)),
        (vec![false; 3], vec![0, 0, 1])
    );

    node.pods[2].work_left = SECOND;
    node.run_for(300);
    assert_eq!(
        (node.pools[2].state(), evicted(&node)),
        (ParkedReason::NoRoom, vec![false; 3])
    );

    book_and_wait(&mut node, 2);
    assert_eq!(evicted(&node), [false, true, false]);
}

#[test]
fn without_evictions_the_booking_waits() {
    let mut node = settled(9, vec![managed(8)]);
    node.planner.may_evict = false;
    node.book(0, 4 * GIB);
    node.run_for(300);
    assert!(node.cards[0].awaited.is_some() && evicted(&node) == [false]);
    node.pods[0].size = 5 * GIB;
    assert!(node.run_until(|node| node.cards[0].awaited.is_none()) < SECOND);
}

#[test]
fn a_pod_that_is_stopped_or_lacks_host_memory_counts_as_one_that_cannot_be_parked() {
    let mut node = settled(
        17,
        vec![
            Pod::new(8),
            Pod {
                lacks_host_memory: true,
                ..Pod::new(8)
            },
        ],
    );
    node.pods[0].is_stopped = true;
    node.planner.may_evict = false;
    node.book(0, 16 * GIB);
    node.run_for(40);
    assert_eq!(node.pools[0].failure(), Some(Failure::TimedOut));
    assert_eq!(
        node.pools[1].failure(),
        Some(Failure::NoHostMemory("no room".into()))
    );
    node.planner.may_evict = true;
    node.run_for(1);
    assert_eq!(
        (evicted(&node), parkings(&node)),
        (vec![true; 2], vec![0; 2])
    );
}

#[test]
fn an_allocation_for_which_no_room_could_be_made_fails_at_once() {
    let mut node = settled(
        12,
        vec![
            managed(8),
            Pod {
                limit: 8 * GIB,
                ..Pod::new(0)
            },
        ],
    );
    node.pods[1].size = 8 * GIB;
    assert!(node.run_until(Node::all_done) < SECOND);
    assert_eq!((node.pods[1].refusals, node.pods[1].held), (1, 3 * GIB));
}

#[test]
fn of_pods_that_block_each_other_in_the_driver_one_fails_and_the_other_is_served() {
    let mut node = Node::new(
        &[12],
        vec![
            Pod {
                waits_in_driver: true,
                ..Pod::new(8)
            };
            2
        ],
    );
    assert!(node.run_until(Node::all_done) < 10 * SECOND);
    assert_eq!(node.pods.iter().map(|pod| pod.refusals).sum::<u32>(), 1);
}

#[test]
fn nothing_is_given_out_until_the_drivers_figures_show_it_to_be_free() {
    let mut node = settled(9, vec![Pod::new(8), Pod::new(8)]);
    node.pods[1].size = 0;
    node.run_for(3);
    node.cards[0].unexplained = 8 * GIB;
    node.pods[0].work_left = SECOND / 10;
    node.run_for(2);
    assert!(matches!(node.pods[0].phase, Phase::Waking(_)));
    node.book(0, 2 * GIB);
    node.run_for(2);
    assert!(node.cards[0].awaited.is_some());
    node.cards[0].unexplained = 0;
    assert!(node.run_until(|node| node.cards[0].awaited.is_none()) < SECOND);
}

#[test]
fn no_figure_in_a_ledger_gets_a_pool_more_than_its_limit() {
    let mut node = settled(80, vec![Pod::new(4)]);
    let pod = &mut node.pods[0];
    (pod.is_stopped, pod.needs) = (true, u64::MAX);
    node.run_for(5);
    assert_eq!(node.pools[0].grant.cards[0].reserved, 4 * GIB);
}

#[derive(Clone, Debug)]
enum Event {
    Work { pod: usize, seconds: u64 },
    Resize { pod: usize, gib: u64 },
    Book { card: usize, gib: u64 },
    Unbook { card: usize },
    AgentAway { seconds: u64 },
}

fn any_pod() -> impl Strategy<Value = Pod> {
    let cards = prop_oneof![3 => Just(vec![0]), 1 => Just(vec![1]), 1 => Just(vec![1, 0])];
    (cards, 0..2u64, 0..3i32, 0..12u8).prop_map(|(cards, share_gib, priority, kind)| Pod {
        cards,
        share: share_gib * GIB,
        limit: 10 * GIB,
        priority,
        park_after: (kind == 0).then_some(5 * SECOND),
        obstacle: (kind == 1).then_some(Obstacle::SharedMemory),
        lacks_host_memory: kind == 2,
        waits_in_driver: kind == 3 || kind == 4,
        ..Pod::default()
    })
}

fn any_event() -> impl Strategy<Value = Event> {
    prop_oneof![
        4 => (0..8usize, 0..90u64).prop_map(|(pod, seconds)| Event::Work { pod, seconds }),
        4 => (0..8usize, 0..=10u64).prop_map(|(pod, gib)| Event::Resize { pod, gib }),
        1 => (0..2usize, 1..12u64).prop_map(|(card, gib)| Event::Book { card, gib }),
        1 => (0..2usize).prop_map(|card| Event::Unbook { card }),
        1 => (0..20u64).prop_map(|seconds| Event::AgentAway { seconds }),
    ]
}

fn apply(node: &mut Node, event: &Event) {
    let count = node.pods.len();
    match *event {
        Event::Work { pod, seconds } => {
            node.pods[pod % count].work_left += Duration::from_secs(seconds)
        }
        Event::Resize { pod, gib } => node.pods[pod % count].size = gib * GIB,
        Event::Book { card, gib } if node.booked(card) + gib * GIB <= node.cards[card].capacity => {
            node.book(card, gib * GIB);
            let took = node.run_until(|node| node.cards[card].awaited.is_none());
            assert!(took < 2 * TURN, "a booking waited for {took:?}");
        }
        Event::Book { .. } => {}
        Event::Unbook { card } => node.cards[card].fixed = 0,
        Event::AgentAway { seconds } => {
            node.is_agent_away = true;
            node.run_for(seconds);
            node.is_agent_away = false;
            node.restart_agent();
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(17),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..ProptestConfig::default()
    })]

    /// The node checks at every step that no burst is on booked memory, and that no card is ever full.
    #[test]
    fn whatever_happens_bookings_are_admitted_and_every_pod_that_has_room_ends_its_work(
        pods in prop::collection::vec(any_pod(), 2..8),
        events in prop::collection::vec((any_event(), 0..6u64), 1..40),
    ) {
        let mut node = Node::new(&[24, 20], pods);
        for (event, pause) in &events {
            apply(&mut node, event);
            node.run_for(*pause);
        }
        node.run_until(|node| {
            let mut pods = node.pods.iter().zip(&node.pools);
            pods.all(|(pod, pool)| pod.is_done() || pool.state() == ParkedReason::NoRoom)
        });
        for pod in &node.pods {
            prop_assert!(!pod.is_evicted || pod.obstacle.is_some() || pod.lacks_host_memory, "{pod:?}");
        }
    }
}
