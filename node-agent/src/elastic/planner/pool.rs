//! An elastic pool, as the planner sees it: its figures, its turn, and the order that it is under.

use std::time::{Duration, Instant};

use tranche_api::reasons::ParkedReason;
use tranche_core::elastic::IDLE_AFTER;
use tranche_ledger::{
    Obstacle,
    demand::Demand,
    grant::{Grant, Order},
};

use super::card::signed;

/// An order must be obeyed within this time, and a further second for each [`SLOWEST_COPY`] bytes.
const ORDER_TIMEOUT: Duration = Duration::from_secs(20);
const SLOWEST_COPY: u64 = 512 << 20;
/// How many orders in a row a pool may miss for reasons that pass, before it counts as one that cannot be
/// parked.
const MAX_MISSES: u32 = 3;
const RETRY_AFTER_MISS: Duration = Duration::from_secs(1);
const RETRY_AFTER_FAILURE: Duration = Duration::from_secs(30);
/// How long a shared allocator gets to give back its idle memory, and how often it is asked to.
const SHRINK_TIME: Duration = Duration::from_secs(1);
const SHRINK_INTERVAL: Duration = Duration::from_secs(30);
/// A restore takes less than half as long as parking, so the card then works for 7/8 of the time.
const TURN_PER_PARKING: u32 = 10;

/// A pool's sizes on one card, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    /// The card's place in the planner's list.
    pub card: usize,
    pub share: u64,
    /// It is above the share while a resize is under way.
    pub booked: u64,
    pub limit: u64,
}

/// Why a pool cannot be parked.
#[derive(Clone, Debug, PartialEq)]
pub enum Failure {
    /// One of its guards says so.
    Refused(Obstacle),
    /// It did not answer in time.
    TimedOut,
    /// It kept its burst, although its CUDA processes had parked.
    MemoryRemains,
    DamagedLedger,
    /// With the reason in words.
    NoHostMemory(String),
}

/// What has come of an order.
pub enum Ending {
    Parked,
    Missed,
    Failed,
}

#[derive(Clone, Debug, Default)]
pub struct Pool {
    /// In the order of its ledger, its demand and its grant.
    pub parts: Vec<Part>,
    pub priority: i32,
    pub park_after: Option<Duration>,
    /// Whether its pod has ended or been evicted, so that its memory is about to be free.
    pub is_leaving: bool,
    /// It was read after the grant was written. None if the ledger is damaged.
    pub demand: Option<Demand>,
    pub grant: Grant,
    pub(super) history: History,
}

#[derive(Clone, Debug, Default)]
pub(super) struct History {
    /// When it joined the queue. It keeps that place until its turn is over.
    pub place: Option<Instant>,
    /// How long it has run in its present turn. Waiting and copying do not count.
    pub turn_used: Option<Duration>,
    pub served_at: Option<Instant>,
    pub in_driver_since: Option<Instant>,
    /// Whether it waits to wake, and no room can be made for it.
    pub has_no_room: bool,
    is_turn_over: bool,
    /// When it was last seen, if it was running then.
    running_at: Option<Instant>,
    ordered_at: Option<Instant>,
    shrunk_at: Option<Instant>,
    last_parking: Duration,
    misses: u32,
    failure: Option<Failure>,
    retry_at: Option<Instant>,
}

impl Pool {
    /// A pool that has this grant file.
    pub fn new(grant: Grant) -> Self {
        Self {
            grant,
            ..Self::default()
        }
    }

    /// Where its memory is.
    pub fn state(&self) -> ParkedReason {
        match &self.demand {
            Some(demand) if demand.wake_number.is_some() && self.history.has_no_room => {
                ParkedReason::NoRoom
            }
            Some(demand) if demand.wake_number.is_some() || demand.is_restoring => {
                ParkedReason::Waking
            }
            Some(demand) if demand.is_parked => ParkedReason::Parked,
            _ if self.failure().is_some() => ParkedReason::CannotPark,
            _ => ParkedReason::Awake,
        }
    }

    /// Why it cannot be parked, or could not be at the last attempt.
    pub fn failure(&self) -> Option<Failure> {
        match &self.demand {
            None => Some(Failure::DamagedLedger),
            Some(demand) => demand.obstacle.map(Failure::Refused),
        }
        .or_else(|| self.history.failure.clone())
    }

    /// What it has in host memory from the card with this index in its ledger.
    pub fn parked(&self, index: usize) -> u64 {
        let parked = self.demand.as_ref().map_or(0, |it| it.cards[index].parked);
        parked.min(self.grant.cards[index].peak)
    }

    /// What it holds of that card, as far as that is reserved for it.
    pub fn held(&self, index: usize) -> u64 {
        let held = self.demand.as_ref().map(|it| it.cards[index].held);
        held.unwrap_or(u64::MAX)
            .min(self.grant.cards[index].reserved)
    }

