//! Finding the cards that other device plugins have.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::Result;
use tranche_api::names::WHOLE_CARDS;
use tranche_device_plugin::{ContainerDevices, Kubelet, has_other_plugins};

use crate::{PLUGIN_FOLDER, driver::Card, pool_files};

/// How long a plugin that is not there keeps its cards. It may be restarting, or yet to start.
const GRACE: Duration = Duration::from_secs(120);
const FILE: &str = "contested";
const FIRST_LINE: &str = "tranche-contested 1";

/// By the card's index: the resource under which another plugin offers it, or has handed it out.
pub type Contested = BTreeMap<u32, String>;

/// Whether a path is the record of them, of any version.
pub fn is_record(path: &Path) -> bool {
    path.ends_with(FILE)
        && fs::read_to_string(path).is_ok_and(|text| text.starts_with("tranche-contested "))
}

pub struct Neighbours {
    path: PathBuf,
    /// Each with when it was last seen to be so.
    seen: BTreeMap<u32, (String, Instant)>,
    saved: Option<String>,
    /// Whether a later release wrote the record, which is then left for it.
    is_of_later_version: bool,
}

impl Neighbours {
    /// Recalls what the last agent saw. On a new node, `is_expected` says if a plugin is to come.
    pub fn recall(state: &Path, cards: &[Card], is_expected: bool) -> Self {
        let (path, now) = (state.join(FILE), Instant::now());
        let saved = fs::read_to_string(&path)
            .ok()
            .filter(|text| text.lines().next() == Some(FIRST_LINE));
        let resource = |card: &Card| match &saved {
            Some(text) => text
                .lines()
                .find_map(|line| line.strip_prefix(&format!("{} ", card.uuid))),
            None => is_expected.then_some(WHOLE_CARDS),
        };
        let seen = cards
            .iter()
            .filter_map(|card| Some((card.index, (resource(card)?.into(), now))))
            .collect();
        Self {
            is_of_later_version: saved.is_none() && is_record(&path),
            path,
            seen,
            saved,
        }
    }

    pub fn contested(&self) -> Contested {
        self.seen
            .iter()
            .map(|(card, (resource, _))| (*card, resource.clone()))
            .collect()
    }

    /// Asks the kubelet, if anything may have changed. `is_new` if this one has not been asked before.
    /// Unless `is_patient`, a plugin that has stopped gets no grace.
    pub async fn look(
        &mut self,
        kubelet: &Kubelet,
        cards: &[Card],
        is_new: bool,
        is_patient: bool,
    ) -> Result<()> {
        if !is_new && self.seen.is_empty() && !has_other_plugins(Path::new(PLUGIN_FOLDER)) {
            return Ok(());
        }
        let mut found = among(cards, &kubelet.advertised_by_others().await?);
        if is_new || self.seen.keys().any(|card| !found.contains_key(card)) {
            found.extend(among(cards, &kubelet.held_from_others().await?));
        }
        self.seen
            .retain(|_, (_, then)| is_patient && then.elapsed() < GRACE);
        self.seen.extend(
            found
                .into_iter()
                .map(|(card, resource)| (card, (resource, Instant::now()))),
        );
        self.save(cards);
        Ok(())
    }

    fn save(&mut self, cards: &[Card]) {
        let lines = cards
            .iter()
            .filter_map(|card| Some(format!("{} {}\n", card.uuid, self.seen.get(&card.index)?.0)));
        let text = format!("{FIRST_LINE}\n{}", lines.collect::<String>());
        // Without the file, only the grace after a restart is lost.
        if !self.is_of_later_version
            && self.saved.as_ref() != Some(&text)
            && pool_files::replace(&self.path, text.as_bytes(), 0o600).is_ok()
        {
            self.saved = Some(text);
        }
    }
}

fn among(cards: &[Card], devices: &[ContainerDevices]) -> Contested {
    let resource = |card| {
        devices.iter().find(|it| {
            it.device_ids
                .iter()
                .any(|id| may_be(&it.resource_name, id, card))
        })
    };
    cards
        .iter()
        .filter_map(|card| Some((card.index, resource(card)?.resource_name.clone())))
        .collect()
}

/// NVIDIA's plugin and its forks name a card by its UUID, with a suffix for each replica. GKE's names it
/// by its device file. Any other name under NVIDIA's resource could be any card.
pub fn may_be(resource: &str, id: &str, card: &Card) -> bool {
    if id.starts_with("GPU-") || id.starts_with("MIG-") {
        return id.starts_with(&card.uuid.to_string());
    }
    let minor = id
        .strip_prefix("nvidia")
        .and_then(|rest| rest.split('/').next()?.parse::<u32>().ok());
    minor.map_or(resource.starts_with(WHOLE_CARDS), |minor| {
        minor == card.minor
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{allotment::tests::cards, host::tests::node_with};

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
            let devices = [ContainerDevices {
                resource_name: resource.into(),
                device_ids: vec![id],
            }];
            assert_eq!(
                among(&cards(), &devices).into_keys().collect::<Vec<_>>(),
                expected
            );
        }
    }

    #[test]
    fn only_a_record_of_a_later_version_is_kept() {
        for (before, after) in [
            ("tranche-contested 2", "tranche-contested 2"),
            ("", FIRST_LINE),
        ] {
            let (root, host) = node_with(&[("/contested", before)]);
            Neighbours::recall(root.path(), &cards(), false).save(&cards());
            assert_eq!(host.read("/contested").unwrap().trim(), after);
        }
    }

    #[test]
    fn a_plugin_is_waited_for_on_a_new_node_and_where_it_was_before() {
        let waited = |files: &[(&str, &str)], is_expected| {
            let (root, _) = node_with(files);
            Neighbours::recall(root.path(), &cards(), is_expected)
                .contested()
                .into_keys()
                .collect::<Vec<_>>()
        };
        let version_1 =
            "tranche-contested 1\nGPU-00000000-0000-0000-0000-000000000002 nvidia.com/gpu\n";
        assert_eq!(waited(&[("/contested", version_1)], true), [2]);
        assert_eq!(waited(&[], true), [0, 1, 2]);
        assert_eq!(waited(&[], false), [0; 0]);
    }
}
