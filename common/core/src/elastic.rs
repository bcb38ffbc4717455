//! Elastic pools, which may hold more than their share while their card has room.

use std::{fmt, str::FromStr, time::Duration};

use crate::{bytes::Bytes, share::Share, text::excerpt};

/// How long a pool must have had no GPU work to count as idle.
pub const IDLE_AFTER: Duration = Duration::from_secs(2);

/// What an elastic pool asks for besides its share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Elastic {
    /// The most that it may hold on each card.
    pub limit: Share,
    /// How long it stays on its cards while idle, even if no other pod needs the room.
    pub park_after: Option<Duration>,
}

/// How many times a card's capacity the limits of its pods may add up to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Oversubscription {
    hundredths: u32,
}

impl Oversubscription {
    /// What the limits on a card of this capacity may add up to.
    pub fn of(self, capacity: Bytes) -> Bytes {
        Bytes(capacity.0.saturating_mul(self.hundredths.into()) / 100)
    }
}

impl Default for Oversubscription {
    fn default() -> Self {
        Self { hundredths: 400 }
    }
}

impl FromStr for Oversubscription {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().parse::<f64>() {
            #[allow(
                clippy::cast_possible_truncation,
                clippy::cast_sign_loss,
                reason = "it is in range"
            )]
            Ok(times @ 1.0..=100.0) => Ok(Self {
                hundredths: (times * 100.0).round() as u32,
            }),
            _ => Err("write a number from 1 to 100, such as 4 or 1.5".into()),
        }
    }
}

impl fmt::Display for Oversubscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f64::from(self.hundredths) / 100.0).fmt(f)
    }
}

/// The host memory that a pod asks Kubernetes for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HostMemory {
    /// Its request.
    pub request: Bytes,
    /// Its limit, if it has one.
    pub limit: Option<Bytes>,
}

impl HostMemory {
    /// What the pod takes of its node with this much parked. It is never parked beyond its limit.
    pub fn with_parked(self, parked: Bytes) -> Bytes {
        let most = self.limit.unwrap_or(Bytes::MAX).max(self.request);
        most.min(self.request + parked)
    }
}

/// Reads how long a pool may be idle before it is parked, in whole seconds.
pub fn parse_park_after(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let refuse = |cause: &str| Err(format!("{:?} {cause}", excerpt(text)));
    let least = IDLE_AFTER.as_secs();
    if let Ok(number @ 1..) = text.parse::<u32>() {
        return refuse(&format!("has no unit; write {number}s or {number}m"));
    }
    let mut units = text.split(|c: char| !c.is_alphabetic());
    if units.any(|unit| unit == "M") {
        return refuse("could mean minutes or months; write m for minutes");
    }
    match humantime::parse_duration(&text.to_lowercase()) {
        Ok(time) if time < IDLE_AFTER => refuse(&format!(
            "is too short; write {least}s or more, or leave it out to park the pod only when its \
             memory is needed"
        )),
        Ok(time) => Ok(Duration::from_secs(time.as_secs())),
        Err(_) => refuse("is not a length of time; write one such as 90s, 10m or 1h30m"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_time_agree() {
        for text in ["90m", " 1h30m\n", "1h 30m", "1.5h", "90 minutes", "5400S"] {
            let time = parse_park_after(text);
            assert_eq!(time, Ok(Duration::from_secs(5400)), "{text:?}");
        }
    }

    #[test]
    fn refusals_name_the_cause_and_the_fix() {
        for (text, said) in [
            ("10", "has no unit; write 10s or 10m"),
            ("10M", "minutes or months"),
            ("0", "too short; write 2s"),
            ("500ms", "too short"),
            ("-5m", "such as 90s"),
            ("never", "such as 90s"),
            ("", "such as 90s"),
            ("99999999999999999999h", "such as 90s"),
        ] {
            let message = parse_park_after(text).unwrap_err();
            assert!(message.contains(said), "{message}");
        }
    }
}