    /// What it would hold if none of its processes had to wait.
    pub(super) fn needed(&self, index: usize) -> u64 {
        let needed = self.demand.as_ref().map_or(0, |it| it.cards[index].needed);
        let most = self.parts[index]
            .limit
            .max(self.held(index) + self.parked(index));
        needed.min(most).max(self.held(index))
    }

    /// Whether it waits for a larger grant, or for leave to wake.
    pub fn is_waiting(&self) -> bool {
        let lacks = |index| self.needed(index) > self.held(index).max(self.granted(index));
        !self.is_leaving && (self.asks_to_wake() || (0..self.parts.len()).any(lacks))
    }

    pub fn is_under_order(&self) -> bool {
        self.grant.order != Order::None
    }

    pub(super) fn asks_to_wake(&self) -> bool {
        let number = self.demand.as_ref().and_then(|demand| demand.wake_number);
        number.is_some_and(|number| number > self.grant.wake_number)
    }

    pub(super) fn waits_in_driver(&self) -> bool {
        self.history.in_driver_since.is_some()
    }

    pub(super) fn granted(&self, index: usize) -> u64 {
        self.grant.cards[index].granted
    }

    /// The part of `bytes` on one of its cards that no booking covers.
    pub(super) fn beyond_booking(&self, index: usize, bytes: u64) -> i64 {
        signed(bytes.saturating_sub(self.parts[index].booked))
    }

    /// What is reserved for it on a card beyond its booking.
    pub(super) fn burst_on(&self, card: usize) -> i64 {
        self.index_of(card).map_or(0, |index| {
            self.beyond_booking(index, self.grant.cards[index].reserved)
        })
    }

    /// The same once it is seen to keep within its grant, or has obeyed its order.
    pub(super) fn lasting_burst_on(&self, card: usize) -> i64 {
        match self.index_of(card) {
            Some(index) if !self.is_leaving && !self.is_under_order() => {
                self.beyond_booking(index, self.granted(index).max(self.held(index)))
            }
            _ => 0,
        }
    }

    pub(super) fn index_of(&self, card: usize) -> Option<usize> {
        self.parts.iter().position(|part| part.card == card)
    }

    /// For how long it has had no GPU work, if that is long enough to count.
    pub(super) fn idle_for(&self, now: Instant) -> Option<Duration> {
        let demand = self.demand.as_ref()?;
        let by_guards = demand.idle_ms.map_or(Duration::MAX, Duration::from_millis);
        let since_served = self.history.served_at.map_or(Duration::MAX, |at| now - at);
        let wants_more = (0..self.parts.len()).any(|index| self.needed(index) > self.held(index));
        let is_idle = by_guards.min(since_served) >= IDLE_AFTER && !wants_more;
        (is_idle && demand.wake_number.is_none() && !demand.is_restoring).then_some(by_guards)
    }

    pub(super) fn is_in_turn(&self) -> bool {
        self.history.turn_used.is_some() && !self.history.is_turn_over
    }

    /// Whether parking it is not worth another attempt yet.
    pub(super) fn is_stuck(&self, now: Instant) -> bool {
        let has_obstacle = self.demand.as_ref().is_none_or(|it| it.obstacle.is_some());
        has_obstacle || (self.history.failure.is_some() && self.must_rest(now))
    }

    pub(super) fn can_be_ordered(&self, now: Instant) -> bool {
        let is_engaged = self.is_leaving || self.is_under_order() || self.waits_in_driver();
        !is_engaged && !self.is_stuck(now) && !self.must_rest(now)
    }

    fn must_rest(&self, now: Instant) -> bool {
        self.history.retry_at.is_some_and(|at| now < at)
    }

    /// Lowers its grants to what it holds, or has been promised, and `spare` more. None is raised.
    pub(super) fn trim(&mut self, index: usize, keeps_promise: bool, spare: u64) {
        let is_promised = keeps_promise && self.needed(index) <= self.granted(index);
        let used = if is_promised {
            self.needed(index)
        } else {
            self.held(index)
        };
        let share = self.parts[index].share;
        let floor = if used <= share { share } else { used + spare };
        self.grant.cards[index].granted = self.granted(index).min(floor);
    }

    pub(super) fn raise(&mut self, index: usize, bytes: u64) {
        let card = &mut self.grant.cards[index];
        card.granted = card.granted.max(bytes);
        card.reserved = card.reserved.max(card.granted);
        card.peak = card.peak.max(card.reserved);
    }

    /// The grant stays as it is, so that no thread starts to wait in the driver, where it would keep its
    /// process from being parked.
    pub(super) fn order(&mut self, order: Order, now: Instant) {
        self.grant.order = order;
        self.grant.order_number += 1;
        self.history.ordered_at = Some(now);
    }

