//! Finding the cards that other device plugins and DRA drivers have.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::Result;
use tranche_api::names::WHOLE_CARDS;
use tranche_device_plugin::{Devices, Kubelet, PLUGIN_FOLDER, has_other_plugins};

use crate::{
    blocking::unblock,
    host::{driver::Card, pool_files},
    state_dir::layout::{CONTESTED_CHECKPOINT, CONTESTED_SIGNATURE},
};

/// How long a plugin that is not there keeps its cards. It may be restarting, or yet to start.
pub const GRACE_PERIOD: Duration = Duration::from_secs(120);
const FIRST_LINE: &str = "tranche-contested 1";

/// By the card's index: the resource under which another plugin offers it, or has handed it out.
pub type Contested = BTreeMap<u32, String>;

/// How much to ask of the kubelet.
#[derive(Clone, Copy, PartialEq)]
pub enum Scan {
    /// Everything, because this kubelet has not been asked before.
    Full,
    /// Only what may have changed.
    Incremental,
}

/// When another plugin was last seen to have a card.
struct Sighting {
    resource: String,
    at: Instant,
}

pub struct ForeignPlugins {
    path: PathBuf,
    /// By the card's index.
    seen: BTreeMap<u32, Sighting>,
    /// What the checkpoint is known to hold.
    saved: Option<String>,
    /// Whether a later release wrote the checkpoint, which is then left for it.
    is_of_later_version: bool,
}

impl ForeignPlugins {
    /// Reads what the last agent saw. If there is no checkpoint, as on a new node, the `expected`
    /// cards are taken to be another plugin's.
    pub fn restore(state: &Path, cards: &[Card], expected: &[Card]) -> Self {
        let path = state.join(CONTESTED_CHECKPOINT);
        let text = fs::read_to_string(&path).unwrap_or_default();
        let is_readable = text.lines().next() == Some(FIRST_LINE);
        let mut seen = BTreeMap::new();
        for card in cards {
            let resource = if is_readable {
                let prefix = format!("{} ", card.uuid);
                text.lines().find_map(|line| line.strip_prefix(&prefix))
            } else {
                expected.contains(card).then_some(WHOLE_CARDS)
            };
            if let Some(resource) = resource {
                seen.insert(card.index, Sighting::now(resource.into()));
            }
        }
        Self {
            path,
            seen,
            is_of_later_version: !is_readable && text.starts_with(CONTESTED_SIGNATURE),
            saved: is_readable.then_some(text),
        }
    }

    pub fn contested(&self) -> Contested {
        self.seen
            .iter()
            .map(|(index, sighting)| (*index, sighting.resource.clone()))
            .collect()
    }

    /// Asks the kubelet, if anything may have changed. A plugin that has stopped keeps its cards
    /// for `grace_period`. `published` is what other DRA drivers offer.
    pub async fn scan(
        &mut self,
        kubelet: &Kubelet,
        cards: &[Card],
        published: &[Devices],
        scan: Scan,
        grace_period: Duration,
    ) -> Result<()> {
        if scan == Scan::Incremental
            && self.seen.is_empty()
            && published.is_empty()
            && !has_other_plugins(Path::new(PLUGIN_FOLDER))
        {
            return Ok(());
        }
        let mut found = among(cards, &kubelet.advertised_by_others().await?);
        found.extend(among(cards, published));
        if scan == Scan::Full || self.seen.keys().any(|index| !found.contains_key(index)) {
            found.extend(among(cards, &kubelet.held_from_others().await?));
        }
        self.seen
            .retain(|_, sighting| sighting.at.elapsed() < grace_period);
        for (index, resource) in found {
            self.seen.insert(index, Sighting::now(resource));
        }
        self.save(cards).await;
        Ok(())
    }

