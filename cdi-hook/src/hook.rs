//! The hook's steps, in order.

use std::{
    env,
    fs::File,
    io::Read,
    os::unix::fs::{FileExt, chroot},
};

use anyhow::{Context, Result};

use crate::{
    arguments::Arguments,
    bundle::Bundle,
    compat, image_files,
    loader_cache::LoaderCache,
    preload::{self, IMAGE_LIST_SUFFIX},
};

const PRELOAD_FILE: &str = "/etc/ld.so.preload";
const CACHE_FILE: &str = "/etc/ld.so.cache";
const MAX_CACHE_KIB: u64 = 16 << 10;
/// Where Red Hat's and SUSE's programs expect the driver.
const SECOND_FOLDER: &str = "/usr/lib64";
/// Keeps the `compat` driver first if a program in the container runs `ldconfig`, as `apt` does.
const COMPAT_SETTINGS: &str = "/etc/ld.so.conf.d/00-tranche-compat.conf";
/// One of the driver's application profiles.
const GRAPHICS_PROFILE: &str = "/etc/nvidia/nvidia-application-profiles-rc.d/10-tranche.conf";

/// Edits the container that `state` describes. The process stays confined to it afterwards.
pub fn run(arguments: &Arguments, state: impl Read) -> Result<()> {
    let bundle = Bundle::read(state)?;
    let preload_list = open_preload_list(&bundle, arguments)?;
    let root = bundle.root()?;
    chroot(&root)
        .and_then(|()| env::set_current_dir("/"))
        .with_context(|| format!("cannot enter {}", root.display()))?;

    if let Some(list) = preload_list {
        merge_preload_lists(&list)?;
    }
    update_loader_cache(arguments)?;
    for library in &arguments.libraries {
        image_files::link_in(SECOND_FOLDER, library)?;
    }
    write_graphics_profile(&bundle.card_minors())
}

/// The list that the container will load, if the agent made it for this container alone.
fn open_preload_list(bundle: &Bundle, arguments: &Arguments) -> Result<Option<File>> {
    let list = bundle.source_of(PRELOAD_FILE).filter(|list| {
        list.starts_with(&arguments.pods_folder)
            && list.to_string_lossy().ends_with(IMAGE_LIST_SUFFIX)
    });
    let opened = list.map(|list| File::options().write(true).open(list));
    opened
        .transpose()
        .context("cannot open the container's list of libraries to preload")
}

/// The list is already mounted, so it is changed in place. It is never empty meanwhile.
fn merge_preload_lists(list: &File) -> Result<()> {
    let merged = preload::with_guard(&image_files::read(PRELOAD_FILE, preload::MAX_KIB)?);
    list.write_all_at(&merged, 0)
        .and_then(|()| list.set_len(merged.len() as u64))
        .context("cannot write the container's list of libraries to preload")
}

fn update_loader_cache(arguments: &Arguments) -> Result<()> {
    let file = image_files::read(CACHE_FILE, MAX_CACHE_KIB)?;
    let mut cache = LoaderCache::parse(&file).unwrap_or_default();
    let mut compat_libraries = Vec::new();
    if let Some(folder) = compat::find_folder(&cache, &arguments.driver_version) {
        compat_libraries = compat::libraries(&folder);
        let setting = format!("{}\n", folder.display());
        image_files::write(COMPAT_SETTINGS, setting.as_bytes())?;
    }
    for library in arguments.libraries.iter().chain(&compat_libraries) {
        cache.set(library);
    }
    image_files::write(CACHE_FILE, &cache.to_bytes())
}

/// Without this, EGL and Vulkan list all of the node's cards, and fail on those they cannot open.
fn write_graphics_profile(minors: &[u32]) -> Result<()> {
    let bits = minors.iter().filter_map(|minor| 1_u64.checked_shl(*minor));
    let mask = bits.fold(0, |mask, bit| mask | bit);
    let profile = serde_json::json!({
        "profiles": [{"name": "tranche", "settings": ["EGLVisibleDGPUDevices", mask]}],
        "rules": [{"pattern": [], "profile": "tranche"}],
    });
    image_files::write(GRAPHICS_PROFILE, profile.to_string().as_bytes())
}
