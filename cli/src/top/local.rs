//! One machine's cards, and the processes on them, gathered by the `tranche run` that they are under.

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
use tranche_node_agent::{
    driver::{Card, Driver},
    pool_files,
};

use super::view::{CardRow, Figures, PoolRow, View};
use crate::cluster::NO_CLUSTER;

/// `is_asked_for` unless this is shown only for want of a cluster.
pub fn look(is_asked_for: bool) -> Result<View> {
    let driver = Driver::probe(None).map_err(|error| match is_asked_for {
        true => anyhow!("{error}"),
        false => anyhow!("{NO_CLUSTER}. On this machine, {error}"),
    })?;
    let mut view = View {
        is_local: true,
        ..View::default()
    };
    view.notes
        .extend(Some(driver.excuses()).filter(|text| !text.is_empty()));
    for card in &driver.cards {
        // By the pool's folder, or else by the process.
        let mut groups = BTreeMap::<_, (u32, Bytes)>::new();
        for (pid, held) in driver.processes(card).unwrap_or_default() {
            let (first, sum) = groups
                .entry(pool_of(pid).ok_or(pid))
                .or_insert((pid, Bytes::ZERO));
            (*first, *sum) = (pid.min(*first), *sum + held);
        }
        let mut grants = Vec::new();
        for (pool, (pid, held)) in groups {
            let (used_bytes, grant) = (
                Some(held.0),
                pool.ok().and_then(|pool| read_pool(pid, &pool, card, held)),
            );
            let limited =
                |it: &GrantUse| Figures::over(Some(it.limit_bytes), used_bytes, [it].into_iter());
            let figures = grant.as_ref().map_or(
                Figures {
                    used_bytes,
                    ..Figures::default()
                },
                limited,
            );
            view.pools.push(PoolRow {
                name: describe(pid),
                card: card.uuid.to_string(),
                figures,
                ..PoolRow::default()
            });
            grants.extend(grant);
        }
        view.cards.push(CardRow {
            node: None,
            uuid: card.uuid.to_string(),
            model: card.model.clone(),
            booked_bytes: grants
                .iter()
                .map(|grant| Bytes(grant.limit_bytes))
                .sum::<Bytes>()
                .0,
            figures: Figures::over(
                Some(card.usable.0),
                driver.used(card).ok().map(|it| it.0),
                grants.iter(),
            ),
            problem: None,
        });
    }
    Ok(view)
}

/// The innermost pool of a process whose affairs this user may see: the inode of its folder, which tells
/// pods apart, and that folder as the process sees it.
fn pool_of(pid: u32) -> Option<(u64, PathBuf)> {
    let environment = fs::read(format!("/proc/{pid}/environ")).ok()?;
    let preload = environment
        .split(|byte| *byte == 0)
        .find_map(|it| it.strip_prefix(b"LD_PRELOAD="));
    let preload = String::from_utf8_lossy(preload.unwrap_or_default());
    let guard = preload
        .rsplit([':', ' '])
        .map(Path::new)
        .find(|it| it.ends_with(GUARD_FILE) && !it.starts_with(POD_LIBRARIES));
    let folder = guard.and_then(Path::parent).unwrap_or(POD_POOL.as_ref());
    Some((
        fs::metadata(as_seen_by(pid, folder)).ok()?.ino(),
        folder.into(),
    ))
}

fn as_seen_by(pid: u32, path: &Path) -> PathBuf {
    Path::new(&format!("/proc/{pid}/root")).join(path.strip_prefix("/").unwrap_or(path))
}

fn read_pool(pid: u32, (_, folder): &(u64, PathBuf), card: &Card, held: Bytes) -> Option<GrantUse> {
    let folder = as_seen_by(pid, folder);
    let (column, limit_bytes) = pool_files::read_limit(&folder)?.find(card.uuid)?;
    let column = *pool_files::read_ledger(&folder.join(LEDGER_FILE))?.get(column)?;
    Some(GrantUse {
        limit_bytes,
        peak_bytes: column.peak.max(held.0),
        refusals: column.refusals,
        ..GrantUse::default()
    })
}

fn describe(pid: u32) -> String {
    let line = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let line = String::from_utf8_lossy(&line);
    let words = line
        .split('\0')
        .map(|word| word.rsplit('/').next().unwrap_or(word));
    let text: String = words
        .collect::<Vec<_>>()
        .join(" ")
        .chars()
        .take(32)
        .collect();
    format!("{pid} {text}").trim_end().into()
}
