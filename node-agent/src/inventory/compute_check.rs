//! Whether the node can divide its cards' time. Each release of the driver is tested until it passes, on
//! a card that has no pod.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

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
    host::{
        compute_test,
        driver::{Card, Driver},
        pool_files::write_once,
    },
};

/// A card that has just lost its last pod may be about to get the next, so a test waits until some card has
/// had none for this long. Each failure doubles that.
const FIRST_DELAY: Duration = Duration::from_secs(10);
/// A test can fail by chance, as on an overloaded node. But the node takes no pod while one runs.
const MAX_FAILURES: u32 = 4;

#[derive(Default)]
pub struct ComputeCheck {
    /// That of the last test, or what is assumed without one.
    outcome: Option<Result<(), String>>,
    running: Option<JoinHandle<Result<()>>>,
    schedule: Schedule,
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
        if let Some(test) = self.running.take_if(|test| test.is_finished()) {
            self.note_result(test.await.unwrap_or_else(|panic| Err(panic.into())));
        }
        if self.running.is_none() && !self.schedule.is_over() {
            self.start_if_due(setup, inventory, booked).await;
        }
        match self.running {
            None => Ok(()),
            Some(_) => Err(NotReady::new(
                ReadyReason::SelfTesting,
                "the agent is testing whether compute weights and limits work with this driver",
            )),
        }
    }

    /// None until that is known.
    pub fn outcome(&self) -> Option<Result<(), String>> {
        self.outcome.clone()
    }

    async fn start_if_due(
        &mut self,
        setup: &TestSetup,
        inventory: Arc<Inventory>,
        booked: BTreeMap<String, Bytes>,
    ) {
        let mark = passed_mark(setup);
        if self.outcome.is_none() && unblock(move || mark.exists()).await {
            return self.note_result(Ok(()));
        }
        let installation = setup.installation.clone();
        let card = unblock(move || card_without_pods(&installation.driver, &inventory, &booked));
        let Some(card) = card.await else {
            self.schedule.postpone(Instant::now());
            let driver = &setup.installation.driver;
            self.outcome.get_or_insert_with(|| assume(driver));
            return;
        };
        if self.schedule.is_due(Instant::now()) {
            let setup = setup.clone();
            self.running = Some(spawn_blocking(move || test_on(&setup, &card)));
        }
    }

    fn note_result(&mut self, result: Result<()>) {
        let outcome = result.map_err(|error| format!("{error:#}"));
        match &outcome {
            Ok(()) => self.schedule.has_passed = true,
            Err(error) => {
                tracing::warn!(error, "the test of compute weights and limits failed");
                self.schedule.note_failure(Instant::now());
            }
        }
        self.outcome = Some(outcome);
    }
}

/// When the test may run. At first, that is at once.
#[derive(Default)]
struct Schedule {
    not_before: Option<Instant>,
    failures: u32,
    has_passed: bool,
}

impl Schedule {
    fn is_over(&self) -> bool {
        self.has_passed || self.failures >= MAX_FAILURES
    }

    fn is_due(&self, now: Instant) -> bool {
        self.not_before.is_none_or(|time| now >= time)
    }

    fn postpone(&mut self, now: Instant) {
        self.not_before = Some(now + FIRST_DELAY * (1 << self.failures));
    }

    fn note_failure(&mut self, now: Instant) {
        self.failures += 1;
        self.postpone(now);
    }
}

/// The free memory of a card that has a pod may be promised to a parked one.
fn card_without_pods(
    driver: &Driver,
    inventory: &Inventory,
    booked: &BTreeMap<String, Bytes>,
) -> Option<Card> {
    let has_no_pod = |card: &&Card| !booked.contains_key(&card.uuid.to_string());
    choose_card(driver, inventory.shared_cards().filter(has_no_pod), booked)
}

fn assume(driver: &Driver) -> Result<(), String> {
    if driver.is_newer_than_known() {
        let why =
            "this driver is newer than Tranche knows, and will be tested once a card has no pods";
        return Err(why.into());
    }
    Ok(())
}

fn test_on(setup: &TestSetup, card: &Card) -> Result<()> {
    compute_test::run(card, setup.guard, setup.new_folder()?.path())?;
    Ok(write_once(&passed_mark(setup), &[], 0o644)?)
}

fn passed_mark(setup: &TestSetup) -> PathBuf {
    mark(&setup.state, &setup.installation.driver).with_added_extension("compute")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which a test that always fails is run.
    fn runs(has_empty_card: impl Fn(u64) -> bool) -> Vec<u64> {
        let (mut schedule, start) = (Schedule::default(), Instant::now());
        let mut runs = Vec::new();
        for second in 0..6000 {
            let now = start + Duration::from_secs(second);
            if !has_empty_card(second) {
                schedule.postpone(now);
            } else if !schedule.is_over() && schedule.is_due(now) {
                schedule.note_failure(now);
                runs.push(second);
            }
        }
        runs
    }

    #[test]
    fn a_test_that_fails_is_run_a_few_times_and_never_between_one_pod_and_the_next() {
        assert_eq!(runs(|_| true), [0, 20, 60, 140]);
        assert_eq!(runs(|second| second > 1000)[0], 1010);
        assert!(runs(|second| second % 60 > 52).is_empty());
    }
}
