//! What a share's processes are given to load: the guard, the allocator and the Python package.

use std::{ffi::OsString, io, path::Path};

use sha2::{Digest, Sha256};
use tranche_api::request::Allocator;
use tranche_ledger::{GUARD_FILE, PYTHON_FOLDERS};

use super::pool_files;

/// Each file's path within a folder of libraries, and its contents.
#[derive(Clone, Copy)]
pub struct Libraries(pub &'static [(&'static str, &'static [u8])]);

impl Libraries {
    /// The guard alone.
    pub fn guard(self) -> &'static [u8] {
        self.0
            .iter()
            .find(|(name, _)| *name == GUARD_FILE)
            .map_or(&[], |(_, contents)| contents)
    }

    /// A name for this build of them.
    pub fn digest(self) -> String {
        let mut hash = Sha256::new();
        for (name, contents) in self.0 {
            hash.update(name);
            hash.update(Sha256::digest(contents));
        }
        format!("{:.16x}", hash.finalize())
    }

    /// Has `write` put each in its place under a folder, where any user can read it.
    pub fn unpack(
        self,
        folder: &Path,
        write: impl Fn(&Path, &[u8], u32) -> io::Result<()>,
    ) -> io::Result<()> {
        for (name, contents) in self.0 {
            for parent in Path::new(name).ancestors().skip(1) {
                if parent != Path::new("") {
                    pool_files::make_folder(&folder.join(parent))?;
                }
            }
            let mode = if name.ends_with(".so") { 0o555 } else { 0o444 };
            write(&folder.join(name), contents, mode)?;
        }
        Ok(())
    }
}

/// The variables that have Python run `python/sitecustomize.py` from these libraries, and tell that
/// which allocator to start.
pub fn python_variables(libraries: &Path, allocator: Allocator) -> [(&'static str, OsString); 2] {
    let allocator = match allocator {
        Allocator::Native => "native",
        Allocator::Shared => "shared",
    };
    [
        (PYTHON_FOLDERS, libraries.join("python").into()),
        ("TRANCHE_ALLOCATOR", allocator.into()),
    ]
}
