//! A seeded run of everything at once. Watches lag, writes land late and out of order, and deposed
//! leaders carry on. The API server's own state is what is checked.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Value, json};
use tranche_api::{
    GrantUse, PodUse,
    names::{GPU_MEMORY, GPUS, TOUCHED},
    placement::{Grant, Placement},
};
use tranche_core::{Bytes, Share};
use tranche_runtime::{Change, ObjectRef};
use tranche_scheduler::{Books, Claim};

use crate::world::*;

const NODES: [(&str, &[u64]); 3] = [("a", &[24, 24]), ("b", &[80]), ("c", &[24, 40])];
/// Each quota's name, and the label and the size of card that it selects.
const QUOTAS: [(&str, Option<&str>, Option<u64>); 4] = [
    ("t/all", None, None),
    ("t/x", Some("x"), None),
    ("u/all", None, None),
    ("u/small", None, Some(24)),
];

struct Leader {
    books: Books,
    /// How much of the log its watch has shown.
    cursor: usize,
    /// What it must see change before it takes office.
    fence: Vec<(ObjectRef, String)>,
    /// The last version that it can have seen while the API server would still confirm its term.
    deposed_at: Option<usize>,
}

struct Write {
    leader: usize,
    pod: String,
    version: String,
    patch: Value,
    is_bind: bool,
    /// The highest that each quota's limit has been since this was decided.
    limits: [u64; 4],
}

#[derive(Default)]
struct Run {
    pods: BTreeMap<String, Pod>,
    /// Each change, and whether it is the pod's end. A version is a length of this.
    log: Vec<(Pod, bool)>,
    lost: [bool; 3],
    /// Each quota's limit and guarantee.
    bounds: [(&'static str, &'static str); 4],
    leaders: Vec<Leader>,
    writes: Vec<Write>,
    now: i64,
    /// How many binds, amendments and evictions happened, and how many writes were void.
    counts: [u32; 4],
}

fn grants(pod: &Pod) -> Vec<Grant> {
    Placement::of(pod)
        .map(|it| it.pools[0].cards.clone())
        .unwrap_or_default()
}

fn cards() -> impl Iterator<Item = (usize, String, u64)> {
    let nodes = NODES.iter().enumerate();
    nodes.flat_map(|(node, (name, sizes))| {
        sizes
            .iter()
            .enumerate()
            .map(move |(at, gib)| (node, uuid(name, at), *gib))
    })
}

impl Run {
    fn limits(&self) -> [u64; 4] {
        std::array::from_fn(|at| {
            let counted = cards()
                .filter(|it| !self.lost[it.0] && QUOTAS[at].2.is_none_or(|size| size == it.2));
            Share::parse_bound(self.bounds[at].0)
                .unwrap()
                .of(Bytes::gib(counted.map(|it| it.2).sum()))
                .0
        })
    }

    fn booked(&self) -> [u64; 4] {
        QUOTAS.map(|(id, label, size)| {
            let covered = |pod: &&Pod| {
                pod.namespace().unwrap() == id[..1]
                    && label.is_none_or(|it| pod.labels()["part"] == it)
            };
            let counts = |grant: &Grant| {
                cards().any(|it| it.1 == grant.uuid && size.is_none_or(|size| size == it.2))
            };
            self.pods
                .values()
                .filter(covered)
                .flat_map(grants)
                .filter(counts)
                .map(|it| it.booked)
                .sum()
        })
    }

    /// Nodes and quotas reach every leader at once.
    fn announce(&mut self, chance: &mut Rng) {
        let uses = self.pods.iter().filter_map(|(uid, pod)| {
            let seen = |it: Grant| GrantUse {
                pool: 0,
                limit_bytes: it.limit,
                used_bytes: chance.u64(..=it.booked),
                uuid: it.uuid,
                ..GrantUse::default()
            };
            let (revision, grants) = (
                Placement::of(pod).ok()?.revision,
                grants(pod).into_iter().map(seen).collect(),
            );
            Some(PodUse {
                uid: uid.clone(),
                revision,
                grants,
                ..PodUse::default()
            })
        });
        let uses: Vec<_> = uses.collect();
        for Leader { books, .. } in self.leaders.iter_mut().rev().take(2) {
            for ((name, cards), lost) in NODES.into_iter().zip(self.lost) {
                let node = gpu_node(name, cards, &uses);
                if lost {
                    books.node_changed(Change::Delete(ObjectRef::of(&node)));
                    books.cards_changed(Change::Delete(ObjectRef::of(&node)));
                } else {
                    add_node(books, name, cards);
                    books.cards_changed(Change::Apply(node));
                }
            }
            for ((id, label, size), (limit, guaranteed)) in QUOTAS.into_iter().zip(self.bounds) {
                let spec = json!({
                    "limit": limit,
                    "guaranteed": guaranteed,
                    "podSelector": label.map(|it| json!({"matchLabels": {"part": it}})),
                    "gpuSelector": size.map(|it| json!({"models": [format!("{it}GB")]})),
                });
                books.quota_changed(Change::Apply(object(id, json!({"spec": spec}))));
            }
        }
        let limits = self.limits();
        for write in &mut self.writes {
            write.limits = std::array::from_fn(|at| write.limits[at].max(limits[at]));
        }
    }

