//! What a card's readings mean over time.

use std::time::{Duration, Instant};

use tranche_api::reasons::WithheldReason;

use crate::{host::driver::HealthReading, inventory::fault::Fault};

/// The XIDs that leave a card unfit until it is reset. A program's own mistakes raise others, such
/// as 13, 31, 43 and 45, which end only that program.
const FATAL_XIDS: [u64; 10] = [48, 62, 64, 74, 79, 95, 119, 120, 140, 143];
/// How long a fatal XID stands, if the driver has never said that the card needs a reset.
const FATAL_XID_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct HealthState {
    /// The fatal XID that stands, and when it was heard of.
    xid: Option<(u64, Instant)>,
    fault: Option<Fault>,
    was_unresponsive: bool,
    needed_reset: bool,
}

impl HealthState {
    /// That of a card whose checkpoint may hold a fatal XID.
    pub fn restore(xid: Option<u64>, now: Instant) -> Self {
        Self {
            xid: xid.map(|xid| (xid, now)),
            ..Self::default()
        }
    }

    pub fn fault(&self) -> Option<&Fault> {
        self.fault.as_ref()
    }

    pub fn fatal_xid(&self) -> Option<u64> {
        self.xid.map(|(xid, _)| xid)
    }

    pub fn is_lost(&self) -> bool {
        self.fault()
            .is_some_and(|fault| fault.reason == WithheldReason::Lost)
    }

    pub fn observe_xid(&mut self, xid: u64, now: Instant) {
        if FATAL_XIDS.contains(&xid) {
            self.xid = Some((xid, now));
        }
    }

    pub fn observe(&mut self, reading: HealthReading, now: Instant) {
        let is_unresponsive = matches!(reading, HealthReading::Unresponsive(_));
        let was_unresponsive = std::mem::replace(&mut self.was_unresponsive, is_unresponsive);
        match reading {
            HealthReading::Unresponsive(error) if was_unresponsive => {
                self.fault = Some(Fault::unresponsive(&error));
            }
            // One missed answer changes nothing.
            HealthReading::Unresponsive(_) => {}
            HealthReading::Mig => self.fault = Some(Fault::mig()),
            HealthReading::NeedsReset(needs_reset) => self.observe_reset(needs_reset, now),
        }
    }

    fn observe_reset(&mut self, needs_reset: Option<bool>, now: Instant) {
        if let Some((_, since)) = self.xid
            && needs_reset == Some(false)
            && (self.needed_reset || now - since >= FATAL_XID_TIMEOUT)
        {
            self.xid = None;
        }
        self.needed_reset = needs_reset == Some(true);
        let description = match self.fatal_xid() {
            Some(xid) => Some(format!("had the fatal error XID {xid}")),
            None if self.needed_reset => Some("needs a reset, according to the driver".into()),
            None => None,
        };
        self.fault = description.map(|text| Fault::new(WithheldReason::Unhealthy, text));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a card is withheld after an XID, and then readings that are 200 s apart.
    fn withheld(xid: u64, readings: &[Option<bool>]) -> bool {
        let mut health = HealthState::default();
        let start = Instant::now();
        health.observe_xid(xid, start);
        for (needs, at) in readings.iter().zip(0..) {
            health.observe(
                HealthReading::NeedsReset(*needs),
                start + Duration::from_secs(200 * at),
            );
        }
        health.fault.is_some()
    }

    #[test]
    fn a_programs_errors_withdraw_nothing() {
        assert!(
            [8, 13, 31, 32, 43, 45, 68, 69, 94, 109]
                .iter()
                .all(|xid| !withheld(*xid, &[None]))
        );
    }

    #[test]
    fn a_fatal_error_stands_until_the_driver_clears_the_card() {
        let needs = Some(true);
        let fine = Some(false);
        assert!(withheld(79, &[None; 9]) && withheld(79, &[needs; 9]) && withheld(31, &[needs]));
        assert!(!withheld(79, &[needs, fine]));
        assert!(withheld(48, &[fine; 2]) && !withheld(48, &[fine; 3]));
    }

    #[test]
    fn one_missed_answer_loses_no_card() {
        let mut health = HealthState::default();
        let mut is_lost = |reading| {
            health.observe(reading, Instant::now());
            health.fault.is_some()
        };
        let unresponsive = || HealthReading::Unresponsive(String::new());
        let readings = [
            unresponsive(),
            HealthReading::NeedsReset(None),
            unresponsive(),
            unresponsive(),
            HealthReading::NeedsReset(None),
        ];
        assert_eq!(
            readings.map(&mut is_lost),
            [false, false, false, true, false]
        );
    }
}
