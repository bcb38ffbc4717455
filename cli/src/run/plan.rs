//! How much of each card a command gets.

use anyhow::{Context, Result, ensure};
use tranche_core::{Bytes, Share, slices::SLICE};
use tranche_ledger::{MAX_CARDS, limit::Limit};
use tranche_node_agent::host::driver::Card;

/// Checks a share against the largest of some cards, and returns its size there.
pub fn check_share(share: Share, cards: &[Card]) -> Result<Bytes> {
    let largest = cards
        .iter()
        .map(|card| card.usable)
        .max()
        .unwrap_or_default();
    let size = share.of(largest);
    ensure!(
        size <= largest,
        "--memory {size} is more than the card has; write {largest} or less"
    );
    ensure!(
        size >= SLICE,
        "--memory {share} is {size} of this card's {largest}, which is below the smallest \
         share; write {SLICE} or more"
    );
    Ok(size)
}

/// On a card that is smaller than the share, it is the whole card.
pub fn size_on(card: &Card, share: Share) -> Bytes {
    share.of(card.usable).min(card.usable)
}

/// Whether the whole share fits on a card that is empty, and is not too small there.
pub fn suits(card: &Card, share: Share) -> bool {
    (SLICE..=card.usable).contains(&share.of(card.usable))
}

pub fn limit(cards: &[Card], share: Share) -> Result<Limit> {
    let mut cards = cards.iter();
    let limit = cards.try_fold(Limit::default(), |limit, card| {
        limit.with(card.uuid, size_on(card, share).0)
    });
    limit
        .with_context(|| format!("a command can have at most {MAX_CARDS} cards; choose with --gpu"))
}

/// The warning for a card that has less free than the share, as the command starts.
pub fn shortage(card: &Card, share: Share) -> Option<String> {
    let free = Bytes::mib(card.free.whole_mib());
    (share.of(card.usable) > free).then(|| {
        format!(
            "GPU {} has only {free} free, less than {share}, so the command may run out of \
             memory before it reaches its limit",
            card.index
        )
    })
}
