//! The cards that the node has had since it booted, and their fatal errors. The driver tells of an
//! error only once, and says nothing of a card that has gone.

use std::{collections::BTreeMap, fs, path::Path};

use serde::{Deserialize, Serialize};

use crate::{
    host::pool_files,
    state_dir::layout::{HEALTH_CHECKPOINT, version_of},
};

const VERSION: u32 = 1;

/// By UUID.
pub type KnownCards = BTreeMap<String, KnownCard>;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct KnownCard {
    pub index: u32,
    pub xid: Option<u64>,
}

#[derive(Deserialize, Serialize)]
struct Checkpoint {
    version: u32,
    boot: String,
    cards: KnownCards,
}

fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .unwrap_or_default()
        .trim()
        .into()
}

fn read(state: &Path) -> Option<Checkpoint> {
    let file: Checkpoint =
        serde_json::from_slice(&fs::read(state.join(HEALTH_CHECKPOINT)).ok()?).ok()?;
    (file.version == VERSION).then_some(file)
}

pub fn load(state: &Path) -> KnownCards {
    read(state)
        .filter(|file| file.boot == boot_id())
        .map(|file| file.cards)
        .unwrap_or_default()
}

/// A later release's checkpoint is left for that release.
pub fn save(state: &Path, cards: KnownCards) -> anyhow::Result<()> {
    let path = state.join(HEALTH_CHECKPOINT);
    let existing = fs::read(&path).unwrap_or_default();
    if version_of(&existing) > Some(VERSION.into()) {
        return Ok(());
    }
    let contents = serde_json::to_vec(&Checkpoint {
        version: VERSION,
        boot: boot_id(),
        cards,
    })?;
    Ok(pool_files::replace(&path, &contents, 0o600)?)
}

/// Forgets every card and its errors, because it may be reset or replaced.
pub fn forget(state: &Path) {
    // The folder may be one that the agent has refused.
    if read(state).is_some() {
        let _ = fs::remove_file(state.join(HEALTH_CHECKPOINT));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::root::tests::node_with;

    #[test]
    fn version_1_is_read_until_a_reboot_id() {
        let loaded = |boot: &str| {
            let file = format!(
                r#"{{"version":1,"boot":"{boot}","cards":{{"GPU-1":{{"index":2,"xid":79}}}}}}"#
            );
            load(node_with(&[("/cards.json", &file)]).0.path())
        };
        assert_eq!(
            loaded(&boot_id())["GPU-1"],
            KnownCard {
                index: 2,
                xid: Some(79)
            }
        );
        assert!(loaded("another").is_empty());
    }

    #[test]
    fn only_our_own_version_is_overwritten_or_removed() {
        let later = r#"{"version":2,"boot":"","cards":{}}"#;
        let (root, host) = node_with(&[("/cards.json", later), ("/game/cards.json", "[]")]);
        save(root.path(), KnownCards::new()).unwrap();
        forget(root.path());
        forget(&root.path().join("game"));
        assert_eq!(host.read("/cards.json").unwrap(), later);
        assert!(host.has("/game/cards.json"));

        let (root, host) = node_with(&[]);
        save(root.path(), KnownCards::new()).unwrap();
        assert!(host.has("/cards.json"));
        forget(root.path());
        assert!(!host.has("/cards.json"));
    }
}
