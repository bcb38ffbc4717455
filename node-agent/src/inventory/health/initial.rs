//! The cards' health as the agent starts, from the driver and from what the last agent knew.

use std::{collections::BTreeMap, path::Path, time::Instant};

use tranche_api::reasons::WithheldReason;

use super::{
    checkpoint::{self, KnownCards},
    state::HealthState,
};
use crate::{
    host::driver::{Card, Driver},
    inventory::fault::{AbsentCard, Fault},
};

pub struct InitialHealth {
    /// By the card's index.
    pub faults: BTreeMap<u32, Fault>,
    pub absent: Vec<AbsentCard>,
}

impl InitialHealth {
    pub fn read(driver: &Driver, state: &Path) -> Self {
        let known = checkpoint::load(state);
        let mut faults = BTreeMap::new();
        for card in &driver.cards {
            if let Some(fault) = initial_state(driver, card, &known).fault() {
                faults.insert(card.index, fault.clone());
            }
        }
        Self {
            faults,
            absent: absent_cards(driver, known),
        }
    }
}

pub fn initial_state(driver: &Driver, card: &Card, known: &KnownCards) -> HealthState {
    let now = Instant::now();
    let xid = known.get(&card.uuid.to_string()).and_then(|card| card.xid);
    let mut health = HealthState::restore(xid, now);
    health.observe(driver.read_health(card), now);
    health
}

fn absent_cards(driver: &Driver, mut unaccounted: KnownCards) -> Vec<AbsentCard> {
    for card in &driver.cards {
        unaccounted.remove(&card.uuid.to_string());
    }
    let mut absent = Vec::new();
    for card in &driver.skipped {
        let last_uuid = || {
            let (uuid, _) = unaccounted
                .iter()
                .find(|(_, known)| known.index == card.index)?;
            Some(uuid.clone())
        };
        let uuid = card.uuid.clone().or_else(last_uuid).unwrap_or_default();
        unaccounted.remove(&uuid);
        let fault = if card.is_mig {
            Fault::mig()
        } else {
            Fault::unresponsive(&card.why)
        };
        absent.push(AbsentCard {
            index: card.index,
            withheld: fault.withhold(card.index, uuid),
        });
    }
    let gone = Fault::new(WithheldReason::Lost, "is no longer listed by the driver");
    for (uuid, card) in unaccounted {
        absent.push(AbsentCard {
            index: card.index,
            withheld: gone.withhold(card.index, uuid),
        });
    }
    absent
}
