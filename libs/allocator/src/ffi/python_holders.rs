//! What the Python package calls to show, and to limit, the memory of each framework. These functions
//! are no part of the C ABI.

use std::{
    ffi::{CStr, c_char, c_int},
    fs::File,
    os::fd::FromRawFd,
    slice,
};

use tranche_heap::MAX_HOLDERS;

use super::{
    devices,
    result::{status, status_with_output},
};
use crate::{
    config,
    device::{self, Device, LiveBlock},
    error::Status,
    holder::Holder,
    watchers,
};

/// Gives each holder's live bytes on a device, by the holder's number.
#[unsafe(no_mangle)]
extern "C" fn tranche_python_live_by_holder(
    out: Option<&mut [u64; MAX_HOLDERS]>,
    device: c_int,
) -> c_int {
    status_with_output(out, || {
        let mut totals = [0; _];
        for (holder, live) in devices::started(device)?.flat_map(Device::live_by_holder) {
            totals[holder as usize] += live;
        }
        Ok(totals)
    })
}

/// The same in constant time, for one holder that uses no stream's cache.
#[unsafe(no_mangle)]
extern "C" fn tranche_python_holder_live(
    out: Option<&mut u64>,
    device: c_int,
    holder: u8,
) -> c_int {
    let holder = Holder::from_number(holder) as usize;
    status_with_output(out, || Ok(device::usage(device)?.live_by_holder[holder]))
}

/// Gives `u64::MAX` if the holder has no limit of its own.
#[unsafe(no_mangle)]
extern "C" fn tranche_python_holder_limit(
    out: Option<&mut u64>,
    device: c_int,
    holder: u8,
) -> c_int {
    let holder = Holder::from_number(holder) as usize;
    status_with_output(out, || Ok(device::usage(device)?.limit_by_holder[holder]))
}

/// The size is written as in a pod's annotation. Empty text lifts the limit.
#[unsafe(no_mangle)]
unsafe extern "C" fn tranche_python_set_holder_limit(
    device: c_int,
    holder: u8,
    text: *const c_char,
) -> c_int {
    // SAFETY: the package passes a C string.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    status(|| {
        let limit = (!text.is_empty()).then(|| config::parse_share("the limit", &text));
        let limit = limit.transpose()?;
        devices::configure(device, |config, _| {
            config.holder_limits[Holder::from_number(holder) as usize] = limit;
            Ok(())
        })
    })
}

/// Fills a list with a device's largest blocks, and gives their number.
#[unsafe(no_mangle)]
unsafe extern "C" fn tranche_python_largest_blocks(
    out: Option<&mut usize>,
    device: c_int,
    list: *mut LiveBlock,
    length: usize,
) -> c_int {
    // SAFETY: the package passes an array of that length.
    let list = unsafe { slice::from_raw_parts_mut(list, length) };
    status_with_output(out, || {
        let blocks = devices::started(device)?.flat_map(Device::live_blocks);
        let mut count = 0;
        for (place, block) in list.iter_mut().zip(blocks) {
            *place = block;
            count += 1;
        }
        Ok(count)
    })
}

/// Starts a watcher, and gives its number. Unless `log` is negative, it takes over that descriptor.
#[unsafe(no_mangle)]
unsafe extern "C" fn tranche_python_watch(out: Option<&mut usize>, log: c_int) -> c_int {
    // SAFETY: the package has just opened it, and does not use it again.
    let log_file = (log >= 0).then(|| unsafe { File::from_raw_fd(log) });
    status_with_output(out, || Ok(device::watch(log_file)))
}

#[unsafe(no_mangle)]
extern "C" fn tranche_python_watched_peak(
    out: Option<&mut u64>,
    watcher: usize,
    device: c_int,
) -> c_int {
    status_with_output(out, || {
        Ok(watchers::peak(watcher, device::index(device)?).unwrap_or(0))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tranche_python_unwatch(watcher: usize) -> c_int {
    status(|| {
        watchers::remove(watcher).map_err(|error| {
            Status::Unsupported.with_message(format_args!(
                "the allocation log is incomplete, because it could not be written: {error}"
            ))
        })
    })
}
