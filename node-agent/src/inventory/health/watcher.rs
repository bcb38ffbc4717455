//! The loop that checks each card.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use tokio::sync::watch;

use super::{
    checkpoint::{self, KnownCard, KnownCards},
    initial::initial_state,
    rescan::Rescanner,
    state::HealthState,
};
use crate::{
    host::{
        driver::{Card, XidEvents},
        installation::Installation,
    },
    inventory::cards::{Inventory, update},
};

const CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// How many of each XID each card has raised, by the card's UUID and the XID.
pub type XidCounts = BTreeMap<(String, u64), u64>;

struct WatchedCard<'a> {
    card: &'a Card,
    xids: Option<XidEvents<'a>>,
    health: HealthState,
}

pub struct Watcher {
    pub installation: Arc<Installation>,
    pub state: PathBuf,
    pub inventory: watch::Sender<Arc<Inventory>>,
    pub xid_counts: watch::Sender<XidCounts>,
}

impl Watcher {
    /// Blocks until the agent must restart to see the driver as it now is, and says why.
    pub fn run(&self) -> &'static str {
        let driver = &self.installation.driver;
        let nvml = self.installation.nvml_path();
        let mut known = checkpoint::load(&self.state);
        let mut cards: Vec<_> = driver
            .cards
            .iter()
            .map(|card| self.start_watching(card, &known))
            .collect();
        let initial_count = driver.card_count();
        let has_absent_cards = !self.inventory.borrow().absent.is_empty();
        let mut rescanner = Rescanner::default();
        loop {
            for card in &mut cards {
                self.check(card);
            }
            self.save_checkpoint(&cards, &mut known);
            if !nvml.exists() || driver.card_count() > initial_count {
                return "the agent is restarting, because the driver has changed";
            }
            if rescanner.is_running() {
                let found = rescanner.take_result().unwrap_or_default();
                if found.iter().any(|uuid| !is_present(uuid, &cards)) {
                    return "the agent is restarting, because a missing card has come back";
                }
            } else if has_absent_cards || cards.iter().any(|card| card.health.is_lost()) {
                rescanner.start_if_due(&nvml);
            } else {
                rescanner.reset_backoff();
            }
            thread::sleep(CHECK_INTERVAL);
        }
    }

    fn start_watching<'a>(&'a self, card: &'a Card, known: &KnownCards) -> WatchedCard<'a> {
        let driver = &self.installation.driver;
        let xids = driver.subscribe_to_xids(card).inspect_err(|error| {
            tracing::warn!(card = %card.uuid, %error, "cannot subscribe to a card's XID errors");
        });
        WatchedCard {
            card,
            xids: xids.ok(),
            health: initial_state(driver, card, known),
        }
    }

    fn check(&self, watched: &mut WatchedCard) {
        let WatchedCard { card, xids, health } = watched;
        let uuid = card.uuid.to_string();
        for xid in xids.as_ref().map(XidEvents::drain).unwrap_or_default() {
            self.xid_counts
                .send_modify(|counts| *counts.entry((uuid.clone(), xid)).or_default() += 1);
            health.observe_xid(xid, Instant::now());
        }
        health.observe(self.installation.driver.read_health(card), Instant::now());

        let mut previous = None;
        update(&self.inventory, |inventory| {
            previous = match health.fault() {
                Some(fault) => inventory.faults.insert(card.index, fault.clone()),
                None => inventory.faults.remove(&card.index),
            };
        });
        let previous_reason = previous.map(|fault| fault.reason);
        match health.fault() {
            Some(fault) if previous_reason != Some(fault.reason) => {
                let why = fault.withhold(card.index, uuid.clone()).message;
                tracing::warn!(card = uuid, why, "a card has been withdrawn");
            }
            None if previous_reason.is_some() => {
                tracing::info!(card = uuid, "a card has recovered")
            }
            _ => {}
        }
    }

    fn save_checkpoint(&self, cards: &[WatchedCard], known: &mut KnownCards) {
        let before = known.clone();
        for WatchedCard { card, health, .. } in cards {
            let entry = KnownCard {
                index: card.index,
                xid: health.fatal_xid(),
            };
            known.insert(card.uuid.to_string(), entry);
        }
        if *known != before
            && let Err(error) = checkpoint::save(&self.state, known.clone())
        {
            tracing::warn!(%error, "cannot save the checkpoint of the cards' health");
        }
    }
}

fn is_present(uuid: &str, cards: &[WatchedCard]) -> bool {
    cards
        .iter()
        .any(|watched| watched.card.uuid.to_string() == uuid && !watched.health.is_lost())
}
