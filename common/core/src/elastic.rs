//! Elastic pools, which may hold more than their share while their card has room.

use std::time::Duration;

use crate::{share::Share, text::excerpt};

/// How long a pool must have had no GPU work to count as idle.
pub const IDLE_AFTER: Duration = Duration::from_secs(2);
/// How long a CUDA call of an elastic pod can be expected to wait for its turn on a crowded card.
pub const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// What an elastic pool asks for besides its share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Elastic {
    /// The most that it may hold on each card.
    pub limit: Share,
    /// How long it stays on its cards while idle, even if no other pod needs the room.
    pub park_after: Option<Duration>,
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
