//! How long the books take over one question of the scheduler, at 5,000 nodes and 100,000 pods.

#[allow(dead_code, reason = "shared with the tests")]
#[path = "../tests/scheduler/world.rs"]
mod world;

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tranche_api::names::{APART, CONTAINER_GPU_MEMORY, GPU_MODEL, GPUS, POLICY};
use tranche_runtime::{Change, ObjectRef};
use tranche_scheduler::{Books, Claim};
use world::{add_node, annotations, binding, object, patched, pod, priority};

const PODS: usize = 100_000;
const TEAMS: usize = 200;
const DECISIONS: usize = 1_000;
const TARGET: Duration = Duration::from_millis(1);

struct Cluster {
    books: Books,
    nodes: Vec<&'static str>,
    placed: Vec<ObjectRef>,
    chance: fastrand::Rng,
    serial: usize,
}

impl Cluster {
    /// Times the question and the bind of one pod. It stays if `keep` and there was room.
    fn decide(
        &mut self,
        team: Option<&str>,
        share: Option<&str>,
        extra: &Value,
        keep: bool,
    ) -> (Duration, bool) {
        self.serial += 1;
        let team = team.map_or_else(|| self.chance.usize(..TEAMS).to_string(), String::from);
        let size = format!(
            "{}Gi",
            self.chance.choice([2, 4, 8, 10, 16, 20, 24, 40]).unwrap()
        );
        let pod = pod(
            &format!("{team}/{}", self.serial),
            share.unwrap_or(&size),
            0,
            extra,
        );
        let id = ObjectRef::of(&pod);
        self.books.pod_changed(Change::Apply(pod.clone()));

        let began = Instant::now();
        let claim = Claim::of(&pod).unwrap();
        let answer = self.books.reserve(&claim, &self.nodes, false, 0);
        let placed =
            answer.map(|nodes| (self.books.begin_bind(&claim, &nodes[0], 0).unwrap(), nodes));
        let took = began.elapsed();

        match &placed {
            Ok((placement, nodes)) if keep => {
                self.books.pod_changed(Change::Apply(patched(
                    &pod,
                    &binding(&nodes[0], placement, 0),
                )));
                self.placed.push(id);
            }
            _ => self.books.pod_changed(Change::Delete(id)),
        }
        if let Err(refusal) = &placed {
            refusal
                .eviction
                .iter()
                .for_each(|it| self.books.eviction_failed(it, 0, usize::MAX, 0));
        }
        (took, placed.is_ok())
    }

    /// Each pod that is placed takes the place of a random one. Gives the 99th percentile.
    fn measure(
        &mut self,
        title: &str,
        team: Option<&str>,
        share: Option<&str>,
        extra: Value,
    ) -> Duration {
        let mut times = Vec::new();
        for _ in 0..DECISIONS {
            let (took, is_placed) = self.decide(team, share, &extra, true);
            if is_placed {
                let gone = self
                    .placed
                    .swap_remove(self.chance.usize(..self.placed.len()));
                self.books.pod_changed(Change::Delete(gone));
            }
            times.push((took, is_placed));
        }
        times.sort();
        let [median, high] = [50, 99].map(|percent| times[DECISIONS * percent / 100].0);
        let placed = times.iter().filter(|(_, is_placed)| *is_placed).count();
        println!(
            "{title:28} median {median:8.1?}  p99 {high:8.1?}  placed {placed} of {DECISIONS}"
        );
        high
    }
}

fn main() {
    let mut nodes: Vec<_> = (0..5_000)
        .map(|node| format!("ip-10-0-{}-{}.compute.internal", node / 250, node % 250))
        .collect();
    let mut books = Books::default();
    for (at, node) in nodes.iter().enumerate() {
        add_node(&mut books, node, &[if at % 4 == 0 { 24 } else { 80 }; 8]);
    }
    let mut quota =
        |id: &str, spec| books.quota_changed(Change::Apply(object(id, json!({"spec": spec}))));
    quota("full/all", json!({"limit": 0}));
    quota("borrower/all", json!({"limit": "2%"}));
    for team in 0..TEAMS {
        quota(
            &format!("{team}/all"),
            json!({"limit": "2%", "guaranteed": "0.2%"}),
        );
        quota(
            &format!("{team}/large"),
            json!({"limit": "2%", "gpuSelector": {"models": ["80GB"]}}),
        );
    }
    let chance = fastrand::Rng::with_seed(5);
    let mut cluster = Cluster {
        books,
        nodes: Vec::new(),
        placed: Vec::new(),
        chance,
        serial: 0,
    };
    // A few nodes at a time, since the filling is not what is measured.
    // The names lie side by side, as they do in the scheduler's question.
    cluster.chance.shuffle(&mut nodes);
    let all: Vec<_> = nodes.join(",").leak().split(',').collect();
    while cluster.placed.len() < PODS {
        cluster.nodes = (0..3)
            .map(|_| *cluster.chance.choice(&all).unwrap())
            .collect();
        cluster.decide(None, None, &json!({}), true);
    }
    cluster.nodes = all;

    let containers = json!([{"name": "app"}, {"name": "aux"}]);
    let two_pools = json!({"metadata": {"annotations": {format!("{CONTAINER_GPU_MEMORY}aux"): "4Gi"}}, "spec": {"containers": containers}});
    let apart = json!({"metadata": {"labels": {"job": "x"}, "annotations": {APART: "job"}}});
    let mut whole_node = annotations(json!({GPUS: "8"}));
    let worst = [
        cluster.measure("one card", None, None, json!({})),
        cluster.measure("a fraction", None, Some("20%"), json!({})),
        cluster.measure("spread", None, None, annotations(json!({POLICY: "spread"}))),
        cluster.measure(
            "one model",
            None,
            Some("4Gi"),
            annotations(json!({GPU_MODEL: "24GB"})),
        ),
        cluster.measure(
            "four cards",
            None,
            Some("4Gi"),
            annotations(json!({GPUS: "4"})),
        ),
        cluster.measure("two pools", None, None, two_pools),
        cluster.measure("apart", None, None, apart),
        cluster.measure(
            "refused: no room",
            Some("borrower"),
            Some("80Gi"),
            whole_node.clone(),
        ),
        cluster.measure("refused: quota", Some("full"), None, json!({})),
    ];
    json_patch::merge(&mut whole_node, &priority(1));
    cluster.measure(
        "choosing victims, 8 cards",
        Some("urgent"),
        Some("80Gi"),
        whole_node,
    );
    assert!(
        worst.iter().all(|time| *time < TARGET),
        "a decision takes more than {TARGET:?}"
    );
}
