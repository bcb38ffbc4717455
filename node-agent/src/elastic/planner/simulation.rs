//! A node of simulated guards around the planner. It checks the invariants at every step.

use std::time::{Duration, Instant};

use tranche_ledger::{
    Obstacle,
    demand::{CardDemand, Demand},
    grant::{Grant, Order},
};

use super::{Card, Measurement, Part, Planner, Pool};

pub const GIB: u64 = 1 << 30;
pub const STEP: Duration = Duration::from_millis(50);
pub const TURN: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Phase {
    #[default]
    Awake,
    /// Until this time.
    Parking(Duration),
    Parked,
    /// With the number of its request.
    Waking(u64),
    Restoring(Duration),
}

/// A pod with one process, which holds as much on each of its cards.
#[derive(Clone, Debug, Default)]
pub struct Pod {
    pub cards: Vec<usize>,
    pub share: u64,
    pub limit: u64,
    pub priority: i32,
    pub park_after: Option<Duration>,
    pub obstacle: Option<Obstacle>,
    pub is_stopped: bool,
    pub lacks_host_memory: bool,
    /// Whether its allocations wait in the driver.
    pub waits_in_driver: bool,
    /// What it allocates, a GiB at a time, before it works.
    pub size: u64,
    pub work_left: Duration,
    /// The part of that which its shared allocator would give back.
    pub cached: u64,

    pub phase: Phase,
    /// On its cards or parked.
    pub held: u64,
    pub worked: Duration,
    pub parkings: u32,
    pub refusals: u32,
    pub is_evicted: bool,
    /// For how long it has been waiting for memory, and the longest that it has.
    pub waited: Duration,
    pub longest_wait: Duration,
    pub asked_for: Duration,
    pub needs: u64,
    pub idle: Duration,
    pub answered: u64,
    pub refusal: Option<Obstacle>,
    pub wake_requests: u64,
}

impl Pod {
    pub fn new(size_gib: u64) -> Self {
        Self {
            cards: vec![0],
            limit: size_gib * GIB,
            size: size_gib * GIB,
            ..Self::default()
        }
    }

    pub fn is_done(&self) -> bool {
        self.is_evicted || (self.held == self.size && self.work_left.is_zero())
    }

    fn on_card(&self) -> u64 {
        match self.phase {
            Phase::Parked | Phase::Waking(_) => 0,
            _ => self.held,
        }
    }

    /// As measured on an H100: 8 GiB leave in 3.4 s, and come back in 1.4 s.
    fn copy_time(&self, ms_per_gib: u64) -> Duration {
        Duration::from_millis(200 + ms_per_gib * self.held / GIB)
    }

    fn step(&mut self, grant: &Grant, now: Duration) {
        if self.is_stopped || self.is_evicted {
            return;
        }
        let parts = &grant.cards[..self.cards.len()];
        let granted = parts.iter().map(|it| it.granted).min().unwrap();
        let reachable = parts
            .iter()
            .map(|it| it.reachable.max(it.granted))
            .min()
            .unwrap();
        let is_ordered = grant.order != Order::None && grant.order_number != self.answered;
        self.waited = if self.is_done() {
            Duration::ZERO
        } else {
            self.waited + STEP
        };
        self.longest_wait = self.longest_wait.max(self.waited);
        if grant.shrink_number > 0 {
            self.size -= std::mem::take(&mut self.cached);
        }
        match self.phase {
            Phase::Awake if is_ordered => self.obey(grant, now),
            Phase::Awake => self.run(granted, reachable, Duration::from_millis(grant.wait_ms)),
            Phase::Parking(until) if now >= until => {
                (self.phase, self.answered, self.refusal) =
                    (Phase::Parked, grant.order_number, None);
                self.parkings += 1;
                // A busy program is at the gate before the agent has seen it leave the card.
                self.step(grant, now);
            }
            Phase::Waking(number) if grant.wake_number >= number && granted >= self.held => {
                self.phase = Phase::Restoring(now + self.copy_time(150));
            }
            Phase::Waking(number) if grant.wake_number < number => {}
            Phase::Parked | Phase::Waking(_) if !self.is_done() => {
                self.wake_requests += 1;
                (self.phase, self.idle) = (Phase::Waking(self.wake_requests), Duration::ZERO);
            }
            Phase::Restoring(until) if now >= until => self.phase = Phase::Awake,
            _ => {}
        }
    }