    async fn save(&mut self, cards: &[Card]) {
        let mut text = format!("{FIRST_LINE}\n");
        for card in cards {
            if let Some(sighting) = self.seen.get(&card.index) {
                text += &format!("{} {}\n", card.uuid, sighting.resource);
            }
        }
        if self.is_of_later_version || self.saved.as_ref() == Some(&text) {
            return;
        }
        let path = self.path.clone();
        let write = move || pool_files::replace(&path, text.as_bytes(), 0o600).map(|()| text);
        // Without the file, only the grace period after a restart is lost.
        if let Ok(text) = unblock(write).await {
            self.saved = Some(text);
        }
    }
}

impl Sighting {
    fn now(resource: String) -> Self {
        Self {
            resource,
            at: Instant::now(),
        }
    }
}

/// Those of the cards that may be among these devices.
fn among(cards: &[Card], all_devices: &[Devices]) -> Contested {
    let mut contested = Contested::new();
    for card in cards {
        if let Some(devices) = all_devices
            .iter()
            .find(|devices| may_name_card(devices, card))
        {
            contested.insert(card.index, devices.resource_name.clone());
        }
    }
    contested
}

/// NVIDIA's plugin and its forks name a card by its UUID, with a suffix for each replica. GKE's
/// names it by its device file. Any other name under NVIDIA's resource could be any card.
pub fn may_name_card(devices: &Devices, card: &Card) -> bool {
    devices.device_ids.iter().any(|id| {
        if id.starts_with("GPU-") || id.starts_with("MIG-") {
            return id.starts_with(&card.uuid.to_string());
        }
        match device_minor(id) {
            Some(minor) => minor == card.minor,
            None => devices.resource_name.starts_with(WHOLE_CARDS),
        }
    })
}

/// The N of `nvidiaN` or `nvidiaN/...`.
fn device_minor(id: &str) -> Option<u32> {
    id.strip_prefix("nvidia")?.split('/').next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::{driver::tests::cards, root::tests::node_with};

    #[test]
    fn each_plugins_names_for_a_card_are_known() {
        let second = cards()[1].uuid.to_string();
        for (resource, id, expected) in [
            ("nvidia.com/gpu", second.clone(), vec![1]),
            ("nvidia.com/gpu.shared", format!("{second}::3"), vec![1]),
            ("aliyun.com/gpu-mem", format!("{second}-_-0"), vec![1]),
            ("nvidia.com/gpu", "nvidia2/vgpu0".into(), vec![1]),
            ("nvidia.com/gpu", "MIG-1234".into(), vec![]),
            ("nvidia.com/gpu", "mystery".into(), vec![0, 1, 2]),
            ("nvidia.com/hostdev", "0000:3b:00.0".into(), vec![]),
        ] {
            let devices = [Devices {
                resource_name: resource.into(),
                device_ids: vec![id],
            }];
            assert_eq!(
                among(&cards(), &devices).into_keys().collect::<Vec<_>>(),
                expected
            );
        }
    }

    #[tokio::test]
    async fn only_a_record_of_a_later_version_is_kept() {
        for (before, after) in [
            ("tranche-contested 2", "tranche-contested 2"),
            ("", FIRST_LINE),
        ] {
            let (root, host) = node_with(&[("/contested", before)]);
            let mut plugins = ForeignPlugins::restore(root.path(), &cards(), &[]);
            plugins.save(&cards()).await;
            assert_eq!(host.read("/contested").unwrap().trim(), after);
        }
    }

    #[test]
    fn a_plugin_is_waited_for_on_a_new_node_and_where_it_was_before() {
        let waited = |files: &[(&str, &str)], expected: &[Card]| {
            let (root, _) = node_with(files);
            ForeignPlugins::restore(root.path(), &cards(), expected)
                .contested()
                .into_keys()
                .collect::<Vec<_>>()
        };
        let version_1 =
            "tranche-contested 1\nGPU-00000000-0000-0000-0000-000000000002 nvidia.com/gpu\n";
        assert_eq!(waited(&[("/contested", version_1)], &cards()), [2]);
        assert_eq!(waited(&[], &cards()), [0, 1, 2]);
        assert_eq!(waited(&[], &[]), [0; 0]);
    }
}
