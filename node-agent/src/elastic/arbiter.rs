//! Gives the planner the node's bookings, the pools' demands and the driver's figures, and writes the
//! grants that it decides on. On a node with no elastic pool it does nothing.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{sync::watch, time::sleep};
use tranche_api::placement::PlacedCard;
use tranche_core::Bytes;
use tranche_runtime::ObjectRef;

use super::{
    host_check::HostCheck,
    planner::{Card, Measurement, Outcome, Part, Planner, Pool},
    report::{ElasticReport, PodReport},
    source::{Source, adopt},
    unexplained::SteadyFigure,
};
use crate::{
    allocations::{Clearances, Manager, PodRecord, Snapshot},
    blocking::unblock,
    channels::{changed, publish},
    config::Options,
    host::{driver, installation::Installation, ledger_volume, pool_files},
    inventory::Inventory,
    state_dir::layout::StateDir,
};

/// How often the ledgers are read. An allocation that needs a larger grant waits for about this long.
const PERIOD: Duration = Duration::from_millis(50);
/// Less than this of unexplained use is noise: an idle card, or a context that is being made.
const NOISE: u64 = 64 << 20;

pub struct Arbiter {
    planner: Planner,
    installation: Arc<Installation>,
    inventory: watch::Receiver<Arc<Inventory>>,
    manager: Arc<Manager>,
    state: StateDir,
    /// These two are in the same order.
    pools: Vec<Pool>,
    sources: Vec<Source>,
    /// By the card's UUID.
    outside: HashMap<String, SteadyFigure>,
    awaited_since: HashMap<String, Instant>,
    clearances: Clearances,
    parkings: u64,
    failures: u64,
}

impl Arbiter {
    pub fn new(
        options: &Options,
        installation: Arc<Installation>,
        inventory: watch::Receiver<Arc<Inventory>>,
        manager: Arc<Manager>,
    ) -> Self {
        Self {
            planner: Planner {
                turn: Duration::from_secs(options.turn_seconds.into()),
                may_evict: options.evict,
            },
            installation,
            inventory,
            manager,
            state: StateDir::new(&options.state_dir),
            pools: Vec::new(),
            sources: Vec::new(),
            outside: HashMap::new(),
            awaited_since: HashMap::new(),
            clearances: Clearances::new(),
            parkings: 0,
            failures: 0,
        }
    }

    pub async fn run(self, reports: &watch::Sender<Arc<ElasticReport>>) -> Infallible {
        let mut allocations = self.manager.subscribe();
        let arbiter = Arc::new(Mutex::new(self));
        loop {
            let snapshot = allocations.borrow_and_update().clone();
            let has_work = snapshot.records.values().any(PodRecord::is_elastic);
            if has_work || !reports.borrow().pods.is_empty() {
                let arbiter = arbiter.clone();
                let report = unblock(move || arbiter.lock().round(&snapshot)).await;
                publish(reports, Arc::new(report));
                sleep(PERIOD).await;
            } else {
                changed(&mut allocations).await;
            }
        }
    }

    fn round(&mut self, snapshot: &Snapshot) -> ElasticReport {
        let inventory = self.inventory.borrow().clone();
        self.read_pools(snapshot, &inventory);
        let now = Instant::now();
        let bookings: Vec<_> = inventory
            .cards()
            .iter()
            .map(|card| snapshot.bookings_on(&card.uuid.to_string(), inventory.capacity(card)))
            .collect();
        let mut cards: Vec<_> = (inventory.cards().iter().zip(&bookings).enumerate())
            .map(|(place, (card, bookings))| {
                self.read_card(place, card, bookings, snapshot, &inventory, now)
            })
            .collect();

        let mut host = HostCheck::new(&self.installation, &self.pools, &self.sources);
        let outcome = self.planner.plan(
            &mut cards,
            &mut self.pools,
            &mut |place| host.check(place),
            now,
        );
        self.write_grants();
        self.clear_bookings(&inventory, bookings, &outcome);
        self.note(&outcome, snapshot);
        self.report(snapshot)
    }

