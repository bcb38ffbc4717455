//! A share of GPU memory, and how people write one.

use std::{fmt, str::FromStr};

use crate::{bytes::Bytes, slices::SLICE, text::excerpt};

/// A fraction is kept in billionths, so that no float touches a budget.
const WHOLE: u64 = 1_000_000_000;
/// Digits after the point that count. Later ones are dropped.
const DECIMALS: usize = 15;
/// Larger than any fleet, and small enough that sums of shares cannot overflow.
const LARGEST: Bytes = Bytes(1 << 56);
const EXAMPLES: &str = "write an amount such as 4Gi or 512Mi, or a fraction such as 25%";

/// An amount of memory, or a fraction of some whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Share {
    /// So many bytes.
    Amount(Bytes),
    /// So many billionths.
    Fraction(u64),
}

/// Why some text is not a share, and what to write instead.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} {cause}")]
pub struct BadShare {
    text: String,
    cause: String,
}

impl Share {
    /// No memory, which only an elastic pool can have for its share.
    pub const NONE: Self = Self::Amount(Bytes::ZERO);
    /// All of it.
    pub const WHOLE: Self = Self::Fraction(WHOLE);

    /// The bytes that this share gives of `whole`. Fractions round down to 1 MiB.
    pub fn of(self, whole: Bytes) -> Bytes {
        match self {
            Self::Amount(bytes) => bytes,
            Self::Fraction(billionths) => {
                // In two parts, so that neither overflows.
                let billionths = billionths.min(WHOLE);
                let exact = whole.0 / WHOLE * billionths + whole.0 % WHOLE * billionths / WHOLE;
                Bytes::mib(Bytes(exact).whole_mib())
            }
        }
    }

    /// Whether it is more than another, on any whole.
    pub fn surely_exceeds(self, other: Self) -> bool {
        match (self, other) {
            (Self::Amount(this), Self::Amount(other)) => this > other,
            (Self::Fraction(this), Self::Fraction(other)) => this > other,
            (this, Self::Amount(Bytes::ZERO)) => this != Self::Fraction(0),
            _ => false,
        }
    }

    /// Reads the share of an elastic pool. It may be zero.
    pub fn parse_elastic(text: &str) -> Result<Self, BadShare> {
        match Self::parse_bound(text)? {
            Self::NONE | Self::Fraction(0) => Ok(Self::NONE),
            _ => text.parse(),
        }
    }

    /// Reads a quota or a reserve. Unlike the share of a pod, it may be small or zero.
    pub fn parse_bound(text: &str) -> Result<Self, BadShare> {
        parse(text.trim()).map_err(|cause| BadShare::new(text, cause))
    }
}

/// Reads the share of a pod or a command.
impl FromStr for Share {
    type Err = BadShare;

    fn from_str(text: &str) -> Result<Self, BadShare> {
        let cause = match Self::parse_bound(text)? {
            Self::Amount(Bytes::ZERO) | Self::Fraction(0) => {
                format!("is no memory at all; {EXAMPLES}")
            }
            Self::Amount(bytes) if bytes < SLICE => {
                format!("is below the smallest share; write {SLICE} or more")
            }
            share => return Ok(share),
        };
        Err(BadShare::new(text, cause))
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const PERCENT: u64 = WHOLE / 100;
        match *self {
            Self::Amount(bytes) => bytes.fmt(f),
            Self::Fraction(parts) => {
                let digits = format!("{}.{:07}", parts / PERCENT, parts % PERCENT);
                write!(f, "{}%", digits.trim_end_matches('0').trim_end_matches('.'))
            }
        }
    }
}

impl BadShare {
    fn new(text: &str, cause: String) -> Self {
        Self {
            text: excerpt(text),
            cause,
        }
    }
}

