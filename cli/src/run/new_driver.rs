//! Trusts a driver that is newer than the guard knows only once it has passed the self-test.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use tranche_ledger::{GUARD_FILE, POD_ROOT};
use tranche_node_agent::host::driver::{Card, Driver};

use crate::{libraries::LIBRARIES, self_test};

/// Runs the self-test on one of `cards`, unless this build has passed it with this driver before.
pub fn check(driver: &Driver, cards: &[Card]) -> Result<()> {
    // The node's agent, or an outer `tranche run`, has already done this.
    let is_under_limit = Path::new(POD_ROOT).exists()
        || env::var("LD_PRELOAD").is_ok_and(|preload| preload.contains(GUARD_FILE));
    if !driver.is_newer_than_known() || is_under_limit {
        return Ok(());
    }
    let version = &driver.version;
    let name = format!("{version}-{}", LIBRARIES.digest());
    let folder = passed_tests();
    if folder
        .as_ref()
        .is_some_and(|folder| folder.join(&name).exists())
    {
        return Ok(());
    }
    self_test::test_limit(driver, cards).with_context(|| {
        format!("driver {version} is newer than Tranche knows, and has not passed its self-test")
    })?;
    if let Some(folder) = folder {
        // Without the mark, the next command only runs the test again.
        let _ = fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join(name), ""));
    }
    Ok(())
}

/// The folder in the user's cache that has a file for each.
fn passed_tests() -> Option<PathBuf> {
    let absolute = |name| {
        env::var_os(name)
            .map(PathBuf::from)
            .filter(|path| path.is_absolute())
    };
    let cache = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")))?;
    Some(cache.join("tranche/tested"))
}
