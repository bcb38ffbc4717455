//! One round of decisions: bookings first, then the pools that wait, in the order of their queue.

use std::time::{Duration, Instant};

use super::{
    card::{Card, MARGIN},
    pool::{Ending, Pool},
    room::{self, Claimant, HostCheck, SPARE},
};

/// A grant grows by half of itself at a time, and by no less than this, so that few allocations wait.
const LEAST_STEP: u64 = 1 << 30;
/// An allocation waits for this long, and for a turn and [`SWAP_TIME`] for each pool on its card.
const LEAST_WAIT: Duration = Duration::from_secs(60);
const SWAP_TIME: Duration = Duration::from_secs(10);
/// On a card with no burst, how long a booking waits for memory that no ledger accounts for. The audit
/// has by then evicted a pod that holds it. Nobody else's use has ever held a booking up.
const UNEXPLAINED_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Planner {
    /// The least time for which a busy pool keeps its memory while others wait.
    pub turn: Duration,
    pub may_evict: bool,
}

/// What the caller must do besides writing the grants. Cards and pools are named by their places.
#[derive(Debug, Default)]
pub struct Outcome {
    /// The cards that have room for all of their bookings.
    pub cleared: Vec<usize>,
    pub evictions: Vec<usize>,
    /// The pools that have just been parked.
    pub parked: Vec<usize>,
    /// The pools that have just failed to.
    pub failed: Vec<usize>,
}

impl Planner {
    /// Changes the pools' grants. Each must be written before its pool's demand is read again.
    pub fn plan(
        &self,
        cards: &mut [Card],
        pools: &mut [Pool],
        host_check: &mut HostCheck<'_>,
        now: Instant,
    ) -> Outcome {
        let mut outcome = Outcome::default();
        for (place, pool) in pools.iter_mut().enumerate() {
            match pool.settle(self.turn, now) {
                Some(Ending::Parked) => outcome.parked.push(place),
                Some(Ending::Failed) => outcome.failed.push(place),
                Some(Ending::Missed) | None => {}
            }
            tend_if_idle(pool, place, host_check, now);
        }
        for (number, card) in cards.iter().enumerate() {
            if let Some(since) = card.awaited_since {
                let most = card.beside_bookings();
                room::make_room(pools, number, most, Claimant::Booking, host_check, now);
                if has_room_for_bookings(card, bursts(pools, number), now - since) {
                    outcome.cleared.push(number);
                } else if self.may_evict {
                    for place in room::choose_evictions(pools, number, most, now) {
                        pools[place].is_leaving = true;
                        outcome.evictions.push(place);
                    }
                }
            }
        }
        self.tell_prospects(cards, pools, now);
        serve_queue(cards, pools, host_check, now);
        outcome
    }

    /// Tells each pool how much it could get, and how long to wait for that.
    fn tell_prospects(&self, cards: &[Card], pools: &mut [Pool], now: Instant) {
        let stuck: Vec<_> = (0..cards.len())
            .map(|card| sum_of_bursts(pools, card, |pool| pool.is_stuck(now)))
            .collect();
        let crowds: Vec<_> = (0..cards.len())
            .map(|card| {
                pools
                    .iter()
                    .filter(|it| it.index_of(card).is_some())
                    .count()
            })
            .collect();
        for pool in pools.iter_mut() {
            let mut crowd = 0;
            for (index, part) in pool.parts.clone().iter().enumerate() {
                let own = pool.lasting_burst_on(part.card) * i64::from(pool.is_stuck(now));
                let room = cards[part.card].for_bursts() - (stuck[part.card] - own);
                pool.grant.cards[index].reachable = part.booked + room.max(0).cast_unsigned();
                crowd = crowd.max(crowds[part.card]);
            }
            let wait = LEAST_WAIT + (self.turn + SWAP_TIME) * crowd.try_into().unwrap_or(0);
            pool.grant.wait_ms = wait.as_secs() * 1000;
        }
    }
}

