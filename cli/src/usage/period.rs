//! The period that is reported on, and how people write its ends.

use anyhow::{Result, bail, ensure};
use k8s_openapi::jiff::{Timestamp, civil::DateTime, tz::Offset};

/// Seconds since 1970.
pub type Time = i64;

const DAY: Time = 24 * 60 * 60;
const MAX_DAYS: Time = 400;
const EXAMPLES: &str =
    "write a date such as 2027-01-31, a time such as 2027-01-31T09:00Z, or a time ago such as 7d";

/// It includes `since`, and ends just before `until`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Period {
    pub since: Time,
    pub until: Time,
}

impl Period {
    /// An end that is in the future is taken to be `now`.
    pub fn parse(since: &str, until: &str, now: Time) -> Result<Self> {
        let since = parse_time("--since", since, now)?;
        let until = parse_time("--until", until, now)?.min(now);
        ensure!(
            since < until,
            "the period is empty, because it starts at {} and ends at {}; a date means the start of that day",
            format_time(since),
            format_time(until)
        );
        ensure!(
            until - since <= MAX_DAYS * DAY,
            "the period is longer than {MAX_DAYS} days; report on it in parts"
        );
        Ok(Self { since, until })
    }

    pub fn seconds(self) -> Time {
        self.until - self.since
    }

    /// Divides it at these times, and into parts of at most a day, so that no query reads too much.
    pub fn split(self, times: impl IntoIterator<Item = Time>) -> Vec<Self> {
        let days = (0..self.seconds() / DAY + 1).map(|day| self.since + day * DAY);
        let mut ends: Vec<_> = days.chain(times).chain([self.until]).collect();
        ends.retain(|time| (self.since..=self.until).contains(time));
        ends.sort_unstable();
        ends.dedup();
        let pairs = ends.windows(2);
        pairs
            .map(|pair| Self {
                since: pair[0],
                until: pair[1],
            })
            .collect()
    }
}

pub fn format_time(time: Time) -> String {
    Timestamp::from_second(time).map_or_else(|_| time.to_string(), |time| time.to_string())
}

/// A date or a time with no zone is in UTC.
fn parse_time(flag: &str, text: &str, now: Time) -> Result<Time> {
    let text = text.trim();
    if text.eq_ignore_ascii_case("now") {
        return Ok(now);
    }
    if !text.chars().all(|character| character.is_ascii_digit()) {
        if let Ok(time) = text.parse::<Timestamp>() {
            return Ok(time.as_second());
        }
        for spelling in [text.to_owned(), format!("{text}-01")] {
            if let Ok(civil) = spelling.parse::<DateTime>() {
                return Ok(Offset::UTC.to_timestamp(civil)?.as_second());
            }
        }
        let length = text.trim_start_matches("now").trim_start_matches('-');
        if let Ok(ago) = humantime::parse_duration(length.trim_end_matches("ago").trim()) {
            return Ok(now.saturating_sub_unsigned(ago.as_secs()).max(0));
        }
    }
    bail!("{flag}: {text:?} is not a time; {EXAMPLES}")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// 2027-01-02T00:00:00Z.
    const NOW: Time = 1_798_848_000;

    #[test]
    fn times_are_read_as_people_write_them() {
        for text in [
            "2027-01-01",
            " 2027-01 ",
            "2027-01-01T00:00",
            "2027-01-01 00:00:00",
            "2027-01-01T01:00:00+01:00",
            "2027-01-01T00:00Z",
            "1d",
            "24h",
            "now-24h",
            "1 day ago",
        ] {
            assert_eq!(parse_time("", text, NOW).unwrap(), NOW - DAY, "{text}");
        }
        for text in [
            "",
            "30",
            "20270101",
            "01/02/2027",
            "2027-02-30",
            "yesterday",
        ] {
            let error = parse_time("--since", text, NOW).unwrap_err().to_string();
            assert!(
                error.starts_with("--since: ") && error.ends_with(EXAMPLES),
                "{error}"
            );
        }
    }

    #[test]
    fn a_period_is_neither_empty_nor_endless() {
        for (since, until, error) in [
            ("1h", "2h", "is empty"),
            ("2030-01", "2031-01", "is empty"),
            ("2y", "now", "longer"),
        ] {
            assert!(
                Period::parse(since, until, NOW)
                    .unwrap_err()
                    .to_string()
                    .contains(error)
            );
        }
    }

    #[test]
    fn parts_follow_each_other_and_are_at_most_a_day() {
        let parts = Period {
            since: 10,
            until: 10 + 2 * DAY,
        }
        .split([5, 10, 99]);
        let ends: Vec<_> = parts.iter().map(|part| (part.since, part.until)).collect();
        assert_eq!(ends, [(10, 99), (99, 10 + DAY), (10 + DAY, 10 + 2 * DAY)]);
    }
}
