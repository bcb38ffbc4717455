//! Estimating each pod's part of a card's time.
//!
//! NVML knows how much of the time a card works. For its figures by process, it only looks five times a
//! second at which context has the card. That is fair in the long run, and noisy over a few seconds.

use std::collections::BTreeMap;

/// Each reading moves a mean this far towards itself. The mean then rests on about 150 of those looks.
const SMOOTHING: f64 = 0.125;
/// The `GpuNode` shows percentages in steps of this.
const STEP: u8 = 5;

/// A part of a card's time, from 0 to 1.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Part {
    /// At the last reading.
    pub now: f64,
    /// The mean of the last few.
    pub recent: f64,
    /// That in whole steps. It changes only by more than noise, because each change is a write.
    pub percent: u8,
}

impl Part {
    fn followed_by(self, now: f64) -> Self {
        let mean = self.recent + SMOOTHING * (now - self.recent);
        let recent = if mean < 0.001 { 0.0 } else { mean };
        let distance = |percent: &u8| (f64::from(*percent) - 100.0 * recent).abs();
        let steps = (0..=100).step_by(STEP.into());
        let nearest = steps.min_by(|a, b| distance(a).total_cmp(&distance(b)));
        let has_moved = distance(&self.percent) > f64::from(STEP) || recent == 0.0;
        Self {
            now,
            recent,
            percent: nearest.filter(|_| has_moved).unwrap_or(self.percent),
        }
    }
}

/// What NVML says of a card.
pub struct Reading {
    /// From 0 to 1.
    pub utilization: f64,
    /// What each pod's processes have had, by its UID, in any unit.
    pub pods: BTreeMap<String, f64>,
    /// The same for the processes of no pod with a share.
    pub others: f64,
}

/// One card's time.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CardReport {
    pub utilization: Part,
    /// By the pod's UID.
    pub pods: BTreeMap<String, Part>,
}

impl CardReport {
    pub(super) fn followed_by(&self, reading: Reading) -> Self {
        let total = reading.pods.values().sum::<f64>() + reading.others;
        let with_part = |(uid, had): (String, f64)| {
            let now = if total > 0.0 {
                reading.utilization * had / total
            } else {
                0.0
            };
            let before = self.pods.get(&uid).copied().unwrap_or_default();
            (uid, before.followed_by(now))
        };
        Self {
            utilization: self.utilization.followed_by(reading.utilization),
            pods: reading.pods.into_iter().map(with_part).collect(),
        }
    }
}

/// The cards that have answered, by UUID.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TimeReport(pub BTreeMap<String, CardReport>);

impl TimeReport {
    pub fn of_pod(&self, uid: &str, card: &str) -> Option<Part> {
        self.0.get(card)?.pods.get(uid).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading(utilization: f64) -> Reading {
        Reading {
            utilization,
            pods: [("a".into(), 1.0), ("b".into(), 2.0), ("idle".into(), 0.0)].into(),
            others: 1.0,
        }
    }

    #[test]
    fn the_time_at_work_is_divided_and_noise_changes_no_percentage() {
        let mut report = CardReport::default();
        let mut shown = Vec::new();
        for utilization in [0.75, 0.85].repeat(40) {
            report = report.followed_by(reading(utilization));
            shown.push(
                report
                    .pods
                    .values()
                    .map(|part| part.percent)
                    .collect::<Vec<_>>(),
            );
        }
        let expected = [20, 40, 0];
        assert!(
            shown[79]
                .iter()
                .zip(expected)
                .all(|(shown, expected)| shown.abs_diff(expected) <= STEP)
        );
        // The means rise from zero, and a figure that followed the noise would also fall.
        assert!(shown.is_sorted() && shown[60] == shown[79]);
        assert!((report.pods["b"].now - 0.425).abs() < 1e-9);
        for _ in 0..60 {
            report = report.followed_by(reading(0.0));
        }
        assert_eq!((report.utilization, report.pods["b"]), Default::default());
    }
}
