//! What a share's processes are given to load: the guard, the allocator and the Python package.

use std::{ffi::OsString, io, path::Path};

use sha2::{Digest, Sha256};
use tranche_api::request::Allocator;
use tranche_ledger::{GUARD_FILE, PYTHON_FOLDERS};

use crate::pool_files;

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
        let add = |hash: Sha256, (name, contents): &(&str, &[u8])| {
            hash.chain_update(name)
                .chain_update(Sha256::digest(contents))
        };
        format!("{:.16x}", self.0.iter().fold(Sha256::new(), add).finalize())
    }

    /// Has `write` put each in its place under a folder, where any user can read it.
    pub fn unpack(
        self,
        folder: &Path,
        write: impl Fn(&Path, &[u8], u32) -> io::Result<()>,
    ) -> io::Result<()> {
        self.0.iter().try_for_each(|(name, contents)| {
            let within = Path::new(name)
                .ancestors()
                .skip(1)
                .filter(|it| *it != Path::new(""));
            within
                .map(|it| folder.join(it))
                .try_for_each(|it| pool_files::make_folder(&it))?;
            write(
                &folder.join(name),
                contents,
                if name.ends_with(".so") { 0o555 } else { 0o444 },
            )
        })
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
