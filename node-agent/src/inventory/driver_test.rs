//! When and where the agent runs the self-test, which a driver that is newer than the guard must
//! pass before any container starts on it.

use std::{
    collections::BTreeMap,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use tempfile::TempDir;
use tokio::task::{JoinHandle, spawn_blocking};
use tranche_api::reasons::ReadyReason;
use tranche_core::Bytes;

use super::cards::Inventory;
use crate::{
    blocking::unblock,
    conditions::NotReady,
    host::{
        driver::{Card, Driver},
        installation::Installation,
        pool_files::{make_folder, write_once},
        self_test::{self, FREE_MEMORY_NEEDED},
    },
    state_dir::layout::TESTED_DRIVERS,
};

/// The pause after a failure, which doubles with each.
const INITIAL_BACKOFF: Duration = Duration::from_secs(30);
const MAX_BACKOFF: Duration = Duration::from_secs(1800);

/// Whether the driver needs no test. A release is tested once, since later pods may leave no room.
pub fn is_trusted(state: &Path, driver: &Driver) -> bool {
    !driver.is_newer_than_known() || mark(state, driver).exists()
}

/// What a test is run with.
#[derive(Clone)]
pub struct TestSetup {
    pub installation: Arc<Installation>,
    pub state: PathBuf,
    pub guard: &'static [u8],
}

#[derive(Default)]
pub struct DriverTest {
    running: Option<JoinHandle<Result<()>>>,
    failure: Option<Failure>,
}

struct Failure {
    message: String,
    at: Instant,
    backoff: Duration,
}

impl DriverTest {
    /// Succeeds if a test has just passed. Otherwise it starts one if that is due, and does not
    /// wait for it. `booked` is by the card's UUID.
    pub async fn poll(
        &mut self,
        setup: &TestSetup,
        inventory: Arc<Inventory>,
        booked: BTreeMap<String, Bytes>,
    ) -> Result<(), NotReady> {
        if let Some(test) = self.running.take_if(|test| test.is_finished()) {
            match test.await.unwrap_or_else(|panic| Err(panic.into())) {
                Ok(()) => return Ok(()),
                Err(error) => self.note_failure(format!("{error:#}"), Instant::now()),
            }
        }
        if self.is_due(Instant::now()) {
            let installation = setup.installation.clone();
            let choose =
                move || choose_card(&installation.driver, inventory.shared_cards(), &booked);
            let Some(card) = unblock(choose).await else {
                let message = format!(
                    "this driver is newer than Tranche knows, and its self-test needs \
                     {FREE_MEMORY_NEEDED} free on a shared card"
                );
                return Err(NotReady::new(ReadyReason::SelfTestFailed, message));
            };
            let setup = setup.clone();
            self.running = Some(spawn_blocking(move || setup.run_on(&card)));
        }
        Err(match &self.failure {
            Some(failure) => NotReady::new(ReadyReason::SelfTestFailed, &failure.message),
            None => NotReady::new(
                ReadyReason::SelfTesting,
                "the agent is testing whether limits hold with this driver",
            ),
        })
    }

    fn is_due(&self, now: Instant) -> bool {
        let has_waited = |failure: &Failure| now - failure.at >= failure.backoff;
        self.running.is_none() && self.failure.as_ref().is_none_or(has_waited)
    }

    fn note_failure(&mut self, message: String, at: Instant) {
        let backoff = match &self.failure {
            Some(last) => MAX_BACKOFF.min(2 * last.backoff),
            None => INITIAL_BACKOFF,
        };
        tracing::warn!(
            error = message,
            retry_in_seconds = backoff.as_secs(),
            "the self-test failed"
        );
        self.failure = Some(Failure {
            message,
            at,
            backoff,
        });
    }
}

/// The card with the most memory that is neither in use nor booked, if that is enough.
pub(super) fn choose_card<'a>(
    driver: &Driver,
    cards: impl Iterator<Item = &'a Card>,
    booked: &BTreeMap<String, Bytes>,
) -> Option<Card> {
    let with_free_memory = |card: &Card| {
        let used = driver.used(card).ok()?;
        let booked = booked.get(&card.uuid.to_string()).copied();
        Some(Card {
            free: card.usable - used.max(booked.unwrap_or_default()),
            ..card.clone()
        })
    };
    cards
        .filter_map(with_free_memory)
        .filter(|card| card.free >= FREE_MEMORY_NEEDED)
        .max_by_key(|card| card.free)
}

impl TestSetup {
    fn run_on(&self, card: &Card) -> Result<()> {
        let driver = &self.installation.driver;
        self_test::run_on(driver, card, self.guard, self.new_folder()?.path()).with_context(
            || {
                format!(
                    "Tranche's self-test did not pass with driver {}",
                    driver.version
                )
            },
        )?;
        Ok(write_once(&mark(&self.state, driver), &[], 0o644)?)
    }

    /// A folder for a test's pool, in which its process finds the driver's libraries.
    pub(super) fn new_folder(&self) -> Result<TempDir> {
        let Installation { host, files, .. } = &*self.installation;
        let tested = self.state.join(TESTED_DRIVERS);
        make_folder(&tested)?;
        let folder = tempfile::tempdir_in(tested)?;
        // Not the driver's whole folder, which may hold another C library than ours.
        for library in &files.libraries {
            symlink(host.view(&library.file), folder.path().join(&library.name))?;
        }
        Ok(folder)
    }
}

pub(super) fn mark(state: &Path, driver: &Driver) -> PathBuf {
    state
        .join(TESTED_DRIVERS)
        .join(driver.version.replace('/', "-"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_test_that_keeps_failing_is_run_ever_less_often() {
        let mut test = DriverTest::default();
        let start = Instant::now();
        let mut runs = Vec::new();
        for second in 0..6000 {
            let now = start + Duration::from_secs(second);
            if test.is_due(now) {
                test.note_failure(String::new(), now);
                runs.push(second);
            }
        }
        assert_eq!(runs, [0, 30, 90, 210, 450, 930, 1890, 3690, 5490]);
    }
}
