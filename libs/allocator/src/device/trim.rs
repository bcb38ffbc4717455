//! Giving back what the whole process holds idle.

use std::{
    sync::OnceLock,
    thread,
    time::{Duration, Instant},
};

use tranche_heap::Timeout;

use super::{registry::started, state::Device};
use crate::error::Result;

/// How long to wait for a backend's lock, and between two rounds of trimming.
const RETRY_INTERVAL: Duration = Duration::from_millis(2);

static OUT_OF_MEMORY_CALLBACK: OnceLock<fn()> = OnceLock::new();

/// Registers the function by which a framework frees the blocks that it has cached. It is called
/// with no backend locked. Only PyTorch has such a cache, so there is room for one.
pub fn set_out_of_memory_callback(callback: fn()) {
    let _ = OUT_OF_MEMORY_CALLBACK.set(callback);
}

/// Has a framework free the blocks that it has cached, if one has registered.
pub fn flush_framework_cache() {
    if let Some(callback) = OUT_OF_MEMORY_CALLBACK.get() {
        callback();
    }
}

/// Gives back what every device's backend holds idle, and leaves a framework's cache alone.
pub fn trim_backends() -> Result<()> {
    started().try_for_each(Device::trim)
}

/// Gives back all that this process holds idle, on every device.
pub fn trim_all() -> Result<()> {
    flush_framework_cache();
    trim_backends()
}

/// Like [`trim_all`], but for another process's sake, so it neither waits long nor keeps a backend
/// locked meanwhile. Returns whether more would come with time.
pub fn trim_all_within(timeout: Duration) -> bool {
    let deadline = Instant::now() + timeout;
    flush_framework_cache();
    trim_backends_until(deadline)
}

/// The same for [`trim_backends`].
pub fn trim_backends_until(deadline: Instant) -> bool {
    loop {
        let mut has_more = false;
        for device in started() {
            has_more |= trim_without_waiting(device);
        }
        if !has_more || Instant::now() >= deadline {
            return has_more;
        }
        thread::sleep(RETRY_INTERVAL);
    }
}

/// Returns whether more would come with time.
fn trim_without_waiting(device: &Device) -> bool {
    match device.try_lock_for(RETRY_INTERVAL) {
        Some(mut backend) => backend.control().trim(Timeout::IMMEDIATE) == Ok(true),
        None => true,
    }
}
