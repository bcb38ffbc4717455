//! Whether the node can divide its cards' time. Each release of the driver is tested once.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use anyhow::Result;
use tokio::task::{JoinHandle, spawn_blocking};
use tranche_api::reasons::ReadyReason;
use tranche_core::Bytes;

use super::{
    cards::Inventory,
    driver_test::{TestSetup, choose_card, mark},
};
use crate::{
    blocking::unblock,
    conditions::NotReady,
    host::{compute_test, driver::Card, pool_files::write_once},
};

#[derive(Default)]
pub enum ComputeCheck {
    #[default]
    Due,
    Running(JoinHandle<Result<()>>),
    Done(Result<(), String>),
}

impl ComputeCheck {
    /// Starts the test if that is due, and fails while it runs: no pod may be given the memory that it
    /// takes. `booked` is by the card's UUID.
    pub async fn poll(
        &mut self,
        setup: &TestSetup,
        inventory: Arc<Inventory>,
        booked: BTreeMap<String, Bytes>,
    ) -> Result<(), NotReady> {
        match self {
            Self::Due => {
                let setup = setup.clone();
                *self = unblock(move || Self::start(setup, &inventory, booked)).await;
            }
            Self::Running(test) if test.is_finished() => {
                let result = test.await.unwrap_or_else(|panic| Err(panic.into()));
                *self = Self::Done(result.map_err(|error| format!("{error:#}")));
            }
            _ => {}
        }
        match self {
            Self::Done(_) => Ok(()),
            _ => Err(NotReady::new(
                ReadyReason::SelfTesting,
                "the agent is testing whether compute weights and limits work with this driver",
            )),
        }
    }

    /// None until that is known.
    pub fn outcome(&self) -> Option<Result<(), String>> {
        match self {
            Self::Done(outcome) => Some(outcome.clone()),
            _ => None,
        }
    }

    fn start(setup: TestSetup, inventory: &Inventory, mut booked: BTreeMap<String, Bytes>) -> Self {
        if passed_mark(&setup).exists() {
            return Self::Done(Ok(()));
        }
        // A card that has any pod is left alone. Its free memory may be promised to a parked one.
        booked
            .values_mut()
            .for_each(|bytes| *bytes = Bytes(u64::MAX));
        let driver = &setup.installation.driver;
        match choose_card(driver, inventory, &booked) {
            Some(card) => Self::Running(spawn_blocking(move || test_on(&setup, &card))),
            None if driver.is_newer_than_known() => Self::Done(Err(
                "this driver is newer than Tranche knows, and testing it needs a card with no pods; \
                 restart the agent when there is one"
                    .into(),
            )),
            None => Self::Done(Ok(())),
        }
    }
}

fn test_on(setup: &TestSetup, card: &Card) -> Result<()> {
    compute_test::run(card, setup.guard, setup.new_folder()?.path())?;
    Ok(write_once(&passed_mark(setup), &[], 0o644)?)
}

fn passed_mark(setup: &TestSetup) -> PathBuf {
    mark(&setup.state, &setup.installation.driver).with_added_extension("compute")
}
