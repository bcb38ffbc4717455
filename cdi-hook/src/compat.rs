//! CUDA's forward compatibility: an image may carry a newer `libcuda.so.1` than the node has, which
//! lets its CUDA run on the node's older kernel driver.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use elf::{ElfStream, endian::LittleEndian, note::Note};
use serde_json::Value;

use crate::{image_files, loader_cache::LoaderCache};

const DRIVER: &str = "libcuda.so.1";
/// Where NVIDIA's images have it.
const USUAL_FOLDER: &str = "/usr/local/cuda/compat";
/// A note in that library, whose JSON lists the branches of the kernel driver that it works with.
const NOTE_SECTION: &str = ".note.cuda.fwd_compatibility";
/// Several times the size of any real one.
const MAX_DRIVER_SIZE: u64 = 512 << 20;
const MAX_FILES: usize = 256;

/// The image's folder that should take the place of the node's driver, if it has one.
pub fn find_folder(cache: &LoaderCache, node_version: &str) -> Option<PathBuf> {
    let node_branch = branch(node_version)?;
    let cached = cache.find(DRIVER).and_then(|path| Path::new(path).parent());
    let cached = cached.filter(|folder| folder.iter().any(|part| part == "compat"));
    let mut folders = cached.into_iter().chain([Path::new(USUAL_FOLDER)]);
    let found = folders.find(|folder| can_replace(folder, node_branch) == Some(true));
    found.map(PathBuf::from)
}

/// The paths of the libraries in such a folder.
pub fn libraries(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let is_library = |entry: &fs::DirEntry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        name.starts_with("lib") && name.contains(".so") && entry.path().is_file()
    };
    let paths = entries.take(MAX_FILES).filter(is_library);
    paths
        .filter_map(|entry| entry.path().into_os_string().into_string().ok())
        .collect()
}

/// Its driver must be of a later branch. One that has no note is taken to suit every earlier branch.
fn can_replace(folder: &Path, node_branch: u64) -> Option<bool> {
    let file = fs::canonicalize(folder.join(DRIVER)).ok()?;
    let version = file.file_name()?.to_str()?.strip_prefix("libcuda.so.")?;
    if branch(version)? <= node_branch || file.metadata().ok()?.len() > MAX_DRIVER_SIZE {
        return Some(false);
    }
    let supported = supported_branches(image_files::open(&file)?);
    Some(supported.is_none_or(|branches| branches.contains(&node_branch)))
}

fn supported_branches(library: File) -> Option<Vec<u64>> {
    let mut library = ElfStream::<LittleEndian, _>::open_stream(library).ok()?;
    let section = *library.section_header_by_name(NOTE_SECTION).ok()??;
    let Note::Unknown(note) = library.section_data_as_notes(&section).ok()?.next()? else {
        return None;
    };
    let text = note.desc.split(|byte| *byte == 0).next()?;
    let json: Value = serde_json::from_slice(text).ok()?;
    let branches = json["driver"].as_array()?;
    Some(branches.iter().filter_map(Value::as_u64).collect())
}

/// Such as 580, for `580.65.06`.
fn branch(version: &str) -> Option<u64> {
    version.split('.').next()?.parse().ok()
}
