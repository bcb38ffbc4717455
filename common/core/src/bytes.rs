//! Amounts of memory.

use std::{fmt, iter::Sum, ops};

/// Largest first.
const UNITS: [(u64, &str); 7] = [
    (1 << 40, "Ti"),
    (1 << 30, "Gi"),
    (1_000_000_000, "G"),
    (1 << 20, "Mi"),
    (1_000_000, "M"),
    (1 << 10, "Ki"),
    (1_000, "k"),
];

/// An amount of memory. Sums and differences saturate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bytes(pub u64);

impl Bytes {
    /// No memory.
    pub const ZERO: Self = Self(0);

    /// More than any bound.
    pub const MAX: Self = Self(u64::MAX);

    /// `count` mebibytes.
    pub const fn mib(count: u64) -> Self {
        Self(count << 20)
    }

    /// `count` gibibytes.
    pub const fn gib(count: u64) -> Self {
        Self(count << 30)
    }

    /// `count` of this amount.
    pub const fn times(self, count: usize) -> Self {
        Self(self.0.saturating_mul(count as u64))
    }

    /// The amount in mebibytes, rounded down.
    pub const fn whole_mib(self) -> u64 {
        self.0 >> 20
    }

    /// Reads what `Display` wrote. What people write is read as a `Share`.
    pub fn parse(text: &str) -> Option<Self> {
        let (count, size) = UNITS
            .iter()
            .find_map(|(size, unit)| Some((text.strip_suffix(unit)?, *size)))
            .unwrap_or((text, 1));
        count.parse::<u64>().ok()?.checked_mul(size).map(Self)
    }
}

/// Exact, and a valid Kubernetes quantity: the largest unit that divides the amount.
impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let divides = |(size, _): &&(u64, &str)| self.0 != 0 && self.0.is_multiple_of(*size);
        // 125Gi is also a whole number of thousands: the first match is the plainest.
        match UNITS.iter().find(divides) {
            Some((size, unit)) => write!(f, "{}{unit}", self.0 / size),
            None => write!(f, "{}", self.0),
        }
    }
}

impl ops::Add for Bytes {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl ops::Sub for Bytes {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl ops::AddAssign for Bytes {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl ops::SubAssign for Bytes {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl Sum for Bytes {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, ops::Add::add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prints_the_plainest_exact_unit_and_reads_it_back() {
        for (bytes, text) in [
            (Bytes::ZERO, "0"),
            (Bytes::gib(125), "125Gi"),
            (Bytes::mib(81_079), "81079Mi"),
            (Bytes(4_000_000_000), "4G"),
            (Bytes(1_000_001), "1000001"),
        ] {
            assert_eq!(bytes.to_string(), text);
            assert_eq!(Bytes::parse(text), Some(bytes));
        }
    }
}
