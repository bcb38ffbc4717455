//! Which cards a command gets, and how much of each.

use anyhow::{Context, Result, bail, ensure};
use tranche_core::{Bytes, Share, context_warning, slices::SLICE};
use tranche_ledger::{
    MAX_CARDS,
    limit::{Limit, Uuid},
};
use tranche_node_agent::driver::{Card, Driver};

pub struct Plan {
    pub limit: Limit,
    /// The one card that CUDA is to show.
    pub only: Option<Uuid>,
    pub warnings: Vec<String>,
}

impl Plan {
    /// `visible` is the value of `CUDA_VISIBLE_DEVICES`.
    pub fn new(
        driver: &Driver,
        share: Share,
        gpu: Option<&str>,
        visible: Option<&str>,
    ) -> Result<Self> {
        ensure!(
            !driver.cards.is_empty(),
            "there is no GPU that can be limited. {}",
            driver.excuses()
        );
        let only = gpu.map(|name| find(driver, name)).transpose()?;
        let cards = only.map_or(&driver.cards[..], std::slice::from_ref);
        let largest = cards
            .iter()
            .map(|card| card.usable)
            .max()
            .unwrap_or_default();
        let size = share.of(largest);
        ensure!(
            size <= largest,
            "{size} is more than the card has; write {largest} or less"
        );
        ensure!(
            size >= SLICE,
            "{share} of {largest} is {size}, below the smallest share; write {SLICE} or more"
        );

        let mut plan = Self {
            limit: Limit::default(),
            only: only.map(|card| card.uuid),
            warnings: Vec::new(),
        };
        plan.warnings.extend(context_warning(size));
        for card in cards {
            let size = share.of(card.usable).min(card.usable);
            let limit = plan.limit.with(card.uuid, size.0);
            plan.limit = limit.with_context(|| {
                format!("there are more than {MAX_CARDS} cards; choose one with --gpu")
            })?;
            // CUDA may number cards otherwise than NVML, so the variable only decides who is warned of.
            let in_view = only.is_some()
                || visible.is_none_or(|names| names.split(',').any(|name| is_named(card, name)));
            let free = Bytes::mib(card.free.whole_mib());
            if in_view && share.of(card.usable) > free {
                let index = card.index;
                plan.warnings.push(format!("GPU {index} has only {free} free, less than {share}, so memory may run out sooner"));
            }
        }
        Ok(plan)
    }
}

fn is_named(card: &Card, name: &str) -> bool {
    name.trim().parse() == Ok(card.index) || card.uuid.to_string().eq_ignore_ascii_case(name.trim())
}

fn find<'a>(driver: &'a Driver, name: &str) -> Result<&'a Card> {
    if let Some(card) = driver
        .skipped
        .iter()
        .find(|card| name.trim().parse() == Ok(card.index))
    {
        bail!("GPU {} cannot be limited: {}", card.index, card.why);
    }
    driver
        .cards
        .iter()
        .find(|card| is_named(card, name))
        .with_context(|| {
            let known: Vec<_> = driver
                .cards
                .iter()
                .map(|card| format!("{} ({})", card.index, card.model))
                .collect();
            format!(
                "there is no GPU {name:?}; write one of: {}",
                known.join(", ")
            )
        })
}
