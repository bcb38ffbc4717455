//! The view of this machine's cards. Processes are grouped by the pool that they are in.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow};
use tranche_api::GrantUse;
use tranche_core::Bytes;
use tranche_ledger::{GUARD_FILE, LEDGER_FILE, POD_LIBRARIES, POD_POOL};
use tranche_node_agent::host::{
    driver::{Card, Driver},
    pool_files,
};

use super::view::{CardRow, Figures, PoolRow, View};
use crate::cluster::connection::{LocalMode, NO_CLUSTER};

const MAX_COMMAND_CHARS: usize = 32;

/// What the processes of one row have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum GroupKey {
    /// Every pod sees its pool at the same path, so the folder's inode tells them apart.
    Pool { inode: u64, folder: PathBuf },
    /// A process that has no limit, or that this user may not inspect.
    Process(u32),
}

struct Group {
    lowest_pid: u32,
    used: Bytes,
}

pub fn local_view(mode: LocalMode) -> Result<View> {
    let driver = Driver::probe(None).map_err(|error| match mode {
        LocalMode::Requested => anyhow!("{error}"),
        LocalMode::Fallback => {
            anyhow!("{NO_CLUSTER}. This machine's cards cannot be shown either: {error}")
        }
    })?;
    let mut view = View::default();
    if !driver.skipped.is_empty() {
        view.notes.push(driver.describe_skipped());
    }
    for card in &driver.cards {
        add_card(&mut view, &driver, card);
    }
    Ok(view)
}

fn add_card(view: &mut View, driver: &Driver, card: &Card) {
    let mut groups = BTreeMap::new();
    for (pid, used) in driver.processes(card).unwrap_or_default() {
        let key = pool_of(pid).unwrap_or(GroupKey::Process(pid));
        let group = groups.entry(key).or_insert(Group {
            lowest_pid: pid,
            used: Bytes::ZERO,
        });
        group.lowest_pid = group.lowest_pid.min(pid);
        group.used += used;
    }
    let mut pools = Vec::new();
    for (key, group) in groups {
        let used_bytes = Some(group.used.0);
        let pool = match key {
            GroupKey::Pool { folder, .. } => read_pool(&group, &folder, card),
            GroupKey::Process(_) => None,
        };
        let figures = match &pool {
            Some(pool) => Figures::with_totals(Some(pool.limit_bytes), used_bytes, [pool]),
            None => Figures {
                used_bytes,
                ..Figures::default()
            },
        };
        view.pools.push(PoolRow {
            name: describe_process(group.lowest_pid),
            card: card.uuid.to_string(),
            figures,
            ..PoolRow::default()
        });
        pools.extend(pool);
    }
    let booked: Bytes = pools.iter().map(|pool| Bytes(pool.limit_bytes)).sum();
    let used_bytes = driver.used(card).ok().map(|used| used.0);
    view.cards.push(CardRow {
        node: None,
        uuid: card.uuid.to_string(),
        model: card.model.clone(),
        booked_bytes: booked.0,
        figures: Figures::with_totals(Some(card.usable.0), used_bytes, &pools),
        problem: None,
    });
}

/// A process's innermost pool: that of the last `tranche run` in its `LD_PRELOAD`, or else its pod's.
fn pool_of(pid: u32) -> Option<GroupKey> {
    let environment = fs::read(format!("/proc/{pid}/environ")).ok()?;
    let preload = environment
        .split(|byte| *byte == 0)
        .find_map(|variable| variable.strip_prefix(b"LD_PRELOAD="));
    let preload = String::from_utf8_lossy(preload.unwrap_or_default());
    let guard = preload
        .rsplit([':', ' '])
        .map(Path::new)
        .find(|library| library.ends_with(GUARD_FILE) && !library.starts_with(POD_LIBRARIES));
    let folder = guard.and_then(Path::parent).unwrap_or(POD_POOL.as_ref());
    Some(GroupKey::Pool {
        inode: fs::metadata(in_root_of(pid, folder)).ok()?.ino(),
        folder: folder.into(),
    })
}

/// A path as another process sees it, which may be in a container.
fn in_root_of(pid: u32, path: &Path) -> PathBuf {
    Path::new(&format!("/proc/{pid}/root")).join(path.strip_prefix("/").unwrap_or(path))
}

fn read_pool(group: &Group, folder: &Path, card: &Card) -> Option<GrantUse> {
    let folder = in_root_of(group.lowest_pid, folder);
    let (index, limit_bytes) = pool_files::read_limit(&folder)?.find(card.uuid)?;
    let usage = *pool_files::read_ledger(&folder.join(LEDGER_FILE))?.get(index)?;
    Some(GrantUse {
        limit_bytes,
        peak_bytes: usage.peak.max(group.used.0),
        refusals: usage.refusals,
        ..GrantUse::default()
    })
}

/// The PID and the start of the command line, without the folders of its paths.
fn describe_process(pid: u32) -> String {
    let command_line = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let command_line = String::from_utf8_lossy(&command_line);
    let words: Vec<_> = command_line
        .split('\0')
        .map(|word| word.rsplit('/').next().unwrap_or(word))
        .collect();
    let command: String = words.join(" ").chars().take(MAX_COMMAND_CHARS).collect();
    format!("{pid} {command}").trim_end().into()
}
