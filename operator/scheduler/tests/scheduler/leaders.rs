//! A seeded run of everything at once. Watches lag, writes land late and out of order, and deposed
//! leaders carry on. The API server's own state is what is checked.

use std::{collections::BTreeMap, convert::identity, time::Duration};

use fastrand::Rng;
use tranche_core::{Bytes, Share};
use tranche_scheduler::{
    AssignedCard, Assignment, BindOutcome, Candidates, CardUsage, Deletion, Event, ObjectKey,
    PodUsage, ResizePatch, Scheduler, Settings, Timestamp,
};

use crate::{
    objects::{Pod, add_node, card_report, key, pod, quota, uuid},
    world::assert_nothing_leaked,
};

/// The cards of each node, in GiB.
const NODES: [(&str, &[u64]); 3] = [("a", &[24, 24]), ("b", &[80]), ("c", &[24, 40])];

/// What the limits of each quota's elastic pods may add up to.
const ELASTIC_LIMIT: Bytes = Bytes::gib(70);

const QUOTAS: [QuotaSelectors; 4] = [
    QuotaSelectors::new("t/all", None, None),
    QuotaSelectors::new("t/x", Some("x"), None),
    QuotaSelectors::new("u/all", None, None),
    QuotaSelectors::new("u/small", None, Some(24)),
];

/// With a bound that the few pods of a run can reach.
fn settings() -> Settings {
    Settings {
        max_oversubscription: "1.25".parse().unwrap(),
        ..Settings::default()
    }
}

struct QuotaSelectors {
    id: &'static str,
    /// The value of the label `part` that its pods have.
    part: Option<&'static str>,
    /// The size of its cards.
    gib: Option<u64>,
}

impl QuotaSelectors {
    const fn new(id: &'static str, part: Option<&'static str>, gib: Option<u64>) -> Self {
        Self { id, part, gib }
    }

    fn covers(&self, pod: &Pod) -> bool {
        let meta = &pod.info.meta;
        meta.key.namespace == self.id[..1]
            && self.part.is_none_or(|part| meta.labels["part"] == part)
    }

    fn counts(&self, card: &SimulatedCard) -> bool {
        self.gib.is_none_or(|gib| gib == card.gib)
    }
}

struct SimulatedCard {
    node: usize,
    uuid: String,
    gib: u64,
}

struct Leader {
    scheduler: Scheduler,
    /// How much of the log its watch has shown.
    cursor: usize,
    /// The pods that it must see change before it places any.
    unfenced: Vec<(ObjectKey, String)>,
    /// The last version that it can have seen while the API server would still confirm that it leads.
    deposed_at: Option<usize>,
}

enum Request {
    Bind {
        node: String,
        assignment: Assignment,
        at: Timestamp,
    },
    Resize(ResizePatch),
}

/// A request on its way to the API server.
struct Write {
    leader: usize,
    pod: String,
    version: String,
    request: Request,
    /// The highest that each quota's limit has been since this was decided.
    limits: [Bytes; 4],
}

#[derive(Debug, Default)]
struct Counts {
    binds: u32,
    resizes: u32,
    evictions: u32,
    conflicts: u32,
    elastic_writes: u32,
}

struct Run<'a> {
    rng: Rng,
    cards: Vec<SimulatedCard>,
    pods: BTreeMap<String, Pod>,
    /// Each change of a pod. A version is a length of this.
    log: Vec<Event>,
    is_node_lost: [bool; 3],
    /// Each quota's limit and guarantee.
    bounds: [(&'static str, &'static str); 4],
    leaders: Vec<Leader>,
    writes: Vec<Write>,
    now: Timestamp,
    counts: &'a mut Counts,
}

/// The API server.
impl<'a> Run<'a> {
    fn new(seed: u64, counts: &'a mut Counts) -> Self {
        let mut cards = Vec::new();
        for (node, (name, sizes)) in NODES.into_iter().enumerate() {
            for (index, &gib) in sizes.iter().enumerate() {
                let uuid = uuid(name, index);
                cards.push(SimulatedCard { node, uuid, gib });
            }
        }
        Self {
            rng: Rng::with_seed(seed),
            cards,
            pods: BTreeMap::new(),
            log: Vec::new(),
            is_node_lost: [false; 3],
            bounds: [("100%", "25%"); 4],
            leaders: Vec::new(),
            writes: Vec::new(),
            now: 0,
            counts,
        }
    }

