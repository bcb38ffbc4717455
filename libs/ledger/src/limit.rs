//! The limit file: how much a pool may hold on each card.
//!
//! ```text
//! tranche-limit 1
//! GPU-5173a37b-f1a8-d2a4-c3c7-dce85192ca2a 4294967296
//! end
//! ```
//!
//! Sizes are in bytes. A card's position is its index in the ledger, so a rewritten file must
//! keep its cards in order. A card that is not listed gets nothing. The line `managed exempt`,
//! after the first, leaves managed memory uncharged.
//!
//! The line `elastic`, just before the cards, says that the pool must also keep within its
//! [grant](crate::grant). A guard that knows of no grants cannot read such a file, and gives no memory.

use core::fmt;

/// The most cards in one pool.
pub const MAX_CARDS: usize = 16;
/// A buffer of this size holds any valid limit file.
pub const MAX_SIZE: usize = 2048;

const FIRST_LINE: &str = "tranche-limit 1";
const EXEMPT_LINE: &str = "managed exempt\n";
const ELASTIC_LINE: &str = "elastic\n";
const LAST_LINE: &str = "end";
/// `GPU-`, 32 digits and four dashes.
const UUID_LENGTH: usize = 40;

/// A physical card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Uuid(pub u128);

impl Uuid {
    /// Reads the form that NVML and the driver give: `GPU-` and 32 hex digits, with dashes.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let digits = text
            .strip_prefix(b"GPU-")?
            .iter()
            .filter(|byte| **byte != b'-');
        if digits.clone().count() != 32 {
            return None;
        }
        digits
            .map(|byte| char::from(*byte).to_digit(16))
            .try_fold(Self(0), |Self(value), digit| {
                Some(Self(value << 4 | u128::from(digit?)))
            })
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let part = |shift: u32, digits: u32| self.0 >> shift & ((1 << (4 * digits)) - 1);
        let parts = [
            part(96, 8),
            part(80, 4),
            part(64, 4),
            part(48, 4),
            part(0, 12),
        ];
        let [a, b, c, d, e] = parts;
        write!(f, "GPU-{a:08x}-{b:04x}-{c:04x}-{d:04x}-{e:012x}")
    }
}

/// The contents of a limit file. Its [`Display`](fmt::Display) form is the file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limit {
    cards: [(Uuid, u64); MAX_CARDS],
    count: usize,
    /// Whether managed memory goes uncharged.
    pub managed_exempt: bool,
    /// Whether the pool has a grant too.
    pub is_elastic: bool,
}

impl Limit {
    /// Adds a card. Fails for a card that is there already, and past [`MAX_CARDS`].
    #[must_use]
    pub fn with(mut self, card: Uuid, bytes: u64) -> Option<Self> {
        if self.find(card).is_some() {
            return None;
        }
        *self.cards.get_mut(self.count)? = (card, bytes);
        self.count += 1;
        Some(self)
    }

    /// Reads a file, unless it is damaged, cut short or of another version.
    pub fn parse(file: &[u8]) -> Option<Self> {
        let body = file
            .strip_prefix(FIRST_LINE.as_bytes())?
            .strip_prefix(b"\n")?;
        let body = body
            .strip_suffix(b"\n")?
            .strip_suffix(LAST_LINE.as_bytes())?;
        let after_exempt_line = body.strip_prefix(EXEMPT_LINE.as_bytes());
        let body = after_exempt_line.unwrap_or(body);
        let after_elastic_line = body.strip_prefix(ELASTIC_LINE.as_bytes());
        let mut limit = Self {
            managed_exempt: after_exempt_line.is_some(),
            is_elastic: after_elastic_line.is_some(),
            ..Self::default()
        };
        // Not `split_inclusive`, whose bounds check would leave a way to panic in the guard.
        let mut rest = after_elastic_line.unwrap_or(body);
        while !rest.is_empty() {
            let line_end = rest.iter().position(|byte| *byte == b'\n')?;
            let (card, size) = rest.get(..line_end)?.split_at_checked(UUID_LENGTH)?;
            rest = rest.get(line_end + 1..)?;
            let bytes = parse_decimal(size.strip_prefix(b" ")?)?;
            limit = limit.with(Uuid::parse(card)?, bytes)?;
        }
        Some(limit)
    }

    /// The cards and their limits, in the order of the file.
    pub fn cards(&self) -> &[(Uuid, u64)] {
        self.cards.get(..self.count).unwrap_or_default()
    }

    /// A card's index in the ledger and its limit.
    pub fn find(&self, card: Uuid) -> Option<(usize, u64)> {
        let mut cards = self.cards().iter().enumerate();
        cards.find_map(|(index, (listed, bytes))| (*listed == card).then_some((index, *bytes)))
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{FIRST_LINE}")?;
        if self.managed_exempt {
            f.write_str(EXEMPT_LINE)?;
        }
        if self.is_elastic {
            f.write_str(ELASTIC_LINE)?;
        }
        for (card, bytes) in self.cards() {
            writeln!(f, "{card} {bytes}")?;
        }
        writeln!(f, "{LAST_LINE}")
    }
}

/// Reads one or more decimal digits, and nothing else.
pub fn parse_decimal(digits: &[u8]) -> Option<u64> {
    if digits.is_empty() {
        return None;
    }
    digits.iter().try_fold(0u64, |value, digit| {
        let digit = char::from(*digit).to_digit(10)?;
        value.checked_mul(10)?.checked_add(digit.into())
    })
}

#[cfg(test)]
mod tests {
    use proptest::{collection::btree_map, prelude::*, test_runner::RngSeed};

    use super::*;

    const VERSION_1: &str =
        "tranche-limit 1\nGPU-5173a37b-f1a8-d2a4-c3c7-dce85192ca2a 4294967296\nend\n";

    #[test]
    fn version_1_reads_and_writes_unchanged() {
        let limit = Limit::parse(VERSION_1.as_bytes()).unwrap();
        assert_eq!(
            limit.cards(),
            [(Uuid(0x5173a37b_f1a8_d2a4_c3c7_dce85192ca2a), 4 << 30)]
        );
        assert_eq!(limit.to_string(), VERSION_1);
    }

    #[test]
    fn a_damaged_file_is_no_limit() {
        for length in 0..VERSION_1.len() {
            assert_eq!(Limit::parse(&VERSION_1.as_bytes()[..length]), None);
        }
        for (good, bad) in [
            ("limit 1", "limit 2"),
            ("4294967296", "-1"),
            ("4294967296", ""),
            ("96\n", "96"),
            ("4294967296", "99999999999999999999"),
            ("a37b", "a37g"),
        ] {
            assert_eq!(
                Limit::parse(VERSION_1.replace(good, bad).as_bytes()),
                None,
                "{bad}"
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), ..ProptestConfig::default() })]

        #[test]
        fn any_limit_reads_back(cards in btree_map(any::<u128>(), any::<u64>(), 0..=MAX_CARDS), managed_exempt: bool) {
            let limit = cards.into_iter()
                .try_fold(Limit { managed_exempt, ..Limit::default() }, |limit, (card, bytes)| limit.with(Uuid(card), bytes)).unwrap();
            let file = limit.to_string();
            prop_assert!(file.len() < MAX_SIZE);
            prop_assert_eq!(Limit::parse(file.as_bytes()), Some(limit));
        }
    }
}