    /// Brings the list of pools up to date, and reads their demands.
    fn read_pools(&mut self, snapshot: &Snapshot, inventory: &Inventory) {
        let mut known: HashMap<_, _> = (self.sources.drain(..).zip(self.pools.drain(..)))
            .map(|(source, pool)| ((source.uid.clone(), source.number), (source, pool)))
            .collect();
        let records: BTreeMap<_, _> = snapshot
            .records
            .iter()
            .filter(|(_, it)| it.admitted && it.is_elastic())
            .collect();
        for (uid, record) in records {
            for (number, placed_cards) in record.pools() {
                let folder = self.state.pool(uid, number);
                let found = known.remove(&(uid.clone(), number));
                let Some((source, mut pool)) =
                    found.or_else(|| adopt(uid, number, placed_cards, &folder))
                else {
                    continue;
                };
                let placed = snapshot.placements.get(uid);
                let wanted = placed.and_then(|pod| pod.placement.pools.get(number));
                let part_of = |(index, card): (usize, &PlacedCard)| {
                    let is_here = |it: &driver::Card| it.uuid.to_string() == card.uuid;
                    // A booking that waits to be raised covers the burst that it is to replace.
                    let next = wanted.and_then(|pool| pool.cards.get(index));
                    let is_live = u64::from(record.is_live());
                    Some(Part {
                        card: inventory.cards().iter().position(is_here)?,
                        share: card.share() * is_live,
                        booked: card.booked.max(next.map_or(0, |it| it.booked)) * is_live,
                        limit: card.limit,
                    })
                };
                // A pool that has lost a card keeps its grant as it is.
                let Some(parts) = placed_cards.iter().enumerate().map(part_of).collect() else {
                    continue;
                };
                pool.parts = parts;
                pool.priority = placed.map_or(0, |pod| pod.priority);
                pool.park_after = wanted.and_then(|pool| pool.park_after());
                pool.is_leaving = !record.is_live() || source.is_evicted;
                let ledger = ledger_volume::path(&folder);
                pool.demand = pool_files::read_demand(&ledger, pool.grant.order_number);
                // A reboot takes the ledger, along with the processes.
                let runs = |name| placed.is_some_and(|pod| pod.running.contains(name));
                let is_in_use = wanted.is_some_and(|pool| pool.containers.iter().any(runs));
                if pool.demand.is_none() && !is_in_use && !ledger.exists() {
                    pool.demand = Some(Default::default());
                }
                self.pools.push(pool);
                self.sources.push(source);
            }
        }
    }

    /// `bookings` are by the pod's UID.
    fn read_card(
        &mut self,
        place: usize,
        card: &driver::Card,
        bookings: &BTreeMap<String, Bytes>,
        snapshot: &Snapshot,
        inventory: &Inventory,
        now: Instant,
    ) -> Card {
        let uuid = card.uuid.to_string();
        let is_here = |pool: &&Pool| pool.parts.iter().any(|part| part.card == place);
        let is_awaited = |(uid, wanted): (&String, &Bytes)| {
            let record = snapshot.records.get(uid).filter(|record| record.admitted);
            let cleared = self.clearances.get(&(uid.clone(), uuid.clone()));
            record
                .map(|record| record.booked_on(&uuid))
                .max(cleared.copied())
                .unwrap_or_default()
                < *wanted
        };
        let awaited_since = if bookings.iter().any(is_awaited) {
            Some(*self.awaited_since.entry(uuid.clone()).or_insert(now))
        } else {
            self.awaited_since.remove(&uuid);
            None
        };
        let is_needed =
            awaited_since.is_some() || self.pools.iter().filter(is_here).any(Pool::is_waiting);
        let measurement = is_needed
            .then(|| self.measure(place, card, snapshot, now))
            .flatten();
        Card {
            capacity: inventory.capacity(card).0,
            usable: card.usable.0,
            booked: bookings.values().copied().sum::<Bytes>().0,
            awaited_since,
            outside: self.outside.get(&uuid).map_or(0, SteadyFigure::get),
            measurement,
        }
    }