    fn patch(&mut self, id: &str, mut patch: Value) {
        patch["metadata"]["resourceVersion"] = (self.log.len() + 1).to_string().into();
        if let Some(pod) = self.pods.get_mut(id) {
            *pod = patched(pod, &patch);
            self.log.push((pod.clone(), false));
        }
    }

    fn delete(&mut self, id: &str) {
        self.log.extend(self.pods.remove(id).map(|pod| (pod, true)));
    }

    fn elect(&mut self, chance: &mut Rng) {
        if let Some(last) = self.leaders.last_mut() {
            last.deposed_at = Some(self.log.len());
        }
        let mut books = Books::default();
        self.pods
            .values()
            .for_each(|pod| books.pod_changed(Change::Apply(pod.clone())));
        self.leaders.push(Leader {
            fence: books.exposed(),
            books,
            cursor: self.log.len(),
            deposed_at: None,
        });
        self.announce(chance);
    }

    fn watch(&mut self, leader: usize, most: usize) {
        let Leader {
            books,
            cursor,
            fence,
            ..
        } = &mut self.leaders[leader];
        for (pod, is_gone) in self.log[*cursor..].iter().take(most).cloned() {
            books.pod_changed(if is_gone {
                Change::Delete(ObjectRef::of(&pod))
            } else {
                Change::Apply(pod)
            });
            *cursor += 1;
        }
        fence.retain(|(pod, version)| books.is_exposed(&pod.uid, version));
    }

    fn send(&mut self, leader: usize, pod: &str, version: &str, patch: Value, is_bind: bool) {
        if self.leaders[leader]
            .deposed_at
            .is_none_or(|last| version.parse::<usize>().unwrap() <= last)
        {
            // A raise that is sent again was decided when it was first sent.
            let first = self
                .writes
                .iter()
                .find(|it| (it.leader, &*it.version) == (leader, version));
            let limits = first
                .filter(|_| !is_bind)
                .map_or_else(|| self.limits(), |it| it.limits);
            let (pod, version) = (pod.into(), version.into());
            self.writes.push(Write {
                leader,
                pod,
                version,
                patch,
                is_bind,
                limits,
            });
        }
    }

    fn work(&mut self, leader: usize, chance: &mut Rng) {
        let (
            now,
            Leader {
                books,
                fence,
                deposed_at,
                ..
            },
        ) = (self.now, &mut self.leaders[leader]);
        if !fence.is_empty() {
            let touched: Vec<_> = fence
                .iter()
                .filter(|_| chance.bool())
                .map(|it| it.0.uid.clone())
                .collect();
            return touched
                .iter()
                .for_each(|id| self.patch(id, annotations(json!({TOUCHED: "now"}))));
        }
        books.due_to_wake(9, Duration::MAX, now);
        let amendments = books.amendments(now);
        let unbound: Vec<_> = self
            .pods
            .iter()
            .filter(|(_, pod)| grants(pod).is_empty())
            .collect();
        if let Some((id, claim)) = chance
            .choice(unbound)
            .map(|(id, pod)| (id.clone(), Claim::of(pod).unwrap()))
        {
            match books.reserve(&claim, &NODES.map(|node| node.0), true, now) {
                // The scheduler may prefer any of the nodes, or drop the pod.
                Ok(nodes) => {
                    if let Some(node) = chance.choice(nodes).filter(|_| chance.u8(..9) > 0)
                        && let Ok(placement) = books.begin_bind(&claim, &node, now)
                    {
                        self.send(
                            leader,
                            &id,
                            claim.version(),
                            binding(&node, &placement, now),
                            true,
                        );
                    }
                }
                Err(refusal) => match refusal.eviction {
                    Some(eviction) if deposed_at.is_some() || chance.u8(..4) == 0 => {
                        books.eviction_failed(&eviction, 0, 0, now);
                    }
                    Some(eviction) => {
                        for (victim, _) in eviction.victims {
                            self.counts[2] += 1;
                            self.patch(
                                &victim.uid,
                                json!({"metadata": {"deletionTimestamp": time(now)}}),
                            );
                        }
                    }
                    None => {}
                },
            }
        }
        for amendment in amendments {
            self.send(
                leader,
                &amendment.pod.uid,
                &amendment.version,
                amending(&amendment),
                false,
            );
        }
    }