    fn obey(&mut self, grant: &Grant, now: Duration) {
        let has_work = grant.order == Order::ParkIfIdle && !self.is_done();
        let is_busy = has_work || (self.waits_in_driver && self.needs != 0);
        self.refusal = self.obstacle.or(is_busy.then_some(Obstacle::Busy));
        match self.refusal {
            Some(_) => self.answered = grant.order_number,
            None => self.phase = Phase::Parking(now + self.copy_time(400)),
        }
    }

    fn run(&mut self, granted: u64, reachable: u64, patience: Duration) {
        self.idle = if self.is_done() {
            self.idle + STEP
        } else {
            Duration::ZERO
        };
        let next = self.size.min(self.held + GIB);
        if next > self.held && next > granted {
            if next <= reachable && self.asked_for <= patience {
                (self.needs, self.asked_for) = (next, self.asked_for + STEP);
                return;
            }
            self.refusals += 1;
            self.size = self.held;
        } else if next != self.held {
            self.held = next;
        } else {
            self.worked += self.work_left.min(STEP);
            self.work_left = self.work_left.saturating_sub(STEP);
        }
        (self.needs, self.asked_for, self.waited) = (0, Duration::ZERO, Duration::ZERO);
    }

    fn demand(&self, order_number: u64) -> Demand {
        let is_restoring = matches!(self.phase, Phase::Restoring(_));
        let is_away = matches!(self.phase, Phase::Parked | Phase::Waking(_));
        let returning = if self.phase == Phase::Parked {
            0
        } else {
            self.held
        };
        let card = CardDemand {
            held: self.on_card(),
            restoring: if is_restoring { self.held } else { 0 },
            needed: self.needs.max(returning),
            parked: self.held - self.on_card(),
        };
        let takes_orders = !is_away && !self.is_evicted;
        let has_answered = self.answered == order_number;
        Demand {
            cards: [card; _],
            idle_ms: takes_orders.then(|| self.idle.as_millis().try_into().unwrap()),
            is_parked: is_away || is_restoring,
            wake_number: matches!(self.phase, Phase::Waking(_)).then_some(self.wake_requests),
            is_restoring,
            waits_in_driver: self.waits_in_driver && self.needs != 0,
            has_shrinker: self.cached > 0,
            obstacle: self.obstacle,
            is_obeying: takes_orders && !has_answered,
            refusal: self.refusal.filter(|_| takes_orders && has_answered),
        }
    }
}

#[derive(Clone, Default)]
pub struct SimulatedCard {
    pub capacity: u64,
    /// What pods with no limit have been admitted for. They use all of it.
    pub fixed: u64,
    /// A booking that waits, and since when.
    pub awaited: Option<(u64, Duration)>,
    /// What a process that has left its ledger still holds.
    pub unexplained: u64,
}

pub struct Node {
    pub planner: Planner,
    pub cards: Vec<SimulatedCard>,
    pub pods: Vec<Pod>,
    pub pools: Vec<Pool>,
    pub now: Duration,
    pub is_agent_away: bool,
    started: Instant,
}

impl Node {
    pub fn new(capacities_gib: &[u64], pods: Vec<Pod>) -> Self {
        let card = |gib: &u64| SimulatedCard {
            capacity: gib * GIB,
            ..SimulatedCard::default()
        };
        let new_pool = |pod: &Pod| {
            let mut grant = Grant {
                wait_ms: 60_000,
                ..Grant::default()
            };
            grant
                .cards
                .iter_mut()
                .for_each(|card| card.reachable = pod.limit);
            Pool::new(grant)
        };
        Self {
            planner: Planner {
                turn: TURN,
                may_evict: true,
            },
            cards: capacities_gib.iter().map(card).collect(),
            pools: pods.iter().map(new_pool).collect(),
            pods,
            now: Duration::ZERO,
            is_agent_away: false,
            started: Instant::now(),
        }
    }

