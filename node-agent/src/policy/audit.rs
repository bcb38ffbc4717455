//! Evaluates each sample.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Instant};

use tokio::sync::watch;
use tranche_api::PodWithoutShare;
use tranche_core::Bytes;

use super::{
    evaluator::Evaluator, limit_status::LimitStatus, unbooked_use::UnbookedUse,
    without_share::WithoutShare,
};
use crate::{
    channels::next,
    monitor::{Sample, TimedSample},
};

/// A sample, and what it means after those that came before it.
pub struct Evaluation {
    pub at: Instant,
    pub sample: Arc<Sample>,
    /// One for each pod that has started, and for each that uses a shared card with no share.
    pub statuses: Vec<LimitStatus>,
    pub pods_without_share: Vec<PodWithoutShare>,
    /// By the card's UUID.
    pub unbooked_use: BTreeMap<String, Bytes>,
}

pub async fn run(
    mut samples: watch::Receiver<Option<TimedSample>>,
    evaluations: &watch::Sender<Option<Arc<Evaluation>>>,
) -> Infallible {
    let mut evaluator = Evaluator::default();
    let mut without_share = WithoutShare::default();
    let mut unbooked_use = UnbookedUse::default();
    loop {
        let TimedSample { at, sample } = next(&mut samples).await;
        let mut statuses = evaluator.evaluate(&sample, at);
        let (pods_without_share, their_statuses) = without_share.evaluate(&sample, at);
        statuses.extend(their_statuses);
        evaluations.send_replace(Some(Arc::new(Evaluation {
            at,
            statuses,
            pods_without_share,
            unbooked_use: unbooked_use.observe(&sample, at),
            sample,
        })));
    }
}
