//! The leader's settings.

use std::time::Duration;

use backon::ConstantBuilder;
use tranche_api::GpuMemoryQuotaSpec;
use tranche_scheduler::Settings;

#[derive(Clone)]
pub struct Config {
    /// The name of the Lease, and of the Helm release's other objects.
    pub name: String,
    /// The name of this replica's pod, which is also its host name.
    pub identity: String,
    pub placement: Settings,
    /// The quota of each namespace that has none, and is in no team.
    pub default_quota: Option<GpuMemoryQuotaSpec>,
    pub timing: Timing,
}

/// The times that fencing and retries depend on. They are not flags, because a new leader must wait
/// out the `confirmation_ttl` of the one before it, which may be of another release.
#[derive(Clone, Copy)]
pub struct Timing {
    /// How long the leader may write after the API server has confirmed that it holds the Lease.
    pub confirmation_ttl: Duration,
    /// The pause before a request that has failed is sent again.
    pub retry_interval: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        Self {
            confirmation_ttl: Duration::from_secs(5),
            retry_interval: Duration::from_secs(1),
        }
    }
}

impl Timing {
    /// Retries for ever. The pause does not grow, because pods are waiting for the outcome.
    pub fn backoff(self) -> ConstantBuilder {
        ConstantBuilder::new()
            .with_delay(self.retry_interval)
            .without_max_times()
    }
}
