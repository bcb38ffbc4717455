//! The operator's flags, and the settings that each of its parts gets from them.

use std::{net::SocketAddr, time::Duration};

use tranche_core::{Policy, elastic::Oversubscription};
use tranche_scheduler::Settings;

use crate::{controllers, leader, webhook};

/// The options of `tranche operator`.
#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// Name of the webhook's Service, Secret and configurations, and of the scheduler's Lease
    #[arg(long, default_value = "tranche")]
    name: String,
    /// This pod's host name, which its scheduler writes in the Lease as the holder
    #[arg(long, env = "HOSTNAME")]
    identity: String,
    /// Serve only the webhook, and neither place pods nor open the extender's port
    #[arg(long)]
    pub(crate) webhook_only: bool,
    /// Where the webhook listens
    #[arg(long, default_value = "[::]:10250")]
    webhook_address: SocketAddr,
    /// Where the scheduler's extender listens; it has no authentication, so keep it on loopback
    #[arg(long, default_value = "127.0.0.1:8888")]
    pub(crate) extender_address: SocketAddr,
    /// Where /metrics, /livez and /readyz are served
    #[arg(long, default_value = "[::]:8080")]
    pub(crate) health_address: SocketAddr,
    /// Where this replica's scheduler serves /livez, which /livez/scheduler passes on
    #[arg(long, default_value = "127.0.0.1:10259")]
    pub(crate) scheduler_address: SocketAddr,
    /// How long each of the webhook's certificates lasts
    #[arg(long, default_value = "90days", value_parser = webhook::parse_lifetime)]
    certificate_lifetime: Duration,
    /// Serve the certificate in this Secret of type kubernetes.io/tls instead of making one. Another
    /// program, such as cert-manager, must renew it and set the webhook's caBundle
    #[arg(long, value_name = "NAME")]
    tls_secret: Option<String>,
    #[command(flatten)]
    driver_upgrades: controllers::DriverUpgrades,
    /// How long a card is Unhealthy or Lost before its Deployment and StatefulSet pods are evicted
    #[arg(long, default_value = "6m", value_parser = humantime::parse_duration)]
    evict_from_failed_card_after: Duration,
    /// The policy of a pod that does not choose one: pack or spread
    #[arg(long, default_value_t)]
    pod_policy: Policy,
    /// How many times a card's capacity the limits of its pods may add up to
    #[arg(long, default_value_t)]
    max_oversubscription: Oversubscription,
    /// How long there is no room to wake a parked Deployment or StatefulSet pod before it is evicted
    #[arg(long, default_value = "10m", value_parser = humantime::parse_duration)]
    evict_with_no_room_after: Duration,
    #[command(flatten)]
    admission: webhook::Settings,
}

impl Options {
    pub(crate) fn webhook_config(&self) -> webhook::Config {
        webhook::Config {
            name: self.name.clone(),
            address: self.webhook_address,
            certificate_lifetime: self.certificate_lifetime,
            tls_secret: self.tls_secret.clone(),
            admission: self.admission.clone(),
        }
    }

    pub(crate) fn leader_config(&self) -> leader::Config {
        leader::Config {
            name: self.name.clone(),
            identity: self.identity.clone(),
            placement: Settings {
                default_policy: self.pod_policy,
                max_oversubscription: self.max_oversubscription,
            },
            default_quota: self.admission.default_quota.clone(),
            timing: leader::Timing::default(),
        }
    }

    pub(crate) fn controllers_config(&self) -> controllers::Config {
        let autoscaler = if self.admission.autoscaler {
            controllers::Autoscaler::Present
        } else {
            controllers::Autoscaler::Absent
        };
        controllers::Config {
            driver_upgrades: self.driver_upgrades,
            failed_card_grace: self.evict_from_failed_card_after,
            no_room_grace: self.evict_with_no_room_after,
            autoscaler,
            keeps_schedulers: !self.admission.compat.kept_schedulers.is_empty(),
        }
    }
}
