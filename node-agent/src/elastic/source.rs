//! Which pod a pool belongs to, and what its grant file says.

use std::path::Path;

use tranche_api::placement::PlacedCard;
use tranche_ledger::grant::{CardGrant, Grant};

use super::planner::Pool;
use crate::host::pool_files;

/// What the planner does not need to know of a pool.
pub struct Source {
    pub uid: String,
    pub number: usize,
    /// Those of its cards, in the order of its ledger.
    pub uuids: Vec<String>,
    /// What its grant file says, if it has one that can be read.
    pub written: Option<Grant>,
    pub is_evicted: bool,
    pub has_write_failed: bool,
}

/// Takes charge of an elastic pool, once it has its files. If its grant is lost, it may hold its limit.
pub fn adopt(
    uid: &str,
    number: usize,
    cards: &[PlacedCard],
    folder: &Path,
) -> Option<(Source, Pool)> {
    if !cards.iter().any(PlacedCard::is_elastic) || pool_files::read_limit(folder).is_none() {
        return None;
    }
    let written = pool_files::read_grant(folder);
    let mut assumed = Grant::default();
    for (assumed, card) in assumed.cards.iter_mut().zip(cards) {
        *assumed = CardGrant {
            granted: card.share(),
            reachable: card.limit,
            reserved: card.limit,
            peak: card.limit,
        };
    }
    let source = Source {
        uid: uid.into(),
        number,
        uuids: cards.iter().map(|card| card.uuid.clone()).collect(),
        written,
        is_evicted: false,
        has_write_failed: false,
    };
    Some((source, Pool::new(written.unwrap_or(assumed))))
}
