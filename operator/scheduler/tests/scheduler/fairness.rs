//! Teams that wait share the free memory by weight, in seeded runs with kube-scheduler's part played.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;
use tranche_scheduler::{BindOutcome, Candidates, Event, Scheduler, Seconds, Timestamp};

use crate::{
    objects::{Pod, add_node, namespace, pod, quota, team},
    world::World,
};

/// Shares are measured after the pods that found the cluster empty have ended.
const WARM_UP: Seconds = 120;

#[derive(Clone, Copy)]
struct Team {
    weight: u32,
    guarantee_gib: u64,
    /// How many pods it keeps waiting.
    backlog: usize,
    sizes_gib: &'static [u64],
}

const MODEST: Team = Team {
    weight: 1,
    guarantee_gib: 0,
    backlog: 3,
    sizes_gib: &[4, 8, 10, 16],
};
const GREEDY: Team = Team {
    backlog: 100 * MODEST.backlog,
    ..MODEST
};

struct Job {
    pod: Pod,
    team: usize,
    gib: u64,
    ends: Option<Timestamp>,
}

struct Simulation {
    scheduler: Scheduler,
    nodes: Vec<String>,
    jobs: BTreeMap<String, Job>,
    rng: Rng,
    now: Timestamp,
}

impl Simulation {
    /// Each node has one card of 80 GiB, and each team has two namespaces.
    fn new(cards: usize, teams: &[Team], seed: u64) -> Self {
        let mut scheduler = Scheduler::default();
        let nodes: Vec<_> = (0..cards).map(|node| format!("n{node}")).collect();
        for node in &nodes {
            add_node(&mut scheduler, node, &[80]);
        }
        for (index, spec) in teams.iter().enumerate() {
            let name = index.to_string();
            let guarantee = format!("{}Gi", spec.guarantee_gib);
            scheduler.apply(
                team(&name)
                    .weight(spec.weight)
                    .guaranteed(&guarantee)
                    .event(),
            );
            for part in ["a", "b"] {
                scheduler.apply(namespace(&format!("{name}{part}"), &name));
            }
        }
        Self {
            scheduler,
            nodes,
            jobs: BTreeMap::new(),
            rng: Rng::with_seed(seed),
            now: 0,
        }
    }

    fn ask(&mut self, id: &str) {
        let job = self.jobs.get_mut(id).unwrap();
        let info = job.pod.shared_info();
        if let Ok(nodes) = self
            .scheduler
            .filter(&info, &self.nodes, Candidates::Best, self.now)
        {
            let assignment = self
                .scheduler
                .begin_bind(&info, &nodes[0], self.now)
                .unwrap();
            self.scheduler.finish_bind(id, BindOutcome::Bound);
            let bound = job.pod.clone().bound(&nodes[0], assignment, self.now);
            self.scheduler.apply(bound.event());
            job.ends = Some(self.now + self.rng.i64(30..90));
        }
    }

    fn waiting(&self) -> impl Iterator<Item = (&String, &Job)> {
        self.jobs.iter().filter(|(_, job)| job.ends.is_none())
    }

    /// When a pod ends, kube-scheduler asks about waiting pods before any requeue: here, about the
    /// oldest of the first team, which is the worst order for the others.
    fn end_pods(&mut self) {
        let ended = self
            .jobs
            .extract_if(.., |_, job| job.ends == Some(self.now));
        let ended: Vec<_> = ended.map(|(id, _)| id).collect();
        for id in ended {
            self.scheduler.apply(Event::PodDeleted(id));
            let first: Vec<_> = self.waiting().take(6).map(|(id, _)| id.clone()).collect();
            for id in first {
                self.ask(&id);
            }
        }
    }

    fn submit_pods(&mut self, teams: &[Team]) {
        for (index, team) in teams.iter().enumerate() {
            let waiting = self.waiting().filter(|(_, job)| job.team == index).count();
            for number in waiting..team.backlog {
                let part = self.rng.choice(["a", "b"]).unwrap();
                let id = format!("{index}{part}/{:05}-{number}", self.now);
                let gib = *self.rng.choice(team.sizes_gib).unwrap();
                // Evictions are not simulated.
                let mut pod = pod(&id, &format!("{gib}Gi")).never_preempting();
                pod.info.created = self.now;
                self.scheduler.apply(pod.event());
                let job = Job {
                    pod,
                    team: index,
                    gib,
                    ends: None,
                };
                self.jobs.insert(id.clone(), job);
                self.ask(&id);
            }
        }
    }

    fn requeue_pods(&mut self) {
        for _ in 0..5 {
            let mut requeued = self.scheduler.pods_to_requeue(16, Duration::MAX, self.now);
            self.rng.shuffle(&mut requeued);
            for pod in requeued {
                self.ask(&pod.uid);
            }
        }
    }
}