    fn limits(&self) -> [Bytes; 4] {
        std::array::from_fn(|index| {
            let present = self
                .cards
                .iter()
                .filter(|card| !self.is_node_lost[card.node]);
            let counted = present.filter(|card| QUOTAS[index].counts(card));
            let (limit, _) = self.bounds[index];
            Share::parse_bound(limit)
                .unwrap()
                .of(Bytes::gib(counted.map(|card| card.gib).sum()))
        })
    }

    fn booked_on(&self, card: &SimulatedCard, is_counted: impl Fn(&Pod) -> bool) -> Bytes {
        let pods = self.pods.values().filter(|pod| is_counted(pod));
        pods.flat_map(Pod::assigned_cards)
            .filter(|assigned| assigned.uuid == card.uuid)
            .map(|assigned| assigned.resources.booked)
            .sum()
    }

    fn booked_by_quota(&self) -> [Bytes; 4] {
        QUOTAS.map(|quota| {
            let counted = self.cards.iter().filter(|card| quota.counts(card));
            counted
                .map(|card| self.booked_on(card, |pod| quota.covers(pod)))
                .sum()
        })
    }

    fn update(&mut self, id: &str, change: impl FnOnce(Pod) -> Pod) {
        if let Some(pod) = self.pods.remove(id) {
            let mut pod = change(pod);
            pod.info.version = (self.log.len() + 1).to_string();
            self.log.push(pod.event());
            self.pods.insert(id.into(), pod);
        }
    }

    fn delete(&mut self, id: &str) {
        if self.pods.remove(id).is_some() {
            self.log.push(Event::PodDeleted(id.into()));
        }
    }

    /// Nodes and quotas reach every leader at once. Each pod uses some part of what it has booked.
    fn announce_nodes_and_quotas(&mut self) {
        let mut usages = Vec::new();
        for (uid, pod) in &self.pods {
            let Some(binding) = &pod.binding else {
                continue;
            };
            let usage = |card: &AssignedCard| CardUsage {
                pool: 0,
                uuid: card.uuid.clone(),
                limit: card.resources.limit,
                used: Bytes(self.rng.u64(..=card.resources.booked.0)),
            };
            usages.push(PodUsage {
                uid: uid.clone(),
                revision: binding.assignment.revision,
                cards: pod.assigned_cards().iter().map(usage).collect(),
            });
        }
        for Leader { scheduler, .. } in self.leaders.iter_mut().rev().take(2) {
            for ((name, cards), is_lost) in NODES.into_iter().zip(self.is_node_lost) {
                if is_lost {
                    scheduler.apply(Event::NodeDeleted(key(name)));
                    scheduler.apply(Event::GpuNodeDeleted(key(name)));
                } else {
                    add_node(scheduler, name, cards);
                    let mut report = card_report(name, cards);
                    report.pods.clone_from(&usages);
                    scheduler.apply(Event::GpuNodeApplied(key(name), Some(report)));
                }
            }
            for (selectors, (limit, guaranteed)) in QUOTAS.iter().zip(self.bounds) {
                let mut quota = quota(selectors.id)
                    .limit(limit)
                    .guaranteed(guaranteed)
                    .elastic_limit(&ELASTIC_LIMIT.to_string());
                if let Some(part) = selectors.part {
                    quota = quota.pods_labelled("part", part);
                }
                if let Some(gib) = selectors.gib {
                    quota = quota.on_model(&format!("{gib}GB"));
                }
                scheduler.apply(quota.event());
            }
        }
        let limits = self.limits();
        for write in &mut self.writes {
            write.limits = std::array::from_fn(|index| write.limits[index].max(limits[index]));
        }
    }

    /// Carries out a write if its pod is still in that version, and checks what it leads to.
    fn land(&mut self, write: Write) {
        let pod = self.pods.get(&write.pod);
        let is_current = pod.is_some_and(|pod| pod.info.version == write.version);
        if let Request::Bind { .. } = write.request {
            let outcome = if is_current {
                BindOutcome::Bound
            } else {
                BindOutcome::Failed
            };
            self.leaders[write.leader]
                .scheduler
                .finish_bind(&write.pod, outcome);
        }
        if !is_current {
            self.counts.conflicts += 1;
            return;
        }
        let before = self.booked_by_quota();
        match write.request {
            Request::Bind {
                node,
                assignment,
                at,
            } => {
                self.counts.binds += 1;
                self.update(&write.pod, |pod| pod.bound(&node, assignment, at));
            }
            Request::Resize(patch) => {
                self.counts.resizes += 1;
                self.update(&write.pod, |pod| pod.patched(&patch));
            }
        }
        for (index, after) in self.booked_by_quota().into_iter().enumerate() {
            let allowed = before[index].max(write.limits[index]);
            assert!(after <= allowed, "{} is overbooked", QUOTAS[index].id);
        }
        for card in &self.cards {
            let booked = self.booked_on(card, |_| true);
            assert!(
                booked <= Bytes::gib(card.gib),
                "{} is overbooked",
                card.uuid
            );
        }
        for assigned in self.pods.values().flat_map(Pod::assigned_cards) {
            assert!(assigned.resources.request <= assigned.resources.booked);
        }
        self.counts.elastic_writes += u32::from(self.pods[&write.pod].is_elastic());
        self.check_elastic_limits();
    }