    /// Compares what is in use of a card with what the ledgers account for.
    fn measure(
        &mut self,
        place: usize,
        card: &driver::Card,
        snapshot: &Snapshot,
        now: Instant,
    ) -> Option<Measurement> {
        let uuid = card.uuid.to_string();
        let (mut accounted, mut restoring) = (0, 0);
        for pool in &self.pools {
            if let Some(index) = pool.parts.iter().position(|part| part.card == place) {
                accounted += pool.held(index);
                restoring += pool
                    .demand
                    .map_or(0, |it| it.cards[index].restoring)
                    .min(pool.held(index));
            }
        }
        for (uid, record) in snapshot.records.iter().filter(|(_, it)| it.is_live()) {
            for (number, cards) in record.pools() {
                if let Some(index) = cards
                    .iter()
                    .position(|it| it.uuid == uuid && !it.is_elastic())
                {
                    let ledger = ledger_volume::path(&self.state.pool(uid, number));
                    let held =
                        pool_files::read_ledger(&ledger).and_then(|it| Some(it.get(index)?.held));
                    accounted += held.unwrap_or(0).min(cards[index].booked);
                }
            }
        }
        let used = self.installation.driver.used(card).ok()?.0;
        let above_noise = |bytes: u64| if bytes < NOISE { 0 } else { bytes };
        let outside = self.outside.entry(uuid).or_default();
        outside.observe(above_noise(used.saturating_sub(accounted)), now);
        // A restore is charged before it takes its memory, so its charge explains nothing yet.
        Some(Measurement {
            unexplained: above_noise((used + restoring).saturating_sub(accounted)),
            free: card.usable.0.saturating_sub(used + restoring),
        })
    }

    fn write_grants(&mut self) {
        for (source, pool) in self.sources.iter_mut().zip(&mut self.pools) {
            if source.written == Some(pool.grant) {
                continue;
            }
            let folder = self.state.pool(&source.uid, source.number);
            let result = pool_files::write_grant(&folder, &pool.grant);
            if let Err(error) = &result {
                if !source.has_write_failed {
                    tracing::warn!(pod = source.uid, %error, "cannot write a pool's grant");
                }
                // The pool goes on by the old file, so nothing has been taken back.
                for (card, old) in pool
                    .grant
                    .cards
                    .iter_mut()
                    .zip(source.written.unwrap_or_default().cards)
                {
                    card.granted = card.granted.max(old.granted);
                }
            } else {
                source.written = Some(pool.grant);
            }
            source.has_write_failed = result.is_err();
        }
    }

    /// Lets the manager admit the bookings for which there is room.
    fn clear_bookings(
        &mut self,
        inventory: &Inventory,
        bookings: Vec<BTreeMap<String, Bytes>>,
        outcome: &Outcome,
    ) {
        let mut clearances = Clearances::new();
        for (place, (card, bookings)) in inventory.cards().iter().zip(bookings).enumerate() {
            for (uid, wanted) in bookings {
                let key = (uid, card.uuid.to_string());
                if outcome.cleared.contains(&place) {
                    clearances.insert(key, wanted);
                } else if let Some(cleared) = self.clearances.get(&key) {
                    clearances.insert(key, wanted.min(*cleared));
                }
            }
        }
        if clearances != self.clearances {
            self.manager.set_clearances(clearances.clone());
            self.clearances = clearances;
        }
    }

    fn note(&mut self, outcome: &Outcome, snapshot: &Snapshot) {
        self.parkings += outcome.parked.len() as u64;
        self.failures += outcome.failed.len() as u64;
        for place in &outcome.evictions {
            self.sources[*place].is_evicted = true;
        }
        for place in &outcome.failed {
            let record = &snapshot.records[&self.sources[*place].uid];
            let failure = self.pools[*place].failure();
            tracing::warn!(record.namespace, record.name, ?failure, "cannot park a pod");
        }
    }

    fn report(&self, snapshot: &Snapshot) -> ElasticReport {
        let mut pods = BTreeMap::new();
        for (source, pool) in self.sources.iter().zip(&self.pools) {
            let record = &snapshot.records[&source.uid];
            let pod = pods.entry(source.uid.clone()).or_insert_with(|| {
                let id = ObjectRef {
                    namespace: record.namespace.clone(),
                    name: record.name.clone(),
                    uid: source.uid.clone(),
                };
                PodReport::new(id, !record.is_live())
            });
            pod.add(source.number, &source.uuids, pool);
            pod.is_to_be_evicted |= source.is_evicted;
        }
        ElasticReport {
            pods,
            parkings: self.parkings,
            failures: self.failures,
        }
    }
}
