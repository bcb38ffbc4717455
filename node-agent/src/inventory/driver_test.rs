//! When and where the agent runs the self-test, which a driver that is newer than the guard must
//! pass before any container starts on it.

use std::{
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use tokio::task::{JoinHandle, spawn_blocking};
use tranche_core::Bytes;

use crate::{
    driver::{Card, Driver},
    pool_files::{make_folder, write_once},
    provider::Pools,
    report::Unready,
    self_test::{self, ROOM_NEEDED},
};

/// The pause after a failure, which doubles with each.
const FIRST_PAUSE: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(1800);
/// The reason of a node whose first test has yet to end.
pub const TESTING: &str = "SelfTesting";
const FAILED: &str = "SelfTestFailed";

/// Whether the driver needs no test. A release is tested once, since later pods may leave no room.
pub fn is_trusted(state: &Path, driver: &Driver) -> bool {
    !driver.is_newer_than_known() || mark(state, driver).exists()
}

#[derive(Default)]
pub struct DriverTrial {
    running: Option<JoinHandle<Result<()>>>,
    failure: Option<Failure>,
}

struct Failure {
    message: String,
    at: Instant,
    pause: Duration,
}

impl DriverTrial {
    /// Says why the driver cannot be used yet, and starts a test if one is due. It never waits.
    /// The pools must know by now which cards other plugins have.
    pub async fn poll(&mut self, pools: &Arc<Pools>) -> Option<Unready> {
        if let Some(test) = self.running.take_if(|test| test.is_finished()) {
            match test.await.unwrap_or_else(|panic| Err(panic.into())) {
                Ok(()) => pools.trusts_driver.store(true, Ordering::Relaxed),
                Err(error) => self.note_failure(format!("{error:#}"), Instant::now()),
            }
        }
        if pools.trusts_driver.load(Ordering::Relaxed) {
            return None;
        }
        if self.is_due(Instant::now()) {
            let Some(card) = card_for_test(pools) else {
                let message = format!("the self-test needs {ROOM_NEEDED} free on a shared card");
                return Some(Unready {
                    reason: FAILED,
                    message,
                });
            };
            let pools = pools.clone();
            self.running = Some(spawn_blocking(move || test(&pools, &card)));
        }
        Some(match &self.failure {
            Some(failure) => Unready {
                reason: FAILED,
                message: failure.message.clone(),
            },
            None => Unready {
                reason: TESTING,
                message: "the guard is being tested with this driver".into(),
            },
        })
    }

    fn is_due(&self, now: Instant) -> bool {
        self.running.is_none()
            && self
                .failure
                .as_ref()
                .is_none_or(|failure| now - failure.at >= failure.pause)
    }

    fn note_failure(&mut self, message: String, at: Instant) {
        let pause = self
            .failure
            .as_ref()
            .map_or(FIRST_PAUSE, |last| LONGEST_PAUSE.min(2 * last.pause));
        tracing::warn!(
            error = message,
            retry_in_seconds = pause.as_secs(),
            "the self-test failed"
        );
        self.failure = Some(Failure { message, at, pause });
    }
}

/// The shared card with the most memory that is neither in use nor booked, if that is enough.
fn card_for_test(pools: &Pools) -> Option<Card> {
    let (driver, allotment) = (&pools.installation.driver, pools.allotment.lock().clone());
    let with_room = |card: &Card| {
        let (uuid, used) = (card.uuid.to_string(), driver.used(card).ok()?);
        let store = pools.store.lock();
        let live = store.pods.values().filter(|record| record.is_live());
        let booked = Bytes(live.filter_map(|record| record.booked.get(&uuid)).sum());
        Some(Card {
            free: card.usable - used.max(booked),
            ..card.clone()
        })
    };
    let shared = driver
        .cards
        .iter()
        .filter(|card| allotment.withheld(card).is_none());
    shared
        .filter_map(with_room)
        .filter(|card| card.free >= ROOM_NEEDED)
        .max_by_key(|card| card.free)
}

fn test(pools: &Pools, card: &Card) -> Result<()> {
    let (state, guard) = {
        let store = pools.store.lock();
        (store.root.clone(), store.libraries.guard())
    };
    let driver = &pools.installation.driver;
    make_folder(&state.join("tested"))?;
    let folder = tempfile::tempdir_in(state.join("tested"))?;
    // Not the driver's whole folder, which may hold another C library than ours.
    for (name, file) in &pools.installation.files.libraries {
        symlink(pools.host.view(file), folder.path().join(name))?;
    }
    self_test::run_on(driver, card, guard, folder.path())
        .with_context(|| format!("the guard cannot be trusted with driver {}", driver.version))?;
    Ok(write_once(&mark(&state, driver), &[], 0o644)?)
}

fn mark(state: &Path, driver: &Driver) -> PathBuf {
    state.join("tested").join(driver.version.replace('/', "-"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_test_that_keeps_failing_is_run_ever_less_often() {
        let (mut trial, start, mut runs) = (DriverTrial::default(), Instant::now(), Vec::new());
        for second in 0..6000 {
            let now = start + Duration::from_secs(second);
            if trial.is_due(now) {
                trial.note_failure(String::new(), now);
                runs.push(second);
            }
        }
        assert_eq!(runs, [0, 30, 90, 210, 450, 930, 1890, 3690, 5490]);
    }
}
