//! Reading `--gpu` and `CUDA_VISIBLE_DEVICES`.

use std::env;

use anyhow::{Result, bail, ensure};
use tranche_core::excerpt;
use tranche_node_agent::host::driver::{Card, Driver};

const AUTO: &str = "auto";

/// How a command's cards are chosen.
#[derive(Clone, Copy, PartialEq)]
pub enum Choice {
    /// It gets every card that CUDA would show it anyway.
    Visible,
    /// It gets one of those.
    Auto,
    /// It gets all that `--gpu` lists, in that order.
    Listed,
}

pub struct Cards {
    pub choice: Choice,
    pub cards: Vec<Card>,
    /// Why CUDA may take `CUDA_VISIBLE_DEVICES` to mean other cards than these.
    pub ambiguity: Option<&'static str>,
}

impl Cards {
    /// `gpu` is the value of `--gpu`.
    pub fn new(driver: &Driver, gpu: Option<&str>) -> Result<Self> {
        ensure!(
            !driver.cards.is_empty(),
            "this machine has no GPU that can be limited. {}",
            driver.describe_skipped()
        );
        match gpu {
            None => Ok(visible(driver, Choice::Visible)),
            Some(gpu) if gpu.trim().eq_ignore_ascii_case(AUTO) => Ok(visible(driver, Choice::Auto)),
            Some(list) => Ok(Self {
                choice: Choice::Listed,
                cards: listed(driver, list)?,
                ambiguity: None,
            }),
        }
    }
}

fn visible(driver: &Driver, choice: Choice) -> Cards {
    let Some(names) = env::var_os("CUDA_VISIBLE_DEVICES") else {
        let (cards, ambiguity) = (driver.cards.clone(), None);
        return Cards {
            choice,
            cards,
            ambiguity,
        };
    };
    let (mut cards, mut has_numbers) = (Vec::new(), false);
    for name in names.to_string_lossy().split(',').map(str::trim) {
        match find_card(driver, name) {
            Some(card) if !cards.contains(card) => cards.push(card.clone()),
            None if !driver
                .skipped
                .iter()
                .any(|card| name.parse() == Ok(card.index)) =>
            {
                // CUDA too ignores everything after a name that it does not know.
                break;
            }
            _ => {}
        }
        has_numbers |= name.parse::<u32>().is_ok();
    }
    // CUDA puts the fastest model first, and otherwise keeps the order of nvidia-smi.
    let has_same_order = env::var("CUDA_DEVICE_ORDER").is_ok_and(|order| order == "PCI_BUS_ID")
        || driver
            .cards
            .iter()
            .all(|card| card.model == driver.cards[0].model);
    let is_ambiguous = has_numbers && !has_same_order && cards.len() < driver.cards.len();
    let ambiguity = is_ambiguous.then_some(
        "this machine has cards of several models, so the numbers in CUDA_VISIBLE_DEVICES may not be \
         those of nvidia-smi; set CUDA_DEVICE_ORDER=PCI_BUS_ID, or name the cards with --gpu",
    );
    Cards {
        choice,
        cards,
        ambiguity,
    }
}

fn listed(driver: &Driver, list: &str) -> Result<Vec<Card>> {
    let mut names: Vec<_> = list
        .split([',', ' '])
        .map(str::trim)
        .filter(|name| !name.is_empty())
        .collect();
    if names.is_empty() {
        names.push(list);
    }
    let mut cards = Vec::new();
    for name in names {
        let mut skipped = driver.skipped.iter();
        if let Some(card) = skipped.find(|card| name.parse() == Ok(card.index)) {
            bail!("GPU {} cannot be limited: {}", card.index, card.why);
        }
        ensure!(
            !name.eq_ignore_ascii_case(AUTO),
            "--gpu {AUTO} cannot be in a list; to choose among some cards, name them in \
             CUDA_VISIBLE_DEVICES"
        );
        let Some(card) = find_card(driver, name) else {
            let describe = |card: &Card| format!("{} ({})", card.index, card.model);
            let choices: Vec<_> = driver.cards.iter().map(describe).collect();
            bail!(
                "there is no GPU {:?}; write one of: {}, {AUTO}",
                excerpt(name),
                choices.join(", ")
            );
        };
        ensure!(
            !cards.contains(card),
            "--gpu names GPU {} twice",
            card.index
        );
        cards.push(card.clone());
    }
    Ok(cards)
}

/// By its number, or as CUDA allows, by enough of its UUID to tell it from the others.
fn find_card<'a>(driver: &'a Driver, name: &str) -> Option<&'a Card> {
    let start = name.to_ascii_lowercase();
    let mut named = driver.cards.iter().filter(|card| {
        let uuid = card.uuid.to_string().to_ascii_lowercase();
        name.parse() == Ok(card.index) || (start.len() > "GPU-".len() && uuid.starts_with(&start))
    });
    named.next().filter(|_| named.next().is_none())
}
