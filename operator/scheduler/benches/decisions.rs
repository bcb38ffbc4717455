//! How long the scheduler takes over one pod's question and bind.
//!
//! The cluster has 1,000 nodes of 8 cards, or as many nodes as the argument says, and 20 pods on each.
//! A second has 5,000 nodes, and 200 teams of 10 namespaces each.

#[allow(dead_code, reason = "shared with the tests")]
#[path = "../tests/scheduler/objects.rs"]
mod objects;

use std::{
    convert::identity,
    time::{Duration, Instant},
};

use objects::{Pod, add_node, namespace, pod, quota, team};
use tranche_core::Policy;
use tranche_scheduler::{Candidates, Event, Scheduler};

const DEFAULT_NODES: usize = 1_000;
const PODS_PER_NODE: usize = 20;
const TEAMS: usize = 200;
const NODES_WITH_TEAMS: usize = 5_000;
const NAMESPACES_WITH_TEAMS: usize = 2_000;
const DECISIONS: usize = 1_000;
/// For the 99th percentile at the default size, and for the median with teams.
const TARGET: Duration = Duration::from_millis(1);

struct Cluster {
    scheduler: Scheduler,
    nodes: Vec<&'static str>,
    namespaces: usize,
    placed: Vec<String>,
    rng: fastrand::Rng,
    serial: usize,
}

struct Timing {
    took: Duration,
    is_placed: bool,
}

struct Percentiles {
    median: Duration,
    p99: Duration,
}

/// Each namespace has two quotas of its own.
fn namespace_quotas() -> Vec<Event> {
    let of_namespace = |name| {
        let all = quota(&format!("{name}/all")).limit("2%");
        let large = quota(&format!("{name}/large")).limit("2%");
        [all.guaranteed("0.2%"), large.on_model("80GB")]
    };
    let quotas = (0..TEAMS).flat_map(of_namespace);
    quotas.map(|quota| quota.event()).collect()
}

/// Each team has a cluster quota, and each of its namespaces a quota within that.
fn team_quotas() -> Vec<Event> {
    let teams = (0..TEAMS).map(|name| {
        let quota = team(&name.to_string()).limit("2%").guaranteed("0.1%");
        quota.weight([1, 2, 3, 4][name % 4]).event()
    });
    let namespaces = (0..NAMESPACES_WITH_TEAMS).flat_map(|name| {
        let own = quota(&format!("{name}/all")).limit("1%");
        [
            namespace(&name.to_string(), &(name % TEAMS).to_string()),
            own.guaranteed("0.005%").event(),
        ]
    });
    teams.chain(namespaces).collect()
}

impl Cluster {
    fn new(node_count: usize, namespaces: usize, quotas: Vec<Event>) -> Self {
        let mut names: Vec<_> = (0..node_count)
            .map(|node| format!("ip-10-0-{}-{}.compute.internal", node / 250, node % 250))
            .collect();
        let mut scheduler = Scheduler::default();
        for (index, name) in names.iter().enumerate() {
            let gib = if index % 4 == 0 { 24 } else { 80 };
            add_node(&mut scheduler, name, &[gib; 8]);
        }
        scheduler.apply(quota("full/all").limit("0").event());
        scheduler.apply(quota("borrower/all").limit("2%").event());
        for quota in quotas {
            scheduler.apply(quota);
        }
        let mut cluster = Self {
            scheduler,
            nodes: Vec::new(),
            namespaces,
            placed: Vec::new(),
            rng: fastrand::Rng::with_seed(5),
            serial: 0,
        };
        // The names lie side by side in memory, as they do in kube-scheduler's question.
        cluster.rng.shuffle(&mut names);
        let all: Vec<_> = names.join(",").leak().split(',').collect();
        // Filling is not what is measured, so each pod is offered only a few nodes.
        while cluster.placed.len() < node_count * PODS_PER_NODE {
            cluster.nodes = (0..3).map(|_| *cluster.rng.choice(&all).unwrap()).collect();
            let pod = cluster.random_pod(None);
            cluster.decide(pod);
        }
        cluster.nodes = all;
        cluster
    }

    fn random_pod(&mut self, namespace: Option<&str>) -> Pod {
        self.serial += 1;
        let random = || self.rng.usize(..self.namespaces).to_string();
        let namespace = namespace.map_or_else(random, String::from);
        let gib = self.rng.choice([2, 4, 8, 10, 16, 20, 24, 40]).unwrap();
        pod(&format!("{namespace}/{}", self.serial), &format!("{gib}Gi"))
    }

