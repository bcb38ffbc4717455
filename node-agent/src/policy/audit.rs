//! The audit: compares what NVML says that each pod holds with its booking and its ledgers.
//!
//! The guard stops ordinary programs. This catches those that get round it, and pods that take
//! a shared card with no share at all.

#[path = "../host/cgroup.rs"]
mod cgroup;
#[path = "../host/cgroup_limit.rs"]
mod driver_limit;
#[path = "evaluator.rs"]
mod judge;
#[path = "enforce.rs"]
mod notify;
#[path = "../monitor/pace.rs"]
mod pace;
#[path = "../monitor/pod_sample.rs"]
mod pod_sample;
#[path = "../monitor/pod_info.rs"]
mod profiles;
#[path = "../status/refusal_events.rs"]
mod refusals;
#[path = "../monitor/sample.rs"]
mod sample;
#[path = "../status/usage.rs"]
mod usage;
#[path = "limit_status.rs"]
mod verdict;
#[path = "without_share.rs"]
mod without_share;

use std::{
    collections::BTreeSet,
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use kube::Client;
use tokio::{sync::watch, task::spawn_blocking, time::sleep};
use tranche_api::PodUse;
use tranche_device_plugin::Kubelet;
use tranche_runtime::Events;

pub use self::{cgroup::of_process, sample::Sample, usage::Uses, verdict::Verdict};
use self::{
    judge::Judge, notify::Notifier, profiles::Profiles, sample::Sampler, usage::Usage,
    without_share::WithoutShare,
};
use crate::{Options, metrics::Audited, provider::Pools, report::Reporter};

const PERIOD: Duration = Duration::from_millis(400);

pub async fn run(
    pools: Arc<Pools>,
    client: Client,
    events: &Events,
    kubelet: &Kubelet,
    options: &Options,
    reporter: &Reporter,
) -> Infallible {
    // Apart, so that a slow API server delays no sample.
    let (set_verdicts, verdicts) = watch::channel(Vec::new());
    let (set_refused, refused) = watch::channel(Vec::new());
    let (set_unknown, unknown) = watch::channel(BTreeSet::new());
    let profiles = Arc::new(Profiles::default());
    let notifier = Notifier::new(client.clone(), events, options, &reporter.metrics.evictions);
    let watch = async {
        let sampler = Sampler::new(pools.clone(), profiles.clone());
        let sampler = Arc::new(parking_lot::Mutex::new(sampler));
        let (mut judge, mut usage) = (Judge::default(), Usage::default());
        let mut without_share = WithoutShare::default();
        loop {
            let (sampler, doubt) = (sampler.clone(), judge.doubt().max(without_share.doubt()));
            if let Ok(Some(sample)) =
                spawn_blocking(move || sampler.lock().take_if_due(doubt)).await
            {
                let at = Instant::now();
                reporter.found_unbooked_use(judge.unbooked_use(&sample, at));
                set_unknown.send_replace(sample.unknown.clone());
                let (listed, their_verdicts) = without_share.judge(&sample, at);
                usage.note(&sample, listed);
                let (pods, verdicts) = (usage.pods(), judge.verdicts(&sample, at));
                let was_refused = |pod: &&PodUse| pod.grants.iter().any(|grant| grant.refusals > 0);
                set_refused.send_replace(pods.iter().filter(was_refused).cloned().collect());
                set_verdicts.send_replace([verdicts.clone(), their_verdicts].concat());
                *reporter.metrics.audited.lock() = Some(Audited {
                    at,
                    sample,
                    pods,
                    verdicts,
                });
            }
            if let Some(uses) = usage.news(Instant::now()) {
                reporter.found_use(uses);
            }
            sleep(PERIOD).await;
        }
    };
    let cards = &pools.installation.driver.cards;
    tokio::select! {
        never = watch => never,
        never = notifier.run(kubelet, verdicts) => never,
        never = profiles::look_up(client, kubelet, cards, &profiles, unknown) => never,
        never = refusals::tell(&pools, events, refused) => never,
    }
}