/// An idle pool gives back what it does not use, and is parked once it has been idle for long enough.
fn tend_if_idle(pool: &mut Pool, place: usize, host_check: &mut HostCheck<'_>, now: Instant) {
    let Some(idle_for) = pool.idle_for(now).filter(|_| !pool.is_under_order()) else {
        return;
    };
    for index in 0..pool.parts.len() {
        pool.trim(index, true, SPARE);
    }
    let is_awake = pool.demand.is_some_and(|demand| demand.idle_ms.is_some());
    let is_due = pool.park_after.is_some_and(|time| idle_for >= time);
    if is_awake && is_due && pool.can_be_ordered(now) {
        room::park(pool, place, host_check, now);
    }
}

fn has_room_for_bookings(card: &Card, bursts: i64, waited: Duration) -> bool {
    card.proven(0).is_some_and(|room| bursts <= room)
        || (bursts == 0 && waited >= UNEXPLAINED_TIMEOUT)
}

fn bursts(pools: &[Pool], card: usize) -> i64 {
    pools.iter().map(|pool| pool.burst_on(card)).sum()
}

fn sum_of_bursts(pools: &[Pool], card: usize, counts: impl Fn(&Pool) -> bool) -> i64 {
    let counted = pools.iter().filter(|pool| counts(pool));
    counted.map(|pool| pool.lasting_burst_on(card)).sum()
}

/// The grants that would end a pool's wait. A request that is out of reach is left to fail, but a parked
/// process must wake in order to learn that.
fn wanted_by(pool: &Pool) -> Vec<u64> {
    let wanted_on = |index: usize| {
        let reachable = pool.grant.cards[index].reachable.max(pool.granted(index));
        match pool.needed(index) {
            needed if needed <= reachable => needed,
            needed if pool.asks_to_wake() => needed.min(pool.held(index) + pool.parked(index)),
            _ => pool.held(index),
        }
    };
    (0..pool.parts.len()).map(wanted_on).collect()
}

/// Whether a pool could have those grants if all others were parked, but for those that `must_stay`.
fn is_within_reach(
    cards: &[Card],
    pools: &[Pool],
    place: usize,
    must_stay: impl Fn(&Pool) -> bool,
) -> bool {
    let pool = &pools[place];
    let mut parts = pool.parts.iter().zip(wanted_by(pool)).enumerate();
    parts.all(|(index, (part, wanted))| {
        let others = |other: &Pool| !std::ptr::eq(other, pool) && must_stay(other);
        let room = cards[part.card].for_bursts() - sum_of_bursts(pools, part.card, others);
        wanted <= pool.granted(index) || pool.beyond_booking(index, wanted) <= room.max(0)
    })
}

fn serve_queue(
    cards: &mut [Card],
    pools: &mut [Pool],
    host_check: &mut HostCheck<'_>,
    now: Instant,
) {
    let mut queue: Vec<_> = (0..pools.len())
        .filter(|it| pools[*it].is_waiting())
        .collect();
    queue.sort_by_key(|place| room::queue_key(pools, *place));
    for place in 0..pools.len() {
        pools[place].history.has_no_room = pools[place].asks_to_wake()
            && !is_within_reach(cards, pools, place, |other| other.failure().is_some());
    }
    break_deadlock(cards, pools, &queue, now);

    // What those ahead in the queue wait for, which is not for those behind them.
    let mut claimed = vec![0; cards.len()];
    for place in queue.iter().copied() {
        let in_driver = pools[place].waits_in_driver();
        let must_stay =
            |other: &Pool| other.is_stuck(now) || (in_driver && other.waits_in_driver());
        if pools[place].is_under_order() || !is_within_reach(cards, pools, place, must_stay) {
            continue;
        }
        let wanted = wanted_by(&pools[place]);
        if let Some(spare) = spare_after(cards, pools, place, &wanted, &claimed) {
            serve(
                cards,
                &mut pools[place],
                &wanted,
                &spare,
                queue.len() == 1,
                now,
            );
            continue;
        }
        for (index, part) in pools[place].parts.clone().iter().enumerate() {
            let pool = &pools[place];
            let more = pool.beyond_booking(index, wanted[index]) - pool.lasting_burst_on(part.card);
            if more > 0 {
                claimed[part.card] += more;
                let most = cards[part.card].for_bursts() - claimed[part.card];
                room::make_room(
                    pools,
                    part.card,
                    most,
                    Claimant::Pool(place),
                    host_check,
                    now,
                );
            }
        }
    }
}

