//! Keeps the inventory current.

use std::{collections::BTreeMap, sync::Arc, thread, time::Duration};

use anyhow::Result;
use tokio::sync::{oneshot, watch};
use tranche_api::{names::NODE_CARDS, reasons::ReadyReason};
use tranche_core::Bytes;
use tranche_device_plugin::{Devices, Kubelet};

use super::{
    cards::{Inventory, update},
    compute_check::ComputeCheck,
    driver_test::{self, DriverTest, TestSetup},
    foreign_plugins::{Contested, ForeignPlugins, GRACE_PERIOD, Scan},
    health::{InitialHealth, Watcher, XidCounts},
    selection::DeviceSelection,
};
use crate::{
    conditions::NotReady,
    config::Options,
    host::{installation::Installation, libraries::Libraries},
    node::NodeInfo,
};

/// The only writer of the [`Inventory`], along with the thread that it starts.
pub struct Tracker {
    inventory: watch::Sender<Arc<Inventory>>,
    /// What the node's annotations override.
    chart_selection: DeviceSelection,
    foreign_plugins: ForeignPlugins,
    next_scan: Scan,
    test_setup: TestSetup,
    driver_test: DriverTest,
    compute_check: ComputeCheck,
}

impl Tracker {
    /// Reads the cards' health and the checkpoints, which blocks. It writes nothing.
    pub fn new(
        options: &Options,
        installation: Arc<Installation>,
        libraries: Libraries,
        node: &NodeInfo,
    ) -> Result<Self, NotReady> {
        let driver = &installation.driver;
        let state = &options.state_dir;
        let InitialHealth { faults, absent } = InitialHealth::read(driver, state);
        // A node whose cards have all failed goes on saying which they were.
        if driver.cards.is_empty() && !absent.iter().any(|card| card.withheld.has_failed()) {
            let skipped = driver.describe_skipped();
            let message = format!("the driver has no card to share. {skipped}");
            return Err(NotReady::new(ReadyReason::NoCards, message));
        }
        let expected_contested = match node.runs_nvidia_plugin {
            Some(true) => driver.cards.as_slice(),
            _ => &[],
        };
        let chart_selection = DeviceSelection::from_options(options);
        let inventory = Inventory {
            cards: driver.cards.clone(),
            absent,
            selection: chart_selection.clone(),
            contested: Contested::new(),
            faults,
            is_driver_trusted: driver_test::is_trusted(state, driver),
        };
        Ok(Self {
            inventory: watch::Sender::new(Arc::new(inventory)),
            chart_selection,
            foreign_plugins: ForeignPlugins::restore(state, &driver.cards, expected_contested),
            next_scan: Scan::Full,
            test_setup: TestSetup {
                installation,
                state: state.clone(),
                guard: libraries.guard(),
            },
            driver_test: DriverTest::default(),
            compute_check: ComputeCheck::default(),
        })
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<Inventory>> {
        self.inventory.subscribe()
    }

    pub fn inventory(&self) -> Arc<Inventory> {
        self.inventory.borrow().clone()
    }

    /// Starts checking the cards' health. The receiver is told if the agent must restart.
    pub fn watch_health(
        &self,
        xid_counts: watch::Sender<XidCounts>,
    ) -> oneshot::Receiver<NotReady> {
        let watcher = Watcher {
            installation: self.test_setup.installation.clone(),
            state: self.test_setup.state.clone(),
            inventory: self.inventory.clone(),
            xid_counts,
        };
        let (restart, receiver) = oneshot::channel();
        // Not one of the runtime's threads, which are waited for as the agent stops. A failing card
        // can hold a call to NVML up for a long time.
        thread::spawn(move || {
            let why = watcher.run();
            let _ = restart.send(NotReady::new(ReadyReason::Restarting, why));
        });
        receiver
    }

    /// Applies the node's annotations. Invalid ones leave the selection as it was.
    pub fn select(&self, node: &NodeInfo) -> Result<(), NotReady> {
        let inventory = self.inventory();
        let selection = self
            .chart_selection
            .clone()
            .with_annotations(&node.annotations, |name| inventory.has_card(name))
            .map_err(|message| NotReady::new(ReadyReason::InvalidSetting, message))?;
        update(&self.inventory, |inventory| inventory.selection = selection);
        Ok(())
    }

    /// Asks the kubelet which cards other plugins have. `published` is what other DRA drivers offer.
    pub async fn scan_plugins(
        &mut self,
        kubelet: &Kubelet,
        node: &NodeInfo,
        published: &[Devices],
    ) -> Result<()> {
        let scanned = self.try_scan(kubelet, node, published).await;
        self.next_scan = match scanned {
            Ok(()) => Scan::Incremental,
            Err(_) => Scan::Full,
        };
        self.publish_contested();
        scanned
    }

    /// Notes that the kubelet may be a new one, and goes by what was last known of other plugins.
    pub fn forget_kubelet(&mut self) {
        self.next_scan = Scan::Full;
        self.publish_contested();
    }

    /// Succeeds once the driver can be used, and meanwhile runs its self-test when that is due.
    /// Other plugins' cards must be known by now. `booked` is by the card's UUID.
    pub async fn test_driver(&mut self, booked: BTreeMap<String, Bytes>) -> Result<(), NotReady> {
        let inventory = self.inventory();
        if !inventory.is_driver_trusted() {
            self.driver_test
                .poll(&self.test_setup, inventory.clone(), booked.clone())
                .await?;
            update(&self.inventory, |inventory| {
                inventory.is_driver_trusted = true
            });
        }
        self.compute_check
            .poll(&self.test_setup, inventory, booked)
            .await
    }

    /// Whether the cards' time can be divided, or else why not. None until the driver has been tested.
    pub fn compute_support(&self) -> Option<Result<(), String>> {
        self.compute_check.outcome()
    }

    async fn try_scan(
        &mut self,
        kubelet: &Kubelet,
        node: &NodeInfo,
        published: &[Devices],
    ) -> Result<()> {
        if self.next_scan == Scan::Full {
            kubelet.check().await?;
        }
        // An administrator who has stopped the other plugin, or listed the cards, has said whose
        // they are.
        let is_decided = node.runs_nvidia_plugin == Some(false)
            || !self.chart_selection.selects_all()
            || node.annotations.contains_key(NODE_CARDS);
        let grace_period = if is_decided {
            Duration::ZERO
        } else {
            GRACE_PERIOD
        };
        let inventory = self.inventory();
        self.foreign_plugins
            .scan(
                kubelet,
                inventory.cards(),
                published,
                self.next_scan,
                grace_period,
            )
            .await
    }

    fn publish_contested(&self) {
        let contested = self.foreign_plugins.contested();
        update(&self.inventory, |inventory| inventory.contested = contested);
    }
}
