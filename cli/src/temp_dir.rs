//! Choosing a temporary folder from which a library can be preloaded.

use std::{env, path::Path};

use anyhow::{Result, bail, ensure};
use tranche_node_agent::host::pool_files;

/// The guard keeps its own path in a buffer of fixed size.
const MAX_PATH_BYTES: usize = 512;

/// Calls `create` with each of the usual temporary folders that will do, until it succeeds.
pub fn create_in_temp_dir<T>(create: impl Fn(&Path) -> Result<T>) -> Result<T> {
    let attempt = |parent: &Path| {
        let parent = parent.canonicalize()?;
        let path = parent.as_os_str().as_encoded_bytes();
        // The loader splits LD_PRELOAD at these, or expands them, and has no way to quote them.
        ensure!(
            !path.iter().any(|byte| b": $".contains(byte)),
            "its path has a colon, a space or a dollar sign, which LD_PRELOAD does not allow"
        );
        ensure!(path.len() < MAX_PATH_BYTES, "its path is too long");
        ensure!(pool_files::can_execute(&parent), "it is mounted noexec");
        create(&parent)
    };
    let mut failures = Vec::new();
    for parent in [env::temp_dir(), "/dev/shm".into(), "/var/tmp".into()] {
        match attempt(&parent) {
            Ok(created) => return Ok(created),
            Err(error) => failures.push(format!("{parent:?}: {error:#}")),
        }
    }
    bail!(
        "no temporary folder can hold Tranche's libraries ({}); set TMPDIR to one that can",
        failures.join("; ")
    )
}
