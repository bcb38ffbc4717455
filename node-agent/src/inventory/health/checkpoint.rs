//! The cards that the node has had since it booted, and their fatal errors. The driver tells of an
//! error only once, and says nothing of a card that has gone.

use std::{collections::BTreeMap, fs, path::Path};

use serde::{Deserialize, Serialize};

use crate::{pool_files, store::version_of};

const FILE: &str = "cards.json";
const VERSION: u32 = 1;

/// By UUID.
pub type Cards = BTreeMap<String, Remembered>;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Remembered {
    pub index: u32,
    pub xid: Option<u64>,
}

#[derive(Deserialize, Serialize)]
struct File {
    version: u32,
    boot: String,
    cards: Cards,
}

fn boot() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .unwrap_or_default()
        .trim()
        .into()
}

fn read(state: &Path) -> Option<File> {
    let file: File = serde_json::from_slice(&fs::read(state.join(FILE)).ok()?).ok()?;
    (file.version == VERSION).then_some(file)
}

pub fn recall(state: &Path) -> Cards {
    read(state)
        .filter(|file| file.boot == boot())
        .map(|file| file.cards)
        .unwrap_or_default()
}

/// Whether a path is this record, of any version.
pub fn is_record(path: &Path) -> bool {
    let contents = || fs::read(path).unwrap_or_default();
    path.ends_with(FILE) && version_of(&contents()).is_some()
}

/// A later release's record is left for that release.
pub fn keep(state: &Path, cards: Cards) -> anyhow::Result<()> {
    if version_of(&fs::read(state.join(FILE)).unwrap_or_default()) > Some(VERSION.into()) {
        return Ok(());
    }
    let contents = serde_json::to_vec(&File {
        version: VERSION,
        boot: boot(),
        cards,
    })?;
    Ok(pool_files::replace(&state.join(FILE), &contents, 0o600)?)
}

/// Gives every card a fresh start, as befits one that may have been reset or replaced.
pub fn forget(state: &Path) {
    // The folder may be one that the agent has refused.
    if read(state).is_some() {
        let _ = fs::remove_file(state.join(FILE));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::tests::node_with;

    #[test]
    fn version_1_is_read_until_a_reboot() {
        let recalled = |boot: &str| {
            let file = format!(
                r#"{{"version":1,"boot":"{boot}","cards":{{"GPU-1":{{"index":2,"xid":79}}}}}}"#
            );
            recall(node_with(&[("/cards.json", &file)]).0.path())
        };
        assert_eq!(
            recalled(&boot())["GPU-1"],
            Remembered {
                index: 2,
                xid: Some(79)
            }
        );
        assert!(recalled("another").is_empty());
    }

    #[test]
    fn only_our_own_version_is_overwritten_or_removed() {
        let later = r#"{"version":2,"boot":"","cards":{}}"#;
        let (root, host) = node_with(&[("/cards.json", later), ("/game/cards.json", "[]")]);
        keep(root.path(), Cards::new()).unwrap();
        forget(root.path());
        forget(&root.path().join("game"));
        assert_eq!(host.read("/cards.json").unwrap(), later);
        assert!(host.has("/game/cards.json"));

        let (root, host) = node_with(&[]);
        keep(root.path(), Cards::new()).unwrap();
        assert!(host.has("/cards.json"));
        forget(root.path());
        assert!(!host.has("/cards.json"));
    }
}