/// Checks that each team's mean borrowed memory is within 10% of its part by weight, and that at
/// least 85% of the cards is booked.
#[track_caller]
fn check_shares(cards: usize, teams: &[Team], seconds: Seconds, seed: u64) {
    let mut simulation = Simulation::new(cards, teams, seed);
    let mut booked = vec![0.0; teams.len()];
    for now in 0..WARM_UP + seconds {
        simulation.now = now;
        simulation.end_pods();
        simulation.submit_pods(teams);
        simulation.requeue_pods();
        if now >= WARM_UP {
            for job in simulation.jobs.values().filter(|job| job.ends.is_some()) {
                booked[job.team] += job.gib as f64 / seconds as f64;
            }
        }
    }
    simulation.scheduler.check_invariants().unwrap();

    let fullness = booked.iter().sum::<f64>() / (80 * cards) as f64;
    let borrowed = |index: usize| booked[index] - teams[index].guarantee_gib as f64;
    let total: f64 = (0..teams.len()).map(borrowed).sum();
    let weights: u32 = teams.iter().map(|team| team.weight).sum();
    let due = |index: usize| total * f64::from(teams[index].weight) / f64::from(weights);
    let ratios: Vec<_> = (0..teams.len())
        .map(|index| borrowed(index) / due(index))
        .collect();
    println!("borrowed over due: {ratios:.3?}; booked over capacity: {fullness:.3}");
    assert!(
        ratios.iter().all(|ratio| (ratio - 1.0).abs() <= 0.1),
        "{ratios:?}"
    );
    assert!(fullness >= 0.85, "{fullness}");
}

#[test]
fn memory_goes_by_weight_and_not_to_the_team_that_queues_most() {
    let weighing = |weight| Team { weight, ..MODEST };
    check_shares(8, &[GREEDY, weighing(1)], 240, 1);
    check_shares(12, &[GREEDY, weighing(2), weighing(3)], 240, 2);
}

#[test]
fn only_what_is_beyond_a_guarantee_counts() {
    let guaranteed = Team {
        guarantee_gib: 240,
        ..MODEST
    };
    check_shares(8, &[GREEDY, guaranteed], 240, 3);
}

#[test]
fn a_team_of_large_pods_gets_its_part_beside_many_small_ones() {
    let large = Team {
        sizes_gib: &[40],
        backlog: 12,
        ..MODEST
    };
    check_shares(12, &[GREEDY, large], 400, 4);
}

#[test]
fn teams_take_turns_by_weight_when_only_one_pod_fits() {
    let whole = |team| Team {
        sizes_gib: &[80],
        ..team
    };
    let greedy = Team {
        backlog: 100,
        ..whole(GREEDY)
    };
    let modest = Team {
        weight: 3,
        backlog: 1,
        ..whole(MODEST)
    };
    check_shares(1, &[greedy, modest], 6_000, 5);
}

/// The namespace `t` has 60 GiB of a card, and it and `u` each have a pod waiting for the last 20.
fn contested(weight: Option<u32>) -> World {
    let mut world = World::new(&[("a", &[80])]);
    if let Some(weight) = weight {
        world.quota(quota("u/q").weight(weight));
    }
    world.fill("t", &["60Gi", "20Gi"]);
    for id in ["t/old", "u/new"] {
        world.submit(pod(id, "20Gi")).unwrap_err();
    }
    world.delete("t/1");
    world
}

#[test]
fn with_no_team_and_no_weight_the_oldest_pod_is_first() {
    assert_eq!(contested(None).requeue(), ["t/old"]);
}

#[test]
fn a_pod_that_yields_says_so_and_a_higher_priority_does_not_yield() {
    let mut world = contested(Some(1));
    assert!(world.why_still("t/old").starts_with("WaitingForOtherTeams"));
    assert_eq!(world.requeue(), ["u/new"]);
    world.submit(pod("t/urgent", "20Gi").priority(1)).unwrap();
}

#[test]
fn room_is_kept_from_the_start_of_a_teams_wait() {
    let mut world = World::new(&[("a", &[80])]);
    world.quota(quota("u/q").weight(1));
    world.fill("t", &["20Gi"; 4]);
    world.submit(pod("t/huge", "80Gi")).unwrap_err();
    world.submit(pod("u/first", "40Gi")).unwrap_err();
    world.now = 10;
    world.requeue();
    world.now = 19;
    for (ended, next) in [("t/0", "t/4"), ("t/1", "t/5")] {
        world.delete(ended);
        world.submit(pod(next, "20Gi")).unwrap();
    }
    world.now = 30;
    world.delete("u/first");
    world.submit(pod("u/second", "40Gi")).unwrap_err();
    world.delete("t/4");
    world.requeue();
    world.submit(pod("t/6", "20Gi")).unwrap_err();
    world.delete("t/5");
    world.schedule("u/second").unwrap();
}

#[test]
fn nothing_stays_free_for_a_team_that_cannot_use_it() {
    let mut over_quota = contested(Some(1));
    over_quota.quota(quota("u/q").weight(1).limit("10Gi"));
    assert_eq!(over_quota.requeue(), ["t/old"]);

    // kube-scheduler does not ask about a pod that lacks CPU.
    let mut unanswered = contested(Some(1));
    assert_eq!(unanswered.requeue(), ["u/new"]);
    unanswered.now = 5;
    assert_eq!(unanswered.requeue(), ["t/old"]);

    let mut deleted = contested(Some(1));
    deleted.schedule("t/old").unwrap_err();
    deleted.delete("u/new");
    assert_eq!(deleted.requeue(), ["t/old"]);
}
