//! The audit: compares what NVML says that each pod holds with its booking and its ledgers.
//!
//! The guard stops ordinary programs. This catches those that get round it.

mod cgroup;
mod driver_limit;
mod judge;
mod notify;
mod sample;
mod usage;

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use kube::Client;
use tokio::{sync::watch, task::spawn_blocking, time::sleep};
use tranche_device_plugin::Kubelet;

use self::{judge::Judge, notify::Notifier, sample::Sampler, usage::Usage};
use crate::{Options, provider::Pools, report::Reporter};

const PERIOD: Duration = Duration::from_millis(400);

pub async fn run(
    pools: Arc<Pools>,
    client: Client,
    kubelet: &Kubelet,
    options: &Options,
    reporter: &Reporter,
) -> Infallible {
    // Apart, so that a slow API server delays no sample.
    let (publish, verdicts) = watch::channel(Vec::new());
    let notify = Notifier::new(client, options).run(kubelet, verdicts);
    let watch = async {
        let sampler = Arc::new(parking_lot::Mutex::new(Sampler::new(pools)));
        let (mut judge, mut usage) = (Judge::default(), Usage::default());
        loop {
            let sampler = sampler.clone();
            if let Ok(sample) = spawn_blocking(move || sampler.lock().take()).await {
                reporter.found_unbooked_use(judge.unbooked_use(&sample, Instant::now()));
                if let Some(pods) = usage.news(&sample, Instant::now()) {
                    reporter.found_use(pods);
                }
                publish.send_replace(judge.verdicts(sample, Instant::now()));
            }
            sleep(PERIOD).await;
        }
    };
    tokio::select! {
        never = watch => never,
        never = notify => never,
    }
}
