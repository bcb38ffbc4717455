//! The limits that this process runs under, which the guard enforces.

use std::{
    ffi::{OsStr, c_int},
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use tranche_ledger::{
    GUARD_FILE, LIMIT_FILE, POD_LIBRARIES, POD_POOL,
    limit::{Limit, Uuid},
};

use crate::{cuda::get, error::Result};

/// The folders of the pools that this process is in. Each guard that it has loaded stands for one.
pub static POOL_FOLDERS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let mut folders = Vec::new();
    tranche_sys::loader::each_image(|image| {
        let path = Path::new(OsStr::from_bytes(image.name()));
        if path.ends_with(GUARD_FILE)
            && let Some(folder) = path.parent()
        {
            // Under `tranche run`, the guard lies in the pool's own folder.
            let is_in_pod = folder == Path::new(POD_LIBRARIES);
            folders.push(if is_in_pod {
                POD_POOL.into()
            } else {
                folder.into()
            });
        }
    });
    folders
});

/// A pool's limit as it is now.
pub fn read(pool_folder: &Path) -> Option<Limit> {
    Limit::parse(&fs::read(pool_folder.join(LIMIT_FILE)).ok()?)
}

/// The most that this process can have of a device: the lowest of its pools' limits, or else the
/// size of the card.
pub fn capacity(device: c_int) -> Result<u64> {
    // SAFETY: it takes only a place for its result.
    let uuid = unsafe { get!(cuDeviceGetUuid(device)) }?;
    // SAFETY: it takes only a place for its result.
    let card_size = unsafe { get!(cuDeviceTotalMem_v2(device)) }? as u64;
    let uuid = Uuid(u128::from_be_bytes(uuid.bytes.map(i8::cast_unsigned)));
    let limits = POOL_FOLDERS.iter().filter_map(|folder| {
        let (_, bytes) = read(folder)?.find(uuid)?;
        Some(bytes)
    });
    Ok(limits.min().unwrap_or(card_size))
}
