//! When a controller makes its next pass.

use std::time::Duration;

use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

/// The longest that an idle controller sleeps. Reservations and other deadlines expire with no signal.
const RESYNC_PERIOD: Duration = Duration::from_secs(10);

/// Wakes a controller after a change, but not so often that a burst of changes keeps the scheduler locked.
pub struct Trigger {
    /// Unlike a `Notify`, this remembers for each controller a change that came during its pass.
    changes: watch::Receiver<()>,
    min_interval: Duration,
    resync_period: Duration,
}

impl Trigger {
    pub fn new(changes: &watch::Sender<()>, min_interval: Duration) -> Self {
        Self {
            changes: changes.subscribe(),
            min_interval,
            resync_period: RESYNC_PERIOD,
        }
    }

    pub fn with_resync_period(self, resync_period: Duration) -> Self {
        Self {
            resync_period,
            ..self
        }
    }

    /// Waits for the next pass, after one that found nothing to do.
    pub async fn next_change(&mut self) {
        sleep(self.min_interval).await;
        let rest = self.resync_period.saturating_sub(self.min_interval);
        // A change and a resync both lead to a pass, so it does not matter which came.
        let _ = timeout(rest, self.changes.changed()).await;
    }

    /// Waits for the next pass, after one that found work. That work may have failed or been put off, so
    /// the pass comes whether or not anything changes.
    pub async fn next_interval(&mut self) {
        sleep(self.min_interval).await;
        self.changes.mark_unchanged();
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    const INTERVAL: Duration = Duration::from_millis(10);

    #[tokio::test]
    async fn changes_during_a_pass_lead_to_exactly_one_more() {
        let changes = watch::Sender::new(());
        let mut trigger = Trigger::new(&changes, INTERVAL);
        changes.send_replace(());
        changes.send_replace(());
        let began = Instant::now();
        trigger.next_change().await;
        assert!((INTERVAL..RESYNC_PERIOD / 2).contains(&began.elapsed()));
        assert!(timeout(INTERVAL * 5, trigger.next_change()).await.is_err());
    }

    #[tokio::test]
    async fn retries_and_resyncs_need_no_change() {
        let changes = watch::Sender::new(());
        let began = Instant::now();
        Trigger::new(&changes, INTERVAL).next_interval().await;
        let mut resyncing = Trigger::new(&changes, INTERVAL).with_resync_period(INTERVAL * 2);
        resyncing.next_change().await;
        assert!((INTERVAL * 3..RESYNC_PERIOD / 2).contains(&began.elapsed()));
    }
}