    pub fn book(&mut self, card: usize, bytes: u64) {
        self.cards[card].awaited = Some((bytes, self.now));
    }

    /// The next agent has only the grant files.
    pub fn restart_agent(&mut self) {
        self.pools = self
            .pools
            .iter()
            .map(|pool| Pool::new(pool.grant))
            .collect();
    }

    pub fn run_for(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        self.run_until(|node| node.now >= end);
    }

    /// Gives the time that it took.
    pub fn run_until(&mut self, is_reached: impl Fn(&Self) -> bool) -> Duration {
        let began = self.now;
        while !is_reached(self) {
            assert!(
                self.now - began < Duration::from_secs(3600),
                "stuck: {:#?}",
                self.pods
            );
            self.step();
        }
        self.now - began
    }

    pub fn all_done(&self) -> bool {
        self.pods.iter().all(Pod::is_done)
    }

    /// What is booked of a card, apart from a booking that waits.
    pub fn booked(&self, card: usize) -> u64 {
        self.cards[card].fixed + self.sum_on(card, |pod| pod.share)
    }

    pub fn step(&mut self) {
        self.now += STEP;
        if !self.is_agent_away {
            self.plan();
        }
        for (pod, pool) in self.pods.iter_mut().zip(&self.pools) {
            pod.step(&pool.grant, self.now);
        }
        for (number, card) in self.cards.iter().enumerate() {
            let used = card.fixed + card.unexplained + self.sum_on(number, Pod::on_card);
            assert!(used <= card.capacity, "a program has met a full card");
            let bursts: i64 = self.pools.iter().map(|pool| pool.burst_on(number)).sum();
            let promised = self.booked(number) + bursts.cast_unsigned();
            assert!(promised <= card.capacity, "a burst is on booked memory");
        }
    }

    fn sum_on(&self, card: usize, figure: impl Fn(&Pod) -> u64) -> u64 {
        self.pods
            .iter()
            .filter(|pod| pod.cards.contains(&card))
            .map(figure)
            .sum()
    }

    fn plan(&mut self) {
        for (pod, pool) in self.pods.iter().zip(&mut self.pools) {
            let part = |card: &usize| Part {
                card: *card,
                share: pod.share,
                booked: pod.share,
                limit: pod.limit,
            };
            pool.parts = pod.cards.iter().map(part).collect();
            (pool.priority, pool.park_after, pool.is_leaving) =
                (pod.priority, pod.park_after, pod.is_evicted);
            pool.demand = Some(pod.demand(pool.grant.order_number));
        }
        let seen = |(number, card): (usize, &SimulatedCard)| Card {
            capacity: card.capacity,
            usable: card.capacity,
            booked: self.booked(number) + card.awaited.map_or(0, |(bytes, _)| bytes),
            awaited_since: card.awaited.map(|(_, since)| self.started + since),
            outside: 0,
            measurement: Some(Measurement {
                unexplained: card.unexplained,
                free: card.capacity
                    - card.fixed
                    - card.unexplained
                    - self.sum_on(number, Pod::on_card),
            }),
        };
        let mut cards: Vec<_> = self.cards.iter().enumerate().map(seen).collect();
        let pods = &self.pods;
        let mut host_check = |place: usize| match pods[place].lacks_host_memory {
            true => Err("no room".into()),
            false => Ok(()),
        };
        let outcome = self.planner.plan(
            &mut cards,
            &mut self.pools,
            &mut host_check,
            self.started + self.now,
        );
        for number in outcome.cleared {
            let card = &mut self.cards[number];
            card.fixed += card.awaited.take().unwrap().0;
        }
        for place in outcome.evictions {
            let pod = &mut self.pods[place];
            (pod.is_evicted, pod.phase, pod.held, pod.needs) = (true, Phase::Awake, 0, 0);
        }
    }
}
