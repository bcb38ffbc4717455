//! What a card's readings mean over time.

use std::time::{Duration, Instant};

use tranche_api::WithheldCard;

/// The XIDs that leave a card unfit until it is reset. A program's own mistakes raise others, such as
/// 13, 31, 43 and 45, which end only that program.
const FATAL_XIDS: [u64; 10] = [48, 62, 64, 74, 79, 95, 119, 120, 140, 143];
/// How long a fatal XID stands, if the driver has never said that the card needs a reset.
const PROBATION: Duration = Duration::from_secs(300);

/// One look at a card.
pub enum Reading {
    Silent(String),
    Mig,
    /// Whether the driver says that it needs a reset or a reboot. Older drivers cannot say.
    NeedsReset(Option<bool>),
}

/// Why a card is withheld, and what to tell people after "GPU N".
pub type Fault = (&'static str, String);

#[derive(Default)]
pub struct Chart {
    pub xid: Option<(u64, Instant)>,
    pub fault: Option<Fault>,
    was_silent: bool,
    needed_reset: bool,
}

impl Chart {
    pub fn note_xid(&mut self, xid: u64, now: Instant) {
        if FATAL_XIDS.contains(&xid) {
            self.xid = Some((xid, now));
        }
    }

    pub fn note(&mut self, reading: Reading, now: Instant) {
        let is_silent = matches!(reading, Reading::Silent(_));
        let was_silent = std::mem::replace(&mut self.was_silent, is_silent);
        self.fault = match reading {
            Reading::Silent(why) if was_silent => {
                Some((WithheldCard::LOST, format!("does not answer ({why})")))
            }
            Reading::Silent(_) => return,
            Reading::Mig => Some((WithheldCard::MIG, "is in MIG mode".into())),
            Reading::NeedsReset(needs) => {
                let is_served =
                    |(_, then): &mut (_, Instant)| self.needed_reset || now - *then >= PROBATION;
                self.xid
                    .take_if(|xid| needs == Some(false) && is_served(xid));
                self.needed_reset = needs == Some(true);
                match self.xid {
                    Some((xid, _)) => Some(format!("had the fatal error XID {xid}")),
                    None => self
                        .needed_reset
                        .then(|| "needs a reset, the driver says".into()),
                }
                .map(|what| (WithheldCard::UNHEALTHY, what))
            }
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a card is withheld after an XID, and then readings that are 200 s apart.
    fn withheld(xid: u64, readings: &[Option<bool>]) -> bool {
        let (mut chart, start) = (Chart::default(), Instant::now());
        chart.note_xid(xid, start);
        for (needs, at) in readings.iter().zip(0..) {
            chart.note(
                Reading::NeedsReset(*needs),
                start + Duration::from_secs(200 * at),
            );
        }
        chart.fault.is_some()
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
        let (needs, fine) = (Some(true), Some(false));
        assert!(withheld(79, &[None; 9]) && withheld(79, &[needs; 9]) && withheld(31, &[needs]));
        assert!(!withheld(79, &[needs, fine]));
        assert!(withheld(48, &[fine; 2]) && !withheld(48, &[fine; 3]));
    }

    #[test]
    fn one_missed_answer_loses_no_card() {
        let mut chart = Chart::default();
        let mut is_lost = |reading| {
            chart.note(reading, Instant::now());
            chart.fault.is_some()
        };
        let silent = || Reading::Silent(String::new());
        let readings = [
            silent(),
            Reading::NeedsReset(None),
            silent(),
            silent(),
            Reading::NeedsReset(None),
        ];
        assert_eq!(
            readings.map(&mut is_lost),
            [false, false, false, true, false]
        );
    }
}