    /// Has its shared allocators give back their idle memory, unless that would wake one of them.
    pub(super) fn ask_to_shrink(&mut self, now: Instant) {
        let can_shrink = self
            .demand
            .is_some_and(|it| it.has_shrinker && !it.is_parked);
        if can_shrink
            && self
                .history
                .shrunk_at
                .is_none_or(|at| now - at >= SHRINK_INTERVAL)
        {
            self.grant.shrink_number += 1;
            self.history.shrunk_at = Some(now);
        }
    }

    pub(super) fn is_shrinking(&self, now: Instant) -> bool {
        self.history
            .shrunk_at
            .is_some_and(|at| now - at < SHRINK_TIME)
    }

    pub(super) fn fail(&mut self, failure: Failure, now: Instant) {
        self.history.failure = Some(failure);
        self.history.retry_at = Some(now + RETRY_AFTER_FAILURE);
    }

    /// Takes in a new demand. It says what has come of an order that has just ended.
    pub(super) fn settle(&mut self, least_turn: Duration, now: Instant) -> Option<Ending> {
        for index in 0..self.parts.len() {
            self.grant.cards[index].reserved = self.held(index).max(self.granted(index));
            self.raise(index, self.parts[index].share);
            if self.is_leaving {
                self.trim(index, false, 0);
            }
        }
        let demand = self.demand.unwrap_or_default();
        // A reboot starts the ledger's count again.
        if demand.wake_number.is_none() {
            self.grant.wake_number = 0;
        }
        let in_driver = demand.waits_in_driver && self.is_waiting();
        self.history.in_driver_since =
            in_driver.then(|| self.history.in_driver_since.unwrap_or(now));
        let ending = self.settle_order(&demand, now);
        self.settle_turn(least_turn, now);
        if !self.has_burst() && self.park_after.is_none() {
            self.history.failure = None;
        }
        ending
    }

    fn has_burst(&self) -> bool {
        (0..self.parts.len()).any(|index| self.held(index) > self.parts[index].booked)
    }

    fn settle_order(&mut self, demand: &Demand, now: Instant) -> Option<Ending> {
        if !self.is_under_order() {
            return None;
        }
        // An earlier agent may have given the order.
        let took = now - *self.history.ordered_at.get_or_insert(now);
        let bytes: u64 = (0..self.parts.len())
            .map(|i| self.held(i) + self.parked(i))
            .sum();
        if demand.is_obeying && took < ORDER_TIMEOUT + Duration::from_secs(bytes / SLOWEST_COPY) {
            return None;
        }
        let order = std::mem::take(&mut self.grant.order);
        self.history.ordered_at = None;
        let failure = match demand.refusal {
            _ if demand.is_obeying => Failure::TimedOut,
            Some(obstacle) => Failure::Refused(obstacle),
            None if self.has_burst() => Failure::MemoryRemains,
            None => {
                for index in 0..self.parts.len() {
                    self.trim(index, false, 0);
                }
                let history = &mut self.history;
                (history.last_parking, history.misses, history.failure) = (took, 0, None);
                (history.turn_used, history.is_turn_over) = (None, false);
                return Some(Ending::Parked);
            }
        };
        let is_busy = failure == Failure::Refused(Obstacle::Busy);
        // An idle pod may well have found work since the order was given.
        if !(is_busy && order == Order::ParkIfIdle) {
            self.history.misses += 1;
            let may_pass = is_busy || failure == Failure::MemoryRemains;
            if !may_pass || self.history.misses >= MAX_MISSES {
                self.fail(failure, now);
                return Some(Ending::Failed);
            }
        }
        self.history.failure = None;
        self.history.retry_at = Some(now + RETRY_AFTER_MISS);
        Some(Ending::Missed)
    }

    fn settle_turn(&mut self, least_turn: Duration, now: Instant) {
        let (is_idle, is_waiting) = (self.idle_for(now).is_some(), self.is_waiting());
        let is_returning = self
            .demand
            .is_some_and(|it| it.wake_number.is_some() || it.is_restoring);
        let is_running = !is_waiting && !is_returning && !self.is_under_order();
        let history = &mut self.history;
        let running_at = history.running_at.take();
        if is_idle {
            (history.place, history.turn_used, history.is_turn_over) = (None, None, false);
            return;
        }
        if is_running {
            let used = history.turn_used.get_or_insert_default();
            *used += running_at.map_or(Duration::ZERO, |at| now - at);
            history.running_at = Some(now);
        }
        let turn = least_turn.max(history.last_parking * TURN_PER_PARKING);
        if !history.is_turn_over && history.turn_used >= Some(turn) {
            (history.place, history.is_turn_over) = (None, true);
        }
        if history.is_turn_over && !is_waiting {
            history.place = None;
        } else {
            history.place.get_or_insert(now);
        }
    }
}
