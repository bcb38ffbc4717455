//! Withdraws a card that fails, and notices when the driver or its cards are no longer those that the
//! agent started with.

#[path = "state.rs"]
mod chart;
#[path = "checkpoint.rs"]
pub mod memory;
#[path = "rescan.rs"]
pub mod newcomers;

use std::{
    collections::BTreeMap,
    convert::Infallible,
    path::PathBuf,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use nvml_wrapper::{
    EventSet,
    bitmasks::event::EventTypes,
    enums::{device::SampleValue, event::XidError},
    structs::device::FieldId,
    sys_exports::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION,
};
use tokio::sync::mpsc;
use tranche_api::{WithheldCard, names::events::CARD_FAILED};
use tranche_runtime::{EventType, Events, ObjectRef, metrics::Counts};

pub use self::chart::Fault;
use self::{
    chart::{Chart, Reading},
    memory::Remembered,
    newcomers::Newcomers,
};
use crate::{
    Options,
    driver::{Card, Driver, is_in_mig_mode},
    provider::Pools,
    report::{Reporter, Unready},
};

const PERIOD: Duration = Duration::from_secs(2);
/// A faulting program can raise errors without end.
const MOST_EVENTS: usize = 1024;
/// Of `nvmlDeviceGpuRecoveryAction_t`: reset, reboot, and drain and then reset.
const RESETS: [u32; 3] = [1, 2, 4];

/// A card that the node has, or had, and that the driver did not offer as the agent started.
pub struct Absent {
    pub index: u32,
    pub withheld: WithheldCard,
}

pub fn withheld(index: u32, uuid: String, (reason, what): &Fault) -> WithheldCard {
    WithheldCard {
        uuid,
        reason: (*reason).into(),
        message: format!("GPU {index} {what}"),
    }
}

pub fn absent(driver: &Driver, mut known: memory::Cards) -> Vec<Absent> {
    known.retain(|uuid, _| {
        driver
            .cards
            .iter()
            .all(|card| card.uuid.to_string() != *uuid)
    });
    let mut all = Vec::new();
    for card in &driver.skipped {
        let recalled = || {
            known
                .iter()
                .find(|(_, it)| it.index == card.index)
                .map(|(uuid, _)| uuid.clone())
        };
        let uuid = card.uuid.clone().or_else(recalled).unwrap_or_default();
        known.remove(&uuid);
        let fault = match card.is_mig {
            true => (WithheldCard::MIG, "is in MIG mode".into()),
            false => (
                WithheldCard::LOST,
                format!("does not answer ({})", card.why),
            ),
        };
        all.push(Absent {
            index: card.index,
            withheld: withheld(card.index, uuid, &fault),
        });
    }
    let gone = (WithheldCard::LOST, "has gone".into());
    let gone = known.into_iter().map(|(uuid, it)| Absent {
        index: it.index,
        withheld: withheld(it.index, uuid, &gone),
    });
    all.into_iter().chain(gone).collect()
}

/// The faults that the last agent knew of, by the card's index.
pub fn recalled_faults(driver: &Driver, known: &memory::Cards) -> BTreeMap<u32, Fault> {
    let fault = |card: &Card| Some((card.index, first_chart(driver, card, known).fault?));
    driver.cards.iter().filter_map(fault).collect()
}

fn first_chart(driver: &Driver, card: &Card, known: &memory::Cards) -> Chart {
    let (mut chart, now) = (Chart::default(), Instant::now());
    chart.xid = known
        .get(&card.uuid.to_string())
        .and_then(|it| Some((it.xid?, now)));
    chart.note(read(driver, card), now);
    chart
}

enum News {
    Failed(WithheldCard),
    Outdated(&'static str),
}

pub async fn run(
    pools: Arc<Pools>,
    events: &Events,
    options: &Options,
    reporter: &Reporter,
) -> Infallible {
    let (tell, mut news) = mpsc::unbounded_channel();
    let watcher = Watcher {
        pools: pools.clone(),
        node: options.node_name.clone(),
        state: options.state_dir.clone(),
        xids: reporter.metrics.xids.clone(),
        tell,
    };
    // A sick card can hold a call to NVML up for a long time.
    thread::spawn(move || watcher.run());
    while let Some(news) = news.recv().await {
        match news {
            News::Outdated(why) => reporter.start_afresh(Unready {
                reason: "Restarting",
                message: why.into(),
            }),
            News::Failed(card) => {
                let on_card: Vec<_> = {
                    let store = pools.store.lock();
                    let pods = store
                        .pods
                        .iter()
                        .filter(|(_, it)| it.ended.is_none() && it.booked.contains_key(&card.uuid));
                    pods.map(|(uid, it)| ObjectRef {
                        namespace: it.namespace.clone(),
                        name: it.name.clone(),
                        uid: uid.clone(),
                    })
                    .collect()
                };
                let note = format!("its card has been withdrawn: {}", card.message);
                for pod in on_card {
                    events
                        .publish(&pod, EventType::Warning, CARD_FAILED, &note)
                        .await;
                }
            }
        }
    }
    std::future::pending().await
}

struct Watcher {
    pools: Arc<Pools>,
    node: String,
    state: PathBuf,
    xids: Counts,
    tell: mpsc::UnboundedSender<News>,
}

impl Watcher {
    fn run(self) {
        let Pools {
            host,
            installation,
            absent,
            ..
        } = &*self.pools;
        let (driver, nvml) = (&installation.driver, host.view(&installation.files.nvml));
        let mut known = memory::recall(&self.state);
        let mut cards: Vec<_> = driver
            .cards
            .iter()
            .map(|card| {
                (
                    card,
                    subscribe(driver, card),
                    first_chart(driver, card, &known),
                )
            })
            .collect();
        let (mut newcomers, count) = (Newcomers::default(), driver.nvml.device_count().ok());
        let why = loop {
            let before = known.clone();
            for (card, events, chart) in &mut cards {
                self.examine(card, events.as_ref(), chart);
                let xid = chart.xid.map(|(xid, _)| xid);
                known.insert(
                    card.uuid.to_string(),
                    Remembered {
                        index: card.index,
                        xid,
                    },
                );
            }
            if known != before
                && let Err(error) = memory::keep(&self.state, known.clone())
            {
                tracing::warn!(%error, "cannot keep a record of the cards");
            }
            if !nvml.exists() || driver.nvml.device_count().ok() > count {
                break "the driver has changed";
            }
            let is_lost = |chart: &Chart| {
                chart
                    .fault
                    .as_ref()
                    .is_some_and(|it| it.0 == WithheldCard::LOST)
            };
            let is_awaited = !absent.is_empty() || cards.iter().any(|(.., chart)| is_lost(chart));
            let is_new = |uuid: &str| {
                cards
                    .iter()
                    .all(|(card, _, chart)| card.uuid.to_string() != uuid || is_lost(chart))
            };
            if newcomers
                .poll(&nvml, is_awaited)
                .is_some_and(|found| found.lines().any(is_new))
            {
                break "a card has come back";
            }
            thread::sleep(PERIOD);
        };
        let _ = self.tell.send(News::Outdated(why));
    }

    fn examine(&self, card: &Card, events: Option<&EventSet>, chart: &mut Chart) {
        let uuid = card.uuid.to_string();
        let events = std::iter::from_fn(|| events?.wait(0).ok()).take(MOST_EVENTS);
        for event in events {
            if let Some(XidError::Value(xid)) = event.event_data {
                self.xids.add(
                    &[
                        ("node", &self.node),
                        ("card", &uuid),
                        ("xid", &xid.to_string()),
                    ],
                    1,
                );
                chart.note_xid(xid, Instant::now());
            }
        }
        chart.note(read(&self.pools.installation.driver, card), Instant::now());
        let faults = &mut self.pools.allotment.lock().faults;
        match &chart.fault {
            None if faults.remove(&card.index).is_some() => {
                tracing::info!(card = uuid, "a card has recovered")
            }
            Some(fault)
                if faults
                    .insert(card.index, fault.clone())
                    .is_none_or(|old| old.0 != fault.0) =>
            {
                let card = withheld(card.index, uuid, fault);
                tracing::warn!(
                    card = card.uuid,
                    why = card.message,
                    "a card has been withdrawn"
                );
                if card.has_failed() {
                    let _ = self.tell.send(News::Failed(card));
                }
            }
            _ => {}
        }
    }
}

/// Each card has a set of its own, since a card that cannot be added spoils the set.
fn subscribe<'a>(driver: &'a Driver, card: &Card) -> Option<EventSet<'a>> {
    let subscribe = || {
        let (device, set) = (
            driver.nvml.device_by_index(card.index)?,
            driver.nvml.create_event_set()?,
        );
        anyhow::Ok(device.register_events(EventTypes::CRITICAL_XID_ERROR, set)?)
    };
    subscribe()
        .inspect_err(
            |error| tracing::warn!(card = %card.uuid, %error, "cannot hear of a card's errors"),
        )
        .ok()
}

fn read(driver: &Driver, card: &Card) -> Reading {
    let device = driver.nvml.device_by_index(card.index);
    match device {
        Ok(device) if is_in_mig_mode(&device) => Reading::Mig,
        device => match device.and_then(|device| device.memory_info().map(|_| device)) {
            Ok(device) => {
                let fields =
                    device.field_values_for(&[FieldId(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)]);
                Reading::NeedsReset(
                    match fields.ok().and_then(|mut all| all.pop()?.ok()?.value.ok()) {
                        Some(SampleValue::U32(action)) => Some(RESETS.contains(&action)),
                        _ => None,
                    },
                )
            }
            Err(error) => Reading::Silent(error.to_string()),
        },
    }
}
