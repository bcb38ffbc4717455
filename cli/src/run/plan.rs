//! Which cards a command gets, and how much of each.

use anyhow::{Context, Result, bail, ensure};
use tranche_core::{Bytes, Share, context_warning, slices::SLICE};
use tranche_ledger::{
    MAX_CARDS,
    limit::{Limit, Uuid},
};
use tranche_node_agent::host::driver::{Card, Driver};

pub struct Plan {
    pub limit: Limit,
    /// The one card that CUDA is to show, if the user chose one.
    pub only_card: Option<Uuid>,
    pub warnings: Vec<String>,
}

impl Plan {
    /// `gpu` is the value of `--gpu`, and `visible_devices` that of `CUDA_VISIBLE_DEVICES`.
    pub fn new(
        driver: &Driver,
        share: Share,
        gpu: Option<&str>,
        visible_devices: Option<&str>,
    ) -> Result<Self> {
        ensure!(
            !driver.cards.is_empty(),
            "this machine has no GPU that can be limited. {}",
            driver.describe_skipped()
        );
        let chosen = gpu.map(|name| find_card(driver, name)).transpose()?;
        let cards = chosen.map_or(&driver.cards[..], std::slice::from_ref);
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

        let mut limit = Limit::default();
        let mut warnings = Vec::from_iter(context_warning(size));
        for card in cards {
            let wanted = share.of(card.usable);
            limit = limit
                .with(card.uuid, wanted.min(card.usable).0)
                .with_context(|| {
                    format!("this machine has more than {MAX_CARDS} cards; choose one with --gpu")
                })?;
            // CUDA may number cards differently from NVML, so the variable affects only the warnings.
            let is_visible = chosen.is_some()
                || visible_devices
                    .is_none_or(|names| names.split(',').any(|name| is_named(card, name)));
            let free = Bytes::mib(card.free.whole_mib());
            if is_visible && wanted > free {
                warnings.push(format!(
                    "GPU {} has only {free} free, less than {share}, so the command may run out of \
                     memory before it reaches its limit",
                    card.index
                ));
            }
        }
        Ok(Self {
            limit,
            only_card: chosen.map(|card| card.uuid),
            warnings,
        })
    }
}

fn is_named(card: &Card, name: &str) -> bool {
    let name = name.trim();
    name.parse() == Ok(card.index) || card.uuid.to_string().eq_ignore_ascii_case(name)
}

fn find_card<'a>(driver: &'a Driver, name: &str) -> Result<&'a Card> {
    let mut skipped = driver.skipped.iter();
    if let Some(card) = skipped.find(|card| name.trim().parse() == Ok(card.index)) {
        bail!("GPU {} cannot be limited: {}", card.index, card.why);
    }
    if let Some(card) = driver.cards.iter().find(|card| is_named(card, name)) {
        return Ok(card);
    }
    let choices: Vec<_> = driver
        .cards
        .iter()
        .map(|card| format!("{} ({})", card.index, card.model))
        .collect();
    bail!(
        "there is no GPU {name:?}; write one of: {}",
        choices.join(", ")
    )
}