    fn check_elastic_limits(&self) {
        let limits_on = |card: &SimulatedCard, is_counted: &dyn Fn(&Pod) -> bool| -> Bytes {
            let pods = self
                .pods
                .values()
                .filter(|pod| pod.is_elastic() && is_counted(pod));
            pods.flat_map(Pod::assigned_cards)
                .filter(|assigned| assigned.uuid == card.uuid)
                .map(|assigned| assigned.resources.limit)
                .sum()
        };
        for card in &self.cards {
            let most = settings().max_oversubscription.of(Bytes::gib(card.gib));
            assert!(
                limits_on(card, &|_| true) <= most,
                "{} is oversubscribed",
                card.uuid
            );
        }
        for quota in QUOTAS {
            let counted = self.cards.iter().filter(|card| quota.counts(card));
            let limits: Bytes = counted
                .map(|card| limits_on(card, &|pod| quota.covers(pod)))
                .sum();
            assert!(limits <= ELASTIC_LIMIT, "{} has too many limits", quota.id);
        }
    }
}

/// The leaders.
impl Run<'_> {
    fn elect(&mut self) {
        if let Some(last) = self.leaders.last_mut() {
            last.deposed_at = Some(self.log.len());
        }
        let mut scheduler = Scheduler::new(settings());
        for pod in self.pods.values() {
            scheduler.apply(pod.event());
        }
        self.leaders.push(Leader {
            unfenced: scheduler.pods_to_fence(),
            scheduler,
            cursor: self.log.len(),
            deposed_at: None,
        });
        self.announce_nodes_and_quotas();
    }

    fn watch(&mut self, leader: usize, most: usize) {
        let leader = &mut self.leaders[leader];
        for event in self.log[leader.cursor..].iter().take(most) {
            leader.scheduler.apply(event.clone());
            leader.cursor += 1;
        }
        leader
            .unfenced
            .retain(|(pod, version)| leader.scheduler.is_unfenced(&pod.uid, version));
    }

    fn send(&mut self, leader: usize, pod: &str, version: &str, request: Request) {
        let deposed_at = self.leaders[leader].deposed_at;
        if deposed_at.is_some_and(|last| version.parse::<usize>().unwrap() > last) {
            return;
        }
        let mut earlier = self.writes.iter();
        let first = earlier.find(|write| write.leader == leader && write.version == version);
        let limits = match (&request, first) {
            // Growth that is sent again was decided when it was first sent.
            (Request::Resize(_), Some(first)) => first.limits,
            _ => self.limits(),
        };
        self.writes.push(Write {
            leader,
            pod: pod.into(),
            version: version.into(),
            request,
            limits,
        });
    }

    fn work(&mut self, leader: usize) {
        let Leader {
            scheduler,
            unfenced,
            ..
        } = &mut self.leaders[leader];
        if !unfenced.is_empty() {
            for (pod, _) in unfenced.clone() {
                if self.rng.bool() {
                    self.update(&pod.uid, identity);
                }
            }
            return;
        }
        scheduler.pods_to_requeue(9, Duration::MAX, self.now);
        let patches = scheduler.resize_patches(self.now);
        let unbound: Vec<_> = self
            .pods
            .values()
            .filter(|pod| pod.binding.is_none())
            .collect();
        if let Some(pod) = self.rng.choice(unbound).cloned() {
            self.schedule(leader, &pod);
        }
        for patch in patches {
            self.send(
                leader,
                &patch.pod.uid,
                &patch.version,
                Request::Resize(patch.clone()),
            );
        }
    }

    fn schedule(&mut self, leader: usize, pod: &Pod) {
        let Leader {
            scheduler,
            deposed_at,
            ..
        } = &mut self.leaders[leader];
        let now = self.now;
        let names = NODES.map(|(name, _)| name);
        match scheduler.filter(&pod.shared_info(), &names, Candidates::All, now) {
            // kube-scheduler may prefer any of the nodes, or drop the pod.
            Ok(nodes) => {
                if let Some(node) = self.rng.choice(nodes)
                    && self.rng.u8(..9) > 0
                    && let Ok(assignment) = scheduler.begin_bind(&pod.info, &node, now)
                {
                    let request = Request::Bind {
                        node,
                        assignment,
                        at: now,
                    };
                    self.send(leader, pod.id(), &pod.info.version, request);
                }
            }
            Err(failure) => {
                let Some(eviction) = failure.eviction else {
                    return;
                };
                if deposed_at.is_some() || self.rng.u8(..4) == 0 {
                    return scheduler.eviction_failed(&eviction, 0, Some(0), now);
                }
                for (victim, _) in eviction.victims {
                    self.counts.evictions += 1;
                    self.update(&victim.uid, |mut pod| {
                        pod.deletion = Some(Deletion {
                            deadline: now,
                            grace_period: None,
                        });
                        pod
                    });
                }
            }
        }
    }
}