    fn land(&mut self, write: Write) {
        let is_valid = self
            .pods
            .get(&write.pod)
            .is_some_and(|pod| pod.resource_version() == Some(write.version));
        self.counts[if is_valid {
            usize::from(!write.is_bind)
        } else {
            3
        }] += 1;
        if write.is_bind {
            self.leaders[write.leader]
                .books
                .bind_ended(&write.pod, is_valid);
        }
        if !is_valid {
            return;
        }
        let before = self.booked();
        self.patch(&write.pod, write.patch);
        for (at, after) in self.booked().into_iter().enumerate() {
            assert!(
                after <= before[at].max(write.limits[at]),
                "{} is overbooked",
                QUOTAS[at].0
            );
        }
        for (_, uuid, gib) in cards() {
            let there: Vec<_> = self
                .pods
                .values()
                .flat_map(grants)
                .filter(|it| it.uuid == uuid)
                .collect();
            assert!(there.iter().all(|grant| grant.limit <= grant.booked));
            assert!(
                there.iter().map(|it| it.booked).sum::<u64>() <= gib << 30,
                "{uuid} is overbooked"
            );
        }
    }

    fn step(&mut self, serial: usize, chance: &mut Rng) {
        let some_pod = chance.choice(self.pods.keys()).cloned().unwrap_or_default();
        let share = format!(
            "{}{}",
            chance.u8(2..40),
            if chance.u8(..3) == 0 { "%" } else { "Gi" }
        );
        let leader = self
            .leaders
            .len()
            .saturating_sub(if chance.u8(..3) == 0 { 2 } else { 1 });
        match chance.u8(..100) {
            0..9 if self.pods.len() < 24 => {
                let id = format!("{}/{serial}", chance.choice(["t", "u", "v"]).unwrap());
                let (part, gpus) = (chance.choice(["x", "y"]), chance.choice(["1", "1", "2"]));
                let metadata = json!({"labels": {"part": part}, "annotations": {GPUS: gpus}});
                let extra = json!({"metadata": metadata, "spec": {"priority": chance.i32(0..3)}});
                self.pods
                    .insert(id.clone(), pod(&id, &share, self.now, &extra));
                self.patch(&id, json!({}));
            }
            0..14 => self.delete(&some_pod),
            14..22 => self.patch(&some_pod, annotations(json!({GPU_MEMORY: share}))),
            22..24 => self.elect(chance),
            24..29 => {
                self.lost = self.lost.map(|_| chance.u8(..8) == 0);
                let bounds = [
                    ("100%", "30%"),
                    ("40Gi", "20Gi"),
                    ("25%", "0"),
                    ("90Gi", "48Gi"),
                ];
                self.bounds[chance.usize(..4)] = chance.choice(bounds).unwrap();
                self.announce(chance);
            }
            29..33 => self.now += chance.i64(1..9),
            33..50 => self.watch(leader, chance.usize(1..12)),
            50..70 if !self.writes.is_empty() => {
                let write = self.writes.remove(chance.usize(..self.writes.len()));
                self.land(write);
            }
            _ => self.work(leader, chance),
        }
    }
}

#[test]
fn nothing_is_overbooked_or_leaked() {
    let mut counts = [0; 4];
    for seed in 0..60 {
        println!("seed {seed}");
        let (mut run, chance) = (
            Run {
                bounds: [("100%", "25%"); 4],
                ..Run::default()
            },
            &mut Rng::with_seed(seed),
        );
        run.elect(chance);
        (0..1500).for_each(|serial| run.step(serial, chance));

        std::mem::take(&mut run.writes)
            .into_iter()
            .for_each(|write| run.land(write));
        run.pods.clone().keys().for_each(|id| run.delete(id));
        let last = run.leaders.len() - 1;
        run.watch(last, usize::MAX);
        let books = &mut run.leaders[last].books;
        books.due_to_wake(99, Duration::MAX, run.now + 60);
        assert!(books.is_blank());
        counts = std::array::from_fn(|at| counts[at] + run.counts[at]);
    }
    assert!(
        counts.iter().all(|count| *count > 100),
        "the runs did too little: {counts:?}"
    );
}
