//! Seeded runs of a queue of pods that drains, with kube-scheduler's part played beside the API server's.

use std::{cmp::Reverse, collections::BTreeMap};

use fastrand::Rng;
use tranche_scheduler::{Seconds, Timestamp};

use crate::{
    objects::{Pod, pod, quota, uuid},
    world::{World, assert_nothing_leaked},
};

/// The cards of each node, in GiB.
const NODES: [(&str, &[u64]); 2] = [("a", &[24, 24]), ("b", &[40])];
/// How long a pod waits before it may be nominated.
const STARVATION_TIMEOUT: Seconds = 10;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Pods {
    /// Of one size and team, a second apart.
    Equal,
    /// The same, all in one second, as those of a parallel Job are.
    Tied,
    /// Of several sizes, teams and priorities, some of them tied.
    Mixed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum KubeScheduler {
    /// It asks about a waiting pod only when that is requeued.
    Lazy,
    /// It also asks about them all, in any order, whenever a pod ends.
    Eager,
}

struct Job {
    team: &'static str,
    gib: u64,
    priority: i32,
    created: Timestamp,
    life: Seconds,
    ends: Option<Timestamp>,
    /// The reason for waiting that its condition gives.
    told: String,
}

struct Queue {
    world: World,
    jobs: BTreeMap<String, Job>,
    /// Of the team `t`, in GiB. The team `u` has no limit, and `g` has a guarantee.
    limit: u64,
    requeues: usize,
    rewordings: usize,
}

impl Queue {
    fn new(limit: u64) -> Self {
        let mut world = World::new(&NODES);
        world.quota(quota("t/q").limit(&format!("{limit}Gi")));
        world.quota(quota("g/q").guaranteed("20Gi"));
        Self {
            world,
            jobs: BTreeMap::new(),
            limit,
            requeues: 0,
            rewordings: 0,
        }
    }

    fn add(&mut self, serial: usize, pods: Pods, rng: &mut Rng) {
        let (team, gib, priority) = match pods {
            Pods::Equal | Pods::Tied => ("t", 10, 0),
            Pods::Mixed => (
                rng.choice(["t", "t", "u", "g"]).unwrap(),
                rng.choice([4, 10, 10, 20, 30]).unwrap(),
                rng.choice([0, 0, 0, 1]).unwrap(),
            ),
        };
        let id = format!("{team}/{serial}");
        self.world.create(
            pod(&id, &format!("{gib}Gi"))
                .priority(priority)
                .never_preempting(),
        );
        let job = Job {
            team,
            gib,
            priority,
            created: self.world.now,
            life: rng.i64(12..40),
            ends: None,
            told: String::new(),
        };
        self.jobs.insert(id.clone(), job);
        self.ask(&id);
    }

    fn ask(&mut self, id: &str) {
        let job = self.jobs.get_mut(id).unwrap();
        match self.world.schedule(id) {
            Ok(_) => job.ends = Some(self.world.now + job.life),
            Err(failure) => {
                let why = failure.diagnosis.to_string();
                if !job.told.is_empty() && job.told != why {
                    self.rewordings += 1;
                }
                job.told = why;
            }
        }
    }

    fn waiting(&self) -> impl Iterator<Item = (&String, &Job)> {
        self.jobs.iter().filter(|(_, job)| job.ends.is_none())
    }

    fn end_pods(&mut self, scheduler: KubeScheduler, rng: &mut Rng) {
        let now = self.world.now;
        let ended: Vec<_> = self
            .jobs
            .extract_if(.., |_, job| job.ends == Some(now))
            .collect();
        for (id, _) in &ended {
            self.world.delete(id);
        }
        if scheduler == KubeScheduler::Eager && !ended.is_empty() {
            let mut waiting: Vec<_> = self.waiting().map(|(id, _)| id.clone()).collect();
            rng.shuffle(&mut waiting);
            for id in waiting {
                self.ask(&id);
            }
        }
    }

    /// The leader's five looks at the queue in a second.
    fn requeue_pods(&mut self, rng: &mut Rng) {
        for _ in 0..5 {
            let mut requeued = self.world.requeue();
            self.requeues += requeued.len();
            requeued.sort();
            rng.shuffle(&mut requeued);
            for id in requeued {
                self.ask(&id);
            }
        }
    }

    /// The most that is free on one card by the pods' own placements, in GiB.
    fn most_free(&self) -> u64 {
        let mut free = BTreeMap::new();
        for (node, cards) in NODES {
            free.extend(
                cards
                    .iter()
                    .enumerate()
                    .map(|(card, gib)| (uuid(node, card), *gib)),
            );
        }
        for card in self.world.pods.values().flat_map(Pod::assigned_cards) {
            let left = free.get_mut(&card.uuid).unwrap();
            *left = left
                .checked_sub(card.resources.booked.0 >> 30)
                .expect("a card is overbooked");
        }
        free.into_values().max().unwrap()
    }

    /// A pod that fits may wait only for one that is not behind it, and that lacks the same room.
    fn check(&self) {
        let running = self
            .jobs
            .values()
            .filter(|job| job.team == "t" && job.ends.is_some());
        let booked: u64 = running.map(|job| job.gib).sum();
        let free = self.most_free();
        let now = self.world.now;
        let left = self
            .limit
            .checked_sub(booked)
            .expect("the quota is overbooked");
        let lacks_quota = |job: &Job| job.team == "t" && job.gib > left;
        let turn = |job: &Job| (job.priority, Reverse(job.created));
        for (id, job) in self
            .waiting()
            .filter(|(_, job)| job.gib <= free && !lacks_quota(job))
        {
            let yields_to = |other: &Job| {
                now - other.created >= STARVATION_TIMEOUT
                    && (turn(other) >= turn(job) || other.team == "g")
                    && (other.gib > free || (lacks_quota(other) && job.team == "t"))
            };
            assert!(
                self.waiting().any(|(_, other)| yields_to(other)),
                "at {now} s, {id} of {} GiB waits beside {free} GiB: {}",
                job.gib,
                job.told
            );
        }
    }
}

fn drain(count: usize, pods: Pods, scheduler: KubeScheduler, seed: u64) -> Queue {
    println!("{pods:?} pods, {scheduler:?} scheduler, seed {seed}");
    let rng = &mut Rng::with_seed(seed);
    // The quota is the tighter bound, or the cards are.
    let mut queue = Queue::new(if seed.is_multiple_of(2) { 40 } else { 400 });
    let mut serials = 0..count;
    while !(serials.is_empty() && queue.jobs.is_empty()) {
        assert!(queue.world.now < 5_000, "the queue does not drain");
        queue.end_pods(scheduler, rng);
        let arrivals = match pods {
            Pods::Equal => 1,
            Pods::Tied => count,
            Pods::Mixed => rng.choice([0, 0, 0, 1, 6]).unwrap(),
        };
        for serial in serials.by_ref().take(arrivals) {
            queue.add(serial, pods, rng);
        }
        queue.requeue_pods(rng);
        queue.check();
        queue.world.now += 1;
    }
    assert_nothing_leaked(&queue.world.scheduler);
    queue
}

fn drain_many(pods: Pods, seeds: u64) {
    for seed in 0..seeds {
        for scheduler in [KubeScheduler::Lazy, KubeScheduler::Eager] {
            drain(30, pods, scheduler, seed);
        }
    }
}

#[test]
fn no_room_stays_free_while_equal_pods_wait() {
    drain_many(Pods::Equal, 2);
}

#[test]
fn no_room_stays_free_while_tied_pods_wait() {
    drain_many(Pods::Tied, 2);
}

#[test]
fn no_room_stays_free_while_a_pod_that_may_have_it_waits_among_others() {
    drain_many(Pods::Mixed, 12);
}

#[test]
fn a_queue_costs_writes_in_proportion_to_the_pods_that_start() {
    const COUNT: usize = 80;
    for (pods, scheduler, seed) in [
        (Pods::Tied, KubeScheduler::Lazy, 0),
        (Pods::Tied, KubeScheduler::Eager, 1),
        (Pods::Mixed, KubeScheduler::Lazy, 2),
        (Pods::Mixed, KubeScheduler::Eager, 3),
    ] {
        let Queue {
            requeues,
            rewordings,
            ..
        } = drain(COUNT, pods, scheduler, seed);
        println!("{requeues} requeues, {rewordings} rewordings");
        assert!(requeues <= COUNT * 5 / 4 && rewordings <= COUNT * 2);
    }
}