/// The course of events.
impl Run<'_> {
    fn step(&mut self, serial: usize) {
        let rng = &mut self.rng;
        let some_pod = rng.choice(self.pods.keys()).cloned().unwrap_or_default();
        let number = rng.u8(2..40);
        let unit = if rng.u8(..3) == 0 { "%" } else { "Gi" };
        let share = format!("{number}{unit}");
        let small_share = rng.choice(["0", "1Gi", "5%"]).unwrap();
        let from_last = if rng.u8(..3) == 0 { 2 } else { 1 };
        let leader = self.leaders.len().saturating_sub(from_last);
        match rng.u8(..100) {
            0..9 if self.pods.len() < 24 => {
                let id = format!("{}/{serial}", rng.choice(["t", "u", "v"]).unwrap());
                let mut pod = pod(&id, &share)
                    .label("part", rng.choice(["x", "y"]).unwrap())
                    .cards(rng.choice([1, 1, 2]).unwrap())
                    .priority(rng.i32(0..3));
                if rng.u8(..3) == 0 {
                    pod = pod.limit(&share).share(small_share);
                }
                match rng.u8(..8) {
                    0 => pod = pod.latency(),
                    1 => pod = pod.weight(30),
                    _ => {}
                }
                pod.info.created = self.now;
                self.pods.insert(id.clone(), pod);
                self.update(&id, identity);
            }
            0..14 => self.delete(&some_pod),
            14..22 => self.update(&some_pod, |pod| {
                if pod.is_elastic() {
                    pod.limit(&share).share(small_share)
                } else {
                    pod.share(&share)
                }
            }),
            22..24 => self.elect(),
            24..29 => {
                self.is_node_lost = self.is_node_lost.map(|_| rng.u8(..8) == 0);
                let bounds = [
                    ("100%", "30%"),
                    ("40Gi", "20Gi"),
                    ("25%", "0"),
                    ("90Gi", "48Gi"),
                ];
                self.bounds[rng.usize(..4)] = rng.choice(bounds).unwrap();
                self.announce_nodes_and_quotas();
            }
            29..33 => self.now += rng.i64(1..9),
            33..50 => {
                let most = rng.usize(1..12);
                self.watch(leader, most);
            }
            50..70 if !self.writes.is_empty() => {
                let write = self.writes.remove(rng.usize(..self.writes.len()));
                self.land(write);
            }
            _ => self.work(leader),
        }
        self.leaders[leader].scheduler.check_invariants().unwrap();
    }

    /// Lets every write land and every pod go, and checks that the last leader has kept nothing.
    fn finish(mut self) {
        for write in std::mem::take(&mut self.writes) {
            self.land(write);
        }
        for id in self.pods.clone().keys() {
            self.delete(id);
        }
        let last = self.leaders.len() - 1;
        self.watch(last, usize::MAX);
        let scheduler = &mut self.leaders[last].scheduler;
        scheduler.pods_to_requeue(99, Duration::MAX, self.now + 60);
        assert_nothing_leaked(scheduler);
    }
}

#[test]
fn nothing_is_overbooked_or_leaked() {
    let mut counts = Counts::default();
    for seed in 0..60 {
        println!("seed {seed}");
        let mut run = Run::new(seed, &mut counts);
        run.elect();
        for serial in 0..1500 {
            run.step(serial);
        }
        run.finish();
    }
    let each = [
        counts.binds,
        counts.resizes,
        counts.evictions,
        counts.conflicts,
        counts.elastic_writes,
    ];
    assert!(
        each.iter().all(|count| *count > 100),
        "the runs did too little: {counts:?}"
    );
}
