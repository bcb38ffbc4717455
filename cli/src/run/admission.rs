//! Getting a command its cards, and its booking on them.

use anyhow::{Result, bail, ensure};
use tranche_core::{Share, context_warning};
use tranche_ledger::limit::Limit;
use tranche_node_agent::{
    ManagedMemory,
    host::driver::{Card, Driver},
};

use super::{
    cards::{Cards, Choice},
    new_driver,
    options::Options,
    plan,
};
use crate::{
    terminal::say,
    workstation::{
        booking::{self, Patience},
        files::OwnFile,
        record::{CardRecord, Record},
    },
};

pub struct Admission {
    /// The cards of the limit, in its order.
    pub cards: Vec<Card>,
    pub limit: Limit,
    /// Whether CUDA is to show only those.
    pub hides_other_cards: bool,
    /// None if the shared folder cannot be used.
    pub booking: Option<OwnFile>,
}

/// Returns when the command may start, which with `--wait` can be much later.
pub fn admit(options: &Options) -> Result<Admission> {
    let driver = Driver::probe(None)?;
    let wanted = Cards::new(&driver, options.gpu.as_deref())?;
    let share = options.memory.unwrap_or(Share::WHOLE);
    let needs_room = options.wait.is_some() || wanted.choice == Choice::Auto;
    if needs_room {
        check_can_fit(&wanted, options)?;
    }
    // Without --gpu, the limit covers every card, because the command may change CUDA_VISIBLE_DEVICES.
    let hides_other_cards = wanted.choice != Choice::Visible;
    let mut cards = if hides_other_cards {
        &wanted.cards
    } else {
        &driver.cards
    }
    .clone();
    let size = plan::check_share(share, &cards)?;
    if wanted.choice == Choice::Auto {
        cards.retain(|card| plan::suits(card, share));
    } else {
        plan::limit(&cards, share)?;
    }
    if options.memory.is_some() {
        warn(context_warning(size));
    }

    let card_record = |card: &Card| {
        let record = CardRecord::booking(card.uuid.to_string(), plan::size_on(card, share));
        let booked = options.memory.map_or(0, |_| record.booked);
        CardRecord { booked, ..record }
    };
    let to_book = wanted.cards.iter().filter(|card| cards.contains(card));
    let record = Record {
        name: options.name.clone(),
        needs_one_card: wanted.choice == Choice::Auto,
        ..Record::new(to_book.map(card_record).collect())
    };
    let booking = if needs_room {
        let booking = booking::book_in_turn(&driver, record, Patience::from_flag(options.wait))?;
        if wanted.choice == Choice::Auto {
            cards.retain(|card| booking.record.card(&card.uuid.to_string()).is_some());
        }
        Some(booking)
    } else {
        if options.memory.is_some() {
            warn(
                wanted
                    .ambiguity
                    .map(|why| format!("the wrong card may be booked: {why}")),
            );
            warn(
                wanted
                    .cards
                    .iter()
                    .filter_map(|card| plan::shortage(card, share)),
            );
        }
        let booking = booking::book_now(&driver, record);
        booking
            .inspect_err(|error| warn([format!("the share is not booked: {error:#}")]))
            .ok()
    };

    if needs_room && driver.is_newer_than_known() {
        // The self-test picks its card by what is free, which has changed during the wait.
        let driver = Driver::probe(None)?;
        let is_given = |card: &&Card| cards.iter().any(|given| given.uuid == card.uuid);
        let cards: Vec<_> = driver.cards.iter().filter(is_given).cloned().collect();
        new_driver::check(&driver, &cards)?;
    } else {
        new_driver::check(&driver, &cards)?;
    }
    let mut limit = plan::limit(&cards, share)?;
    limit.managed_exempt = options.managed_memory == ManagedMemory::Exempt;
    Ok(Admission {
        cards,
        limit,
        hides_other_cards,
        booking,
    })
}

/// Refuses a job for which there would never be room.
fn check_can_fit(wanted: &Cards, options: &Options) -> Result<()> {
    let Some(share) = options.memory else {
        bail!("--gpu auto needs --memory, to know how much room to look for");
    };
    ensure!(
        !wanted.cards.is_empty(),
        "CUDA_VISIBLE_DEVICES allows no card that can be limited; change it, or name a card with --gpu"
    );
    if let Some(ambiguity) = wanted.ambiguity {
        bail!(ambiguity);
    }
    plan::check_share(share, &wanted.cards)?;
    let too_small = wanted
        .cards
        .iter()
        .find(|card| share.of(card.usable) > card.usable);
    match too_small {
        Some(card) if wanted.choice != Choice::Auto => bail!(
            "--memory {share} is more than the {} of GPU {}, so it would never fit there; leave that \
             card out with --gpu, or write --gpu auto",
            card.usable,
            card.index
        ),
        _ => Ok(()),
    }
}

fn warn(warnings: impl IntoIterator<Item = String>) {
    for warning in warnings {
        say(&format!("warning: {warning}"));
    }
}
