//! Makes the loader choose the right driver, in a container that has the node's as plain mounts.
//!
//! NVIDIA's toolkit rebuilds the image's loader cache as a container starts. Mounts cannot, so a
//! `libcuda.so.1` in that cache would win over the node's. `LD_LIBRARY_PATH` wins over both, but the
//! loader reads it only once. A process that would get the wrong driver therefore extends the
//! variable and starts again, before `main`. Its children inherit the variable.

use tranche_ledger::{NVIDIA_FOLDER, POD_DRIVER};
use tranche_sys::{self as sys, Access, Fd, FileId};

use super::{
    loader_cache,
    reexec::{file_id, reexec},
};
use crate::{buffer::Buffer, environment, text::Text};

const DRIVER: &str = "libcuda.so.1";
const SEARCH_PATH: &str = "LD_LIBRARY_PATH";
const TRITON_PATH: &str = "TRITON_LIBCUDA_PATH";
/// Debian's loader looks here before it looks where the node's driver is mounted.
const FIRST_DEFAULT_FOLDER: &[u8] = b"/usr/lib/x86_64-linux-gnu";

type Path = Text<4096>;

/// Does not return if the process has to start again. Only for before `main`.
pub fn prefer_node_driver() {
    if let Some(node_driver) = driver_in(POD_DRIVER.as_bytes())
        && extend_search_path(node_driver).is_some()
    {
        reexec();
    }
}

/// Triton looks in the loader's cache unless it has this variable, which `ssh` and `env -i` drop.
pub fn point_triton_at_node_driver() {
    if environment::get(TRITON_PATH).is_none() && driver_in(POD_DRIVER.as_bytes()).is_some() {
        environment::set(TRITON_PATH, &[POD_DRIVER.as_bytes()]);
    }
}

/// Gives nothing if the loader makes the right choice as it is.
fn extend_search_path(node_driver: FileId) -> Option<()> {
    let cached = cached_folder();
    let image_folder = cached.as_ref().map_or(FIRST_DEFAULT_FOLDER, Path::as_bytes);
    // The variable cannot carry these characters.
    let has_special_character = image_folder
        .iter()
        .any(|byte| matches!(byte, b':' | b';' | b'$'));
    if driver_in(image_folder)? == node_driver || has_special_character {
        return None;
    }
    let current = environment::get(SEARCH_PATH).unwrap_or_default();
    let first_with_driver = current
        .split(|byte| matches!(byte, b':' | b';'))
        .find(|folder| !folder.is_empty() && driver_in(folder).is_some());
    let (before, after) = match (first_with_driver, is_newer_compat(image_folder)) {
        (None, false) => (current, POD_DRIVER.as_bytes()),
        (Some(folder), true) if folder == NVIDIA_FOLDER.as_bytes() => (image_folder, current),
        _ => return None,
    };
    // An empty folder in the list would stand for the current one.
    let separator: &[u8] = if before.is_empty() { b"" } else { b":" };
    environment::set(SEARCH_PATH, &[before, separator, after])
}

/// The folder from which the image's cache would have the driver loaded.
fn cached_folder() -> Option<Path> {
    let cache_file = Fd::open(c"/etc/ld.so.cache", Access::ReadOnly).ok()?;
    let folder = read_cached_folder(cache_file);
    cache_file.close();
    folder
}

fn read_cached_folder(cache_file: Fd) -> Option<Path> {
    let size = cache_file.stat().ok()?.size;
    let mut buffer = Buffer::new(size.try_into().ok()?)?;
    let cache = cache_file.read_at(0, buffer.bytes()).ok()?;
    let path = loader_cache::find(cache, DRIVER.as_bytes())?;
    let folder = path.strip_suffix(DRIVER.as_bytes())?.strip_suffix(b"/")?;
    Some(Path::concat(&[folder]))
}

/// Whether a folder has NVIDIA's libraries for running a newer CUDA on an older driver, and this
/// node's driver is such a one. The toolkit prefers them then too.
fn is_newer_compat(folder: &[u8]) -> bool {
    let is_compat = folder
        .split(|byte| *byte == b'/')
        .any(|part| part == b"compat");
    is_compat
        && matches!(
            (branch_in(folder), branch_in(POD_DRIVER.as_bytes())),
            (Some(image_branch), Some(node_branch)) if image_branch > node_branch
        )
}

/// Such as 580, where the driver's name is a link to `libcuda.so.580.65.06`.
fn branch_in(folder: &[u8]) -> Option<u32> {
    let mut buffer = [0; 256];
    let target = sys::read_link(driver_path(folder).as_c_str()?, &mut buffer)?;
    let file_name = target.rsplit(|byte| *byte == b'/').next()?;
    let release = file_name.strip_prefix(b"libcuda.so.")?;
    release
        .iter()
        .map_while(|byte| char::from(*byte).to_digit(10))
        .try_fold(0u32, |number, digit| {
            number.checked_mul(10)?.checked_add(digit)
        })
}

fn driver_in(folder: &[u8]) -> Option<FileId> {
    file_id(driver_path(folder).as_c_str()?)
}

fn driver_path(folder: &[u8]) -> Path {
    Path::concat(&[folder, b"/", DRIVER.as_bytes()])
}
