//! The grant file, in which the agent tells an elastic pool what it may do at present.
//!
//! ```text
//! tranche-grant 1
//! order 7 park-if-idle
//! wake 12
//! shrink 3
//! wait 100000
//! card 2147483648 8589934592 2147483648 4294967296
//! end
//! ```
//!
//! The cards are in the order of the [limit file](crate::limit). A reader skips the lines, and the
//! further words of a line, that it does not know.

use core::fmt;

use crate::limit::{MAX_CARDS, parse_decimal};

/// A buffer of this size holds any valid grant file.
pub const MAX_SIZE: usize = 4096;

const FIRST_LINE: &str = "tranche-grant 1\n";
const LAST_LINE: &str = "end\n";

/// What the pool's processes are told to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    /// Nothing.
    #[default]
    None,
    /// To park, unless they have GPU work.
    ParkIfIdle,
    /// To park as soon as the work that they have queued is done.
    Park,
}

impl Order {
    fn word(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::ParkIfIdle => "park-if-idle",
            Self::Park => "park",
        }
    }

    fn parse(word: &[u8]) -> Self {
        [Self::ParkIfIdle, Self::Park]
            .into_iter()
            .find(|order| order.word().as_bytes() == word)
            .unwrap_or_default()
    }
}

/// A pool's figures on one card, in bytes. The last two are for the next agent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CardGrant {
    /// The most that the pool may hold.
    pub granted: u64,
    /// The most that it could be granted if other pools were parked. Waiting for more is useless.
    pub reachable: u64,
    /// What the agent gives to no other pool. After a grant is lowered, this stays above it until
    /// the pool is seen to hold less.
    pub reserved: u64,
    /// The most that has ever been reserved, and so the most that can be parked.
    pub peak: u64,
}

/// The contents of a grant file. Its [`Display`](fmt::Display) form is the file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    /// The present order.
    pub order: Order,
    /// It rises with each order. A process obeys each one once.
    pub order_number: u64,
    /// The last of the pool's [requests to wake](crate::Member::request_wake) that may go ahead.
    pub wake_number: u64,
    /// It rises whenever the pool's [shrinkers](crate::Shrinker) are to give back their idle memory.
    pub shrink_number: u64,
    /// How long an allocation waits for a larger grant, in milliseconds.
    pub wait_ms: u64,
    /// By the card's index.
    pub cards: [CardGrant; MAX_CARDS],
}

impl Grant {
    /// Reads a file, unless it is damaged, cut short or of another version.
    pub fn parse(file: &[u8]) -> Option<Self> {
        let body = file
            .strip_prefix(FIRST_LINE.as_bytes())?
            .strip_suffix(LAST_LINE.as_bytes())?;
        let mut grant = Self::default();
        let mut cards = grant.cards.iter_mut();
        for line in body.split(|byte| *byte == b'\n') {
            let mut words = line.split(|byte| *byte == b' ');
            let key = words.next()?;
            let mut number = || parse_decimal(words.next()?);
            match key {
                b"order" => {
                    grant.order_number = number()?;
                    grant.order = Order::parse(words.next()?);
                }
                b"wake" => grant.wake_number = number()?,
                b"shrink" => grant.shrink_number = number()?,
                b"wait" => grant.wait_ms = number()?,
                b"card" => {
                    *cards.next()? = CardGrant {
                        granted: number()?,
                        reachable: number()?,
                        reserved: number()?,
                        peak: number()?,
                    };
                }
                _ => {}
            }
        }
        Some(grant)
    }

    /// The figures of the card with this index. A card that is not listed gets nothing.
    pub fn card(&self, card_index: usize) -> CardGrant {
        self.cards.get(card_index).copied().unwrap_or_default()
    }
}

impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(FIRST_LINE)?;
        writeln!(f, "order {} {}", self.order_number, self.order.word())?;
        writeln!(f, "wake {}", self.wake_number)?;
        writeln!(f, "shrink {}", self.shrink_number)?;
        writeln!(f, "wait {}", self.wait_ms)?;
        let is_listed = |card: &CardGrant| *card != CardGrant::default();
        let count = self.cards.iter().rposition(is_listed).map_or(0, |i| i + 1);
        for card in self.cards.iter().take(count) {
            let CardGrant {
                granted,
                reachable,
                reserved,
                peak,
            } = card;
            writeln!(f, "card {granted} {reachable} {reserved} {peak}")?;
        }
        f.write_str(LAST_LINE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = "tranche-grant 1\norder 7 park\nwake 12\nshrink 3\nwait 900\ncard 0 0 0 0\ncard 1 4 2 3\nend\n";

    #[test]
    fn version_1_is_read_and_written() {
        let grant = Grant::parse(VERSION_1.as_bytes()).unwrap();
        assert_eq!((grant.order, grant.order_number), (Order::Park, 7));
        assert_eq!((grant.wake_number, grant.wait_ms), (12, 900));
        assert_eq!((grant.card(1).granted, grant.card(1).reachable), (1, 4));
        assert_eq!(grant.to_string(), VERSION_1);
    }

    #[test]
    fn what_a_later_release_adds_is_skipped() {
        let later = VERSION_1.replace("wait 900\n", "wait 900 more\nnew line\n");
        assert_eq!(
            Grant::parse(later.as_bytes()).unwrap().to_string(),
            VERSION_1
        );
    }

    #[test]
    fn no_part_of_a_file_is_taken_for_the_whole() {
        for length in 0..VERSION_1.len() {
            assert_eq!(Grant::parse(&VERSION_1.as_bytes()[..length]), None);
        }
    }
}