fn parse(text: &str) -> Result<Share, String> {
    if text.is_empty() {
        return Err(format!("is empty; {EXAMPLES}"));
    }
    if text.starts_with(['-', '\u{2212}']) {
        return Err(format!("is negative; {EXAMPLES}"));
    }
    if text.contains(',') {
        return Err(
            "has a comma, which could mean decimals or thousands; write 1.5Gi or 1536Mi".into(),
        );
    }
    if text.len() > 64 {
        return Err(format!("is too long; {EXAMPLES}"));
    }
    let text = text.strip_prefix('+').unwrap_or(text);
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number = &text[..text.len() - unit.len()];
    let (whole, decimals) = number.split_once('.').unwrap_or((number, ""));
    if decimals.contains('.') || whole.len() + decimals.len() == 0 {
        return Err(format!("does not start with a number; {EXAMPLES}"));
    }
    let times = |factor| multiply(whole, decimals, factor);
    match unit.trim_start() {
        "%" => match times(WHOLE / 100) {
            Some(parts @ ..=WHOLE) => Ok(Share::Fraction(parts)),
            _ => Err("is more than the whole; write 100% or less".into()),
        },
        "" => match times(WHOLE) {
            Some(0) => Ok(Share::Amount(Bytes::ZERO)),
            Some(parts @ ..=WHOLE) if !decimals.is_empty() => Ok(Share::Fraction(parts)),
            _ => Err(format!("has no unit; {}", advise_unit(number, times(1)))),
        },
        "m" => Err(format!(
            "means thousandths of a byte to Kubernetes; write {number}Mi"
        )),
        unit => {
            let size = unit_size(unit).ok_or_else(|| format!("has an unknown unit; {EXAMPLES}"))?;
            match times(size).map(Bytes) {
                Some(bytes) if bytes <= LARGEST => Ok(Share::Amount(bytes)),
                _ => Err(format!("is too large; {EXAMPLES}")),
            }
        }
    }
}

/// What a bare number most likely stands for. `value` is its whole part, unless that overflows.
fn advise_unit(number: &str, value: Option<u64>) -> String {
    let number = number.trim_end_matches('.');
    match value.map(Bytes) {
        _ if number == "1" => "write 1Gi for an amount or 100% for all of it".into(),
        Some(Bytes(..=100)) => {
            format!("write {number}Gi for an amount or {number}% for a fraction")
        }
        Some(Bytes(count)) if count < SLICE.whole_mib() => {
            format!("write {number}Gi if you mean gibibytes")
        }
        Some(Bytes(count)) if count <= Bytes::gib(4096).whole_mib() => {
            format!("write {number}Mi if you mean mebibytes, or a fraction such as 25%")
        }
        Some(bytes) if (SLICE..=LARGEST).contains(&bytes) => {
            let amount = bytes.to_string();
            let unit = if amount.ends_with(char::is_alphabetic) {
                ""
            } else {
                "B"
            };
            format!("write {amount}{unit} if you mean bytes")
        }
        _ => EXAMPLES.into(),
    }
}

fn unit_size(unit: &str) -> Option<u64> {
    let unit = unit.to_ascii_lowercase();
    let unit = unit.strip_suffix('b').unwrap_or(&unit);
    let (prefix, base) = unit
        .strip_suffix('i')
        .map_or((unit, 1000), |prefix| (prefix, 1024u64));
    let power = ["k", "m", "g", "t", "p", "e"]
        .into_iter()
        .zip(1..)
        .find(|(known, _)| *known == prefix);
    match power {
        Some((_, power)) => Some(base.pow(power)),
        None => unit.is_empty().then_some(1),
    }
}