/// Pools that wait in the driver can be in each other's way. If none can be served, the last gives up.
fn break_deadlock(cards: &[Card], pools: &mut [Pool], queue: &[usize], now: Instant) {
    for card in 0..cards.len() {
        let is_here = |pool: &Pool| pool.waits_in_driver() && pool.index_of(card).is_some();
        let waiters: Vec<_> = queue.iter().filter(|it| is_here(&pools[**it])).collect();
        let must_stay = |other: &Pool| other.is_stuck(now) || other.waits_in_driver();
        let can_be_served = |place: &&usize| is_within_reach(cards, pools, **place, must_stay);
        let holds_burst = |place: &&&usize| pools[***place].lasting_burst_on(card) > 0;
        if !waiters.iter().any(can_be_served)
            && let Some(last) = waiters.iter().rfind(holds_burst)
            && let Some(index) = pools[**last].index_of(card)
        {
            pools[**last].grant.cards[index].reachable = 0;
        }
    }
}

/// What each of a pool's cards would have left after these grants, if all have room for them now.
fn spare_after(
    cards: &[Card],
    pools: &[Pool],
    place: usize,
    wanted: &[u64],
    claimed: &[i64],
) -> Option<Vec<u64>> {
    let pool = &pools[place];
    let spare_on = |(index, wanted): (usize, &u64)| {
        let number = pool.parts[index].card;
        let card = &cards[number];
        let taken = bursts(pools, number);
        let more = (pool.beyond_booking(index, *wanted) - pool.burst_on(number)).max(0);
        let room = card.for_bursts().min(card.proven(MARGIN)?);
        let spare = room - taken - claimed[number] - more;
        // A pool that has its grant already waits for no other, as long as its memory is really free.
        let returning = wanted.saturating_sub(pool.held(index));
        let is_free = taken <= card.proven(0)? || returning + MARGIN <= card.measurement?.free;
        let has_grant = *wanted <= pool.granted(index);
        (spare >= 0 || returning == 0 || (has_grant && is_free))
            .then(|| spare.max(0).cast_unsigned())
    };
    wanted.iter().enumerate().map(spare_on).collect()
}

fn serve(
    cards: &mut [Card],
    pool: &mut Pool,
    wanted: &[u64],
    spare: &[u64],
    is_alone: bool,
    now: Instant,
) {
    let is_waking = pool.asks_to_wake();
    let mut is_served = is_waking;
    for (index, part) in pool.parts.clone().iter().enumerate() {
        let wanted = wanted[index];
        if let Some(measurement) = &mut cards[part.card].measurement {
            let returning = wanted.saturating_sub(pool.held(index));
            measurement.free = measurement.free.saturating_sub(returning);
        }
        if wanted > pool.granted(index) && wanted > pool.held(index) {
            let step = if is_alone && !is_waking {
                LEAST_STEP.max(wanted / 2)
            } else {
                SPARE
            };
            let step = step
                .min(spare[index])
                .min(part.limit.saturating_sub(wanted));
            pool.raise(index, wanted + step);
            is_served = true;
        }
    }
    if let Some(number) = pool.demand.and_then(|demand| demand.wake_number) {
        pool.grant.wake_number = number;
    }
    if is_served {
        pool.history.served_at = Some(now);
        pool.history.turn_used.get_or_insert_default();
    }
}
