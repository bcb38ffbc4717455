//! Giving back what the whole process holds idle.

use std::{
    thread,
    time::{Duration, Instant},
};

use parking_lot::MutexGuard;

use super::{Device, started};
use crate::{backends::Backend, error::Result, frameworks, pool::Patience};

/// Gives back all that this process holds idle, on every device.
pub fn shrink_all() -> Result<()> {
    frameworks::flush_caches();
    started().try_for_each(Device::shrink)
}

/// The same for another process's sake, so it neither waits long nor keeps a pool locked meanwhile.
/// Says whether more would come with time.
pub fn lend(time: Duration) -> bool {
    const PAUSE: Duration = Duration::from_millis(2);
    let deadline = Instant::now() + time;
    frameworks::flush_caches();
    let has_more = |device: &Device| {
        let shrink =
            |mut it: MutexGuard<Backend>| it.control().shrink(Patience::AtMost(Duration::ZERO));
        device.backend.try_lock_for(PAUSE).map_or(Ok(true), shrink) == Ok(true)
    };
    loop {
        // Counted, so that every device has its turn.
        let more = started().filter(|device| has_more(device)).count() > 0;
        if !more || Instant::now() >= deadline {
            return more;
        }
        thread::sleep(PAUSE);
    }
}
