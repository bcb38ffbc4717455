//! The operator's flags that affect admission.

use k8s_openapi::api::core::v1::Toleration;
use tranche_api::{names::SCHEDULER, request::Allocator};

use super::compat::CompatSettings;

/// What the administrator has chosen for admission.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Settings {
    /// A toleration, as JSON, to add to every pod with a share; may be repeated
    #[arg(long = "pod-toleration", value_name = "JSON", value_parser = parse_toleration)]
    pub tolerations: Vec<Toleration>,
    /// The allocator of a pod that does not choose one: shared or native
    #[arg(long = "pod-allocator", default_value_t)]
    pub allocator: Allocator,
    /// A schedulerName that is replaced with Tranche's in a pod with a share, instead of being
    /// refused; a leading * matches any text; may be repeated
    #[arg(long = "replace-scheduler", value_name = "NAME")]
    pub replaced_schedulers: Vec<String>,
    /// Work with a node autoscaler: show it the pods that need a new node, and hide the pods that
    /// are waiting for quota
    #[arg(long)]
    pub autoscaler: bool,
    #[command(flatten)]
    pub compat: CompatSettings,
}

impl Settings {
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

fn parse_toleration(text: &str) -> serde_json::Result<Toleration> {
    serde_json::from_str(text)
}
