//! The operator's flags that affect admission.

use k8s_openapi::api::core::v1::Toleration;
use serde::de::DeserializeOwned;
use tranche_api::{
    GpuMemoryQuotaSpec, Rules, delivery::Delivery, names::SCHEDULER, request::Allocator,
};

use super::compat::CompatSettings;

/// What the administrator has chosen for admission.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Settings {
    /// A toleration, as JSON, to add to every pod with a share; may be repeated
    #[arg(long = "pod-toleration", value_name = "JSON", value_parser = parse_json::<Toleration>)]
    pub tolerations: Vec<Toleration>,
    /// The allocator of a pod that does not choose one: shared or native
    #[arg(long = "pod-allocator", default_value_t)]
    pub allocator: Allocator,
    /// How new pods get their shares: device-plugin or dra
    #[arg(long, default_value_t)]
    pub delivery: Delivery,
    /// A schedulerName that is replaced with Tranche's in a pod with a share, instead of being
    /// refused; a leading * matches any text; may be repeated
    #[arg(long = "replace-scheduler", value_name = "NAME")]
    pub replaced_schedulers: Vec<String>,
    /// Work with a node autoscaler: show it the pods that need a new node, and hide the pods that
    /// are waiting for quota
    #[arg(long)]
    pub autoscaler: bool,
    /// The agents' flag of the same name, by which a pod's liveness probe is judged
    #[arg(long, default_value_t = 30)]
    pub turn_seconds: u32,
    /// The spec, as JSON, of a quota for each namespace that has none and is in no team
    #[arg(long, value_name = "JSON", value_parser = parse_json::<GpuMemoryQuotaSpec>)]
    pub default_quota: Option<GpuMemoryQuotaSpec>,
    #[command(flatten)]
    pub compat: CompatSettings,
}

impl Settings {
    /// Those of the default quota, if there is a valid one.
    pub fn default_rules(&self) -> Option<Rules> {
        Rules::read(self.default_quota.as_ref()?).ok()
    }

    /// Whether a pod that names this scheduler keeps it. Only with DRA does the kubelet wait for the
    /// placement, which then comes after the bind.
    pub fn keeps(&self, scheduler: Option<&str>) -> bool {
        self.delivery == Delivery::Dra && self.compat.keeps(scheduler)
    }

    /// Whether a pod that names this scheduler may be handed to Tranche's instead.
    pub fn may_replace(&self, scheduler: &str) -> bool {
        let matches = |pattern: &String| match pattern.strip_prefix('*') {
            Some(suffix) => scheduler.ends_with(suffix),
            None => pattern == scheduler,
        };
        ["", "default-scheduler", SCHEDULER].contains(&scheduler)
            || self.replaced_schedulers.iter().any(matches)
    }
}

fn parse_json<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(text)
}