    /// The pod stays if there was room.
    fn decide(&mut self, pod: Pod) -> Timing {
        let id = pod.id().to_owned();
        let info = pod.shared_info();
        self.scheduler.apply(pod.event());

        let began = Instant::now();
        let offered = self
            .scheduler
            .filter(&info, &self.nodes, Candidates::Best, 0);
        let result = offered.map(|nodes| {
            (
                self.scheduler.begin_bind(&info, &nodes[0], 0).unwrap(),
                nodes,
            )
        });
        let timing = Timing {
            took: began.elapsed(),
            is_placed: result.is_ok(),
        };

        match result {
            Ok((assignment, nodes)) => {
                self.scheduler
                    .apply(pod.bound(&nodes[0], assignment, 0).event());
                self.placed.push(id);
            }
            Err(failure) => {
                self.scheduler.apply(Event::PodDeleted(id));
                if let Some(eviction) = &failure.eviction {
                    self.scheduler.eviction_failed(eviction, 0, None, 0);
                }
            }
        }
        timing
    }

    /// Each pod that is placed takes the place of a random one.
    fn measure(
        &mut self,
        title: &str,
        namespace: Option<&str>,
        change: impl Fn(Pod) -> Pod,
    ) -> Percentiles {
        let mut times = Vec::new();
        let mut placed = 0;
        for _ in 0..DECISIONS {
            let pod = change(self.random_pod(namespace));
            let Timing { took, is_placed } = self.decide(pod);
            times.push(took);
            if is_placed {
                placed += 1;
                self.end_pod();
            }
        }
        times.sort();
        let [median, p99] = [50, 99].map(|percent| times[DECISIONS * percent / 100]);
        println!("{title:28} median {median:8.1?}  p99 {p99:8.1?}  placed {placed} of {DECISIONS}");
        Percentiles { median, p99 }
    }

    /// Queues a pod in every namespace. Each may run only on `nodes`, where it must find no room.
    fn queue_pods(&mut self, nodes: &[&str]) {
        for namespace in 0..self.namespaces {
            let pod = self
                .random_pod(Some(&namespace.to_string()))
                .never_preempting();
            self.scheduler.apply(pod.event());
            let info = pod.shared_info();
            let offered = self.scheduler.filter(&info, nodes, Candidates::Best, 0);
            assert!(offered.is_err());
        }
        self.scheduler.pods_to_requeue(1, Duration::ZERO, 0);
    }

    /// Leaves less than 2 GiB on every card.
    fn fill(&mut self) {
        let all = std::mem::take(&mut self.nodes);
        for node in &all {
            self.nodes = vec![node];
            for size in ["16Gi", "4Gi", "2Gi"] {
                let mut has_room = true;
                while has_room {
                    let pod = self.random_pod(None).share(size).never_preempting();
                    has_room = self.decide(pod).is_placed;
                }
            }
        }
        self.nodes = all;
    }

    fn end_pod(&mut self) {
        let ended = self.placed.swap_remove(self.rng.usize(..self.placed.len()));
        self.scheduler.apply(Event::PodDeleted(ended));
    }
}

fn main() {
    let argument = std::env::args().find_map(|argument| argument.parse().ok());
    let node_count = argument.unwrap_or(DEFAULT_NODES);
    measure_kinds_of_pod(node_count);
    measure_teams();
}

fn measure_teams() {
    let mut cluster = Cluster::new(NODES_WITH_TEAMS, NAMESPACES_WITH_TEAMS, team_quotas());
    let alone = cluster.measure("teams", None, identity);
    cluster.queue_pods(&[]);
    let queued = cluster.measure("teams, a queue elsewhere", None, identity);
    cluster.fill();
    cluster.queue_pods(&cluster.nodes.clone());
    for _ in 0..TEAMS {
        cluster.end_pod();
    }
    let contested = cluster.measure("teams, others' turn", None, Pod::never_preempting);
    assert!(
        [alone, queued, contested]
            .iter()
            .all(|times| times.median < TARGET),
        "with teams, a decision takes more than {TARGET:?}"
    );
}

fn measure_kinds_of_pod(node_count: usize) {
    let mut cluster = Cluster::new(node_count, TEAMS, namespace_quotas());
    let whole_node = |pod: Pod| pod.share("80Gi").cards(8);
    let slowest = [
        cluster.measure("one card", None, identity),
        cluster.measure("a fraction", None, |pod| pod.share("20%")),
        cluster.measure("spread", None, |pod| pod.policy(Policy::Spread)),
        cluster.measure("one model", None, |pod| pod.share("4Gi").model("24GB")),
        cluster.measure("four cards", None, |pod| pod.share("4Gi").cards(4)),
        cluster.measure("two pools", None, |pod| pod.pool("aux", "4Gi")),
        cluster.measure("apart", None, |pod| pod.label("job", "x").apart_by("job")),
        cluster.measure("refused: no room", Some("borrower"), whole_node),
        cluster.measure("refused: quota", Some("full"), identity),
    ];
    cluster.measure("choosing victims, 8 cards", Some("urgent"), |pod| {
        whole_node(pod).priority(1)
    });
    assert!(
        node_count > DEFAULT_NODES || slowest.iter().all(|times| times.p99 < TARGET),
        "a decision takes more than {TARGET:?}"
    );
}