/// `whole.decimals × factor`, rounded down, unless it overflows.
fn multiply(whole: &str, decimals: &str, factor: u64) -> Option<u64> {
    let decimals = &decimals[..decimals.len().min(DECIMALS)];
    let digits: u128 = format!("0{whole}{decimals}").parse().ok()?;
    let scale = 10u128.pow(u32::try_from(decimals.len()).ok()?);
    u64::try_from(digits.checked_mul(factor.into())? / scale).ok()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn spellings_of_one_share_agree() {
        let same: [(&[&str], Share); 5] = [
            (
                &[
                    "4Gi",
                    "4GiB",
                    "4 gi",
                    "4096Mi",
                    " 4Gi\n",
                    "4\u{a0}GIB",
                    "+4.0Gi",
                    "4294967296B",
                ],
                Share::Amount(Bytes::gib(4)),
            ),
            (
                &["4G", "4GB", "4g", "4000M", "4000 mb"],
                Share::Amount(Bytes(4_000_000_000)),
            ),
            (&["1.5Gi", "1536Mi"], Share::Amount(Bytes::mib(1536))),
            (
                &["25%", "25 %", "0.25", ".25", "25.0%"],
                Share::Fraction(WHOLE / 4),
            ),
            (&["100%", "1.0"], Share::Fraction(WHOLE)),
        ];
        for (spellings, share) in same {
            for text in spellings {
                assert_eq!(text.parse(), Ok(share), "{text:?}");
            }
        }
    }

    #[test]
    fn refusals_name_the_cause_and_the_fix() {
        for (text, cause, fix) in [
            ("4096", "no unit", "4096Mi"),
            ("1", "no unit", "1Gi"),
            ("1", "no unit", "100%"),
            ("120", "no unit", "120Gi"),
            ("2147483648", "no unit", "write 2Gi if you mean bytes"),
            ("2147483647", "no unit", "write 2147483647B if"),
            ("20000000", "no unit", "4Gi"),
            ("1.5", "no unit", "1.5Gi"),
            ("25", "no unit", "25%"),
            ("512m", "thousandths", "512Mi"),
            ("0", "no memory", "4Gi"),
            ("0%", "no memory", "25%"),
            ("-1Gi", "negative", "4Gi"),
            ("150%", "more than the whole", "100%"),
            ("99999999999999999999Gi", "too large", "4Gi"),
            ("16Ei", "too large", "4Gi"),
            ("255Mi", "smallest share", "256Mi"),
            ("0,25", "comma", "1.5Gi"),
            ("4 gigs", "unknown unit", "4Gi"),
            ("4i", "unknown unit", "4Gi"),
            ("1.2.3Gi", "number", "4Gi"),
            ("Gi", "number", "4Gi"),
            ("", "empty", "4Gi"),
        ] {
            let message = text.parse::<Share>().unwrap_err().to_string();
            assert!(
                message.contains(cause) && message.contains(fix),
                "{message}"
            );
        }
    }

    #[test]
    fn a_bound_may_be_zero() {
        assert_eq!(
            Share::parse_bound("0").unwrap().of(Bytes::gib(1)),
            Bytes::ZERO
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_text_is_read_or_refused_without_control_characters(text in "[0-9. %+GMiBbe-]{0,70}|(?s:.{0,9})") {
            match text.parse::<Share>() {
                Ok(share) => prop_assert!(share.of(LARGEST) > Bytes::ZERO),
                Err(error) => prop_assert!(!error.to_string().contains(char::is_control)),
            }
        }

        #[test]
        fn the_advice_for_a_bare_number_is_a_share_of_a_likely_size(digits in "[1-9][0-9]{0,12}") {
            let message = digits.parse::<Share>().unwrap_err().to_string();
            let advised = message.split(' ').skip(1).find(|word| word.starts_with(char::is_numeric));
            let share: Share = advised.unwrap().parse().unwrap();
            prop_assert!(share.of(Bytes::ZERO) < Bytes::gib(10_000), "{message}");
        }

        #[test]
        fn a_printed_share_reads_back(parts in 1..=WHOLE, kib in (1u64 << 18)..(1 << 40)) {
            for share in [Share::Fraction(parts), Share::Amount(Bytes(kib << 10))] {
                prop_assert_eq!(share.to_string().parse(), Ok(share));
            }
        }

        #[test]
        fn equal_fractions_fit_their_whole(card in (1u64 << 30)..(1 << 38), n in 1u64..50) {
            let each = Share::Fraction(WHOLE / n).of(Bytes(card));
            prop_assert!(each.0 * n <= card);
            prop_assert!(card / n - each.0 <= (1 << 20) + 512);
        }
    }
}
