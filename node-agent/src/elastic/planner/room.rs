//! Making room on a card: taking back unused grants and idle memory, and choosing the pools to park or evict.

use std::{
    cmp::Reverse,
    time::{Duration, Instant},
};

use tranche_ledger::grant::Order;

use super::pool::{Failure, Pool};

/// What a busy pool keeps of its unused grant while others wait, for the driver's own small requests.
pub const SPARE: u64 = 256 << 20;
/// A pool that has waited in the driver for this long has missed its chance to be parked for a booking.
const IN_DRIVER_TIMEOUT: Duration = Duration::from_secs(30);

/// Says whether the host has room for the copy of the pool at this place in the list, and if not, why.
pub type HostCheck<'a> = dyn FnMut(usize) -> Result<(), String> + 'a;

/// What the room is for.
#[derive(Clone, Copy)]
pub enum Claimant {
    Booking,
    /// The pool at this place in the list.
    Pool(usize),
}

/// The bursts that will still be on a card once every order has been obeyed.
pub fn lasting_bursts(pools: &[Pool], card: usize) -> i64 {
    pools.iter().map(|pool| pool.lasting_burst_on(card)).sum()
}

/// Brings a card's bursts down to `most`. For a pool, it parks nobody unless that would be enough.
pub fn make_room(
    pools: &mut [Pool],
    card: usize,
    most: i64,
    claimant: Claimant,
    host_check: &mut HostCheck<'_>,
    now: Instant,
) {
    if lasting_bursts(pools, card) <= most {
        return;
    }
    let is_for_booking = matches!(claimant, Claimant::Booking);
    for pool in pools.iter_mut().filter(|pool| !pool.is_under_order()) {
        if let Some(index) = pool.index_of(card) {
            let keeps_spare = !is_for_booking && pool.idle_for(now).is_none();
            pool.trim(index, !is_for_booking, if keeps_spare { SPARE } else { 0 });
        }
    }

    let excess = lasting_bursts(pools, card) - most;
    let mut is_shrinking = false;
    for pool in pools
        .iter_mut()
        .filter(|pool| excess > 0 && pool.lasting_burst_on(card) > 0)
    {
        pool.ask_to_shrink(now);
        is_shrinking |= pool.is_shrinking(now);
    }
    if is_shrinking {
        return;
    }

    let mut candidates: Vec<_> = (0..pools.len())
        .filter(|place| may_be_parked(pools, *place, card, claimant, now))
        .collect();
    // The idle come first, the longest idle of them first. Of equals, the one that has had the card longest.
    candidates.sort_by_key(|place| {
        let pool = &pools[*place];
        let idle_for = Reverse(pool.idle_for(now));
        (
            idle_for,
            pool.priority,
            Reverse(pool.is_waiting()),
            Reverse(pool.history.turn_used),
        )
    });
    let (chosen, is_enough) = choose(pools, &candidates, card, excess);
    if !is_enough && !is_for_booking {
        return;
    }
    for place in chosen {
        park(&mut pools[place], place, host_check, now);
    }
}

/// Orders a pool to park, unless its copy would not fit in host memory.
pub fn park(pool: &mut Pool, place: usize, host_check: &mut HostCheck<'_>, now: Instant) {
    match host_check(place) {
        Ok(()) if pool.idle_for(now).is_some() => pool.order(Order::ParkIfIdle, now),
        Ok(()) => pool.order(Order::Park, now),
        Err(why) => pool.fail(Failure::NoHostMemory(why), now),
    }
}

/// The pools to evict for a booking, because parking all the others would leave more than `most`.
pub fn choose_evictions(pools: &[Pool], card: usize, most: i64, now: Instant) -> Vec<usize> {
    let is_in_the_way = |pool: &Pool| {
        let in_driver = pool.history.in_driver_since;
        let is_late = in_driver.is_some_and(|since| now - since >= IN_DRIVER_TIMEOUT);
        pool.lasting_burst_on(card) > 0
            && (pool.is_stuck(now) || is_late)
            && !pool.is_shrinking(now)
    };
    let mut stuck: Vec<_> = (0..pools.len())
        .filter(|it| is_in_the_way(&pools[*it]))
        .collect();
    let burst = |place: &usize| pools[*place].lasting_burst_on(card);
    stuck.sort_by_key(|place| (pools[*place].priority, Reverse(burst(place))));
    choose(
        pools,
        &stuck,
        card,
        stuck.iter().map(burst).sum::<i64>() - most,
    )
    .0
}

fn may_be_parked(pools: &[Pool], place: usize, card: usize, by: Claimant, now: Instant) -> bool {
    let pool = &pools[place];
    let holds_burst = pool.index_of(card).is_some_and(|index| {
        pool.beyond_booking(index, pool.held(index).max(pool.needed(index))) > 0
    });
    if !holds_burst || pool.lasting_burst_on(card) == 0 || !pool.can_be_ordered(now) {
        return false;
    }
    match by {
        Claimant::Booking => true,
        Claimant::Pool(claimant) if claimant == place => false,
        // One that waits does no work meanwhile, so it yields to those that are ahead of it.
        Claimant::Pool(claimant) if pool.is_waiting() => {
            queue_key(pools, claimant) < queue_key(pools, place)
        }
        Claimant::Pool(_) => !pool.is_in_turn(),
    }
}

/// Those that wait in the driver come first, since they cannot be parked until they are served.
pub fn queue_key(pools: &[Pool], place: usize) -> (bool, Option<Instant>, usize) {
    let pool = &pools[place];
    (!pool.waits_in_driver(), pool.history.place, place)
}

/// The first candidates whose bursts sum to `excess`, less any that the later ones make needless. It
/// also says whether they do.
fn choose(pools: &[Pool], candidates: &[usize], card: usize, excess: i64) -> (Vec<usize>, bool) {
    let burst = |place: usize| pools[place].lasting_burst_on(card);
    let mut chosen = Vec::new();
    let mut surplus = -excess;
    for place in candidates {
        if surplus < 0 {
            chosen.push(*place);
            surplus += burst(*place);
        }
    }
    for position in (0..chosen.len()).rev() {
        if burst(chosen[position]) <= surplus {
            surplus -= burst(chosen.remove(position));
        }
    }
    (chosen, surplus >= 0)
}
