//! The files that the binary carries inside it: the guard, the allocator and the Python package.
//!
//! `build.rs` builds and lists them.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use tranche_node_agent::host::{Libraries, pool_files};

pub const LIBRARIES: Libraries = Libraries(include!(concat!(env!("OUT_DIR"), "/libraries.rs")));

/// The build of the guard for `tranche run`, which keeps itself in `LD_PRELOAD` across `exec`.
pub const GUARD_FOR_RUN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guard_for_run.so"));

/// `tranche unpack`. The folder must be new, because a library that is in use must not be
/// overwritten.
pub fn unpack(folder: &Path) -> Result<()> {
    fs::create_dir(folder)
        .and_then(|()| LIBRARIES.unpack(folder, pool_files::write_scratch))
        .with_context(|| format!("cannot unpack into the new folder {folder:?}"))
}
