use k8s_openapi::api::core::v1::Toleration;
use tranche_api::{names::SCHEDULER, request::Allocator};

use super::compat::Peers;

/// What the administrator has chosen for admission.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Settings {
    /// A toleration, as JSON, to give every pod with a share; may be repeated
    #[arg(long = "pod-toleration", value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Toleration>(text))]
    pub tolerations: Vec<Toleration>,
    /// The allocator of a pod that does not choose one: shared or native
    #[arg(long = "pod-allocator", default_value_t)]
    pub allocator: Allocator,
    /// A scheduler that a pod with a share may name, and that is then replaced; a leading * stands for
    /// any text; may be repeated
    #[arg(long = "replace-scheduler", value_name = "NAME")]
    pub schedulers: Vec<String>,
    /// Show node autoscalers the pods that need a node, and hide those that wait for quota
    #[arg(long)]
    pub autoscaler: bool,
    #[command(flatten)]
    pub peers: Peers,
}

impl Settings {
    pub fn may_replace(&self, scheduler: &str) -> bool {
        let matches = |name: &String| {
            name.strip_prefix('*')
                .map_or(name == scheduler, |end| scheduler.ends_with(end))
        };
        ["", "default-scheduler", SCHEDULER].contains(&scheduler)
            || self.schedulers.iter().any(matches)
    }
}
