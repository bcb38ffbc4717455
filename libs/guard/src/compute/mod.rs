//! Holds this process's contexts to their pool's part of each card's time.
//!
//! It hooks no launches. One thread reads the pool's compute file, and works the driver's own scheduler:
//! it sets each context's time slice, and pauses its channels outside its window. Only a process can pause
//! its own channels, and they end with it, so no other's death can leave them paused.

mod driver;

mod context;

mod thread;

use tranche_sys::Fd;

use crate::state::{Key, with_state};

/// Call this when the driver has made a context's group of compute channels under a device.
pub fn add_group(key: Key, device: u32, fd: Fd) {
    let may_be_scheduled = with_state(|state| {
        let tracker = &mut state.tracker;
        state.compute_groups.add(tracker, key, device, fd);
        tracker.pools.may_get_compute_file()
    });
    if may_be_scheduled {
        thread::start();
    }
}
