//! How much of each card is in use beyond every pod's booking and grants. The operator places no pod on that.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use tranche_core::Bytes;

use crate::monitor::{GRANULARITY, Sample};

/// The figure is the least of this many samples, which are not each taken at one instant.
const WINDOW: usize = 3;
/// How long a figure is kept after it falls.
const HOLD_TIME: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct UnbookedUse {
    /// By the card's UUID.
    cards: BTreeMap<String, CardHistory>,
}

struct CardHistory {
    recent: VecDeque<Bytes>,
    reported: Bytes,
    /// When a sample last bore that out.
    confirmed_at: Instant,
}

impl UnbookedUse {
    /// Takes in a sample, and returns each card's figure.
    pub fn observe(&mut self, sample: &Sample, now: Instant) -> BTreeMap<String, Bytes> {
        for (uuid, used) in &sample.used {
            let history = self.cards.entry(uuid.clone()).or_insert(CardHistory {
                recent: VecDeque::new(),
                reported: Bytes::ZERO,
                confirmed_at: now,
            });
            history.observe(*used - used_within_bookings(sample, uuid), now);
        }
        self.cards
            .iter()
            .map(|(uuid, history)| (uuid.clone(), history.reported))
            .collect()
    }
}

impl CardHistory {
    fn observe(&mut self, unbooked: Bytes, now: Instant) {
        self.recent.push_front(unbooked);
        self.recent.truncate(WINDOW);
        let steady = match self.recent.iter().min() {
            Some(least) if *least >= GRANULARITY => Bytes(least.0.next_multiple_of(GRANULARITY.0)),
            _ => Bytes::ZERO,
        };
        if steady >= self.reported || now - self.confirmed_at >= HOLD_TIME {
            self.reported = steady;
            self.confirmed_at = now;
        }
    }
}

/// A ledger also knows of what NVML gives to no process: exported and managed memory.
fn used_within_bookings(sample: &Sample, card: &str) -> Bytes {
    sample
        .pods
        .values()
        .filter(|pod| pod.is_live)
        .filter_map(|pod| pod.cards.get(card))
        .map(|memory| memory.held.max(memory.counted).min(memory.allowed()))
        .sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::evaluator::tests::sample;

    #[test]
    fn what_a_deleted_pod_still_holds_is_unbooked() {
        let mut sample = sample(2048, &[(2048, 2048)]);
        sample.pods.get_mut("0").unwrap().is_live = false;
        assert_eq!(
            UnbookedUse::default().observe(&sample, Instant::now())["card"],
            Bytes::gib(2)
        );
    }

    #[test]
    fn unbooked_use_is_what_no_booking_explains() {
        let unbooked = |used, pods: &[_]| {
            UnbookedUse::default().observe(&sample(used, pods), Instant::now())["card"].whole_mib()
        };
        assert_eq!(unbooked(5, &[]), 0);
        assert_eq!(unbooked(4096, &[(518, 4096)]), 0);
        assert_eq!(unbooked(3000, &[(2000, 2000)]), 1024);
        assert_eq!(unbooked(6144, &[(6144, u64::MAX >> 20)]), 2048);
    }
}
