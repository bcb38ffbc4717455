//! When room is reserved for a request that later, smaller ones keep overtaking.

use std::time::Duration;

/// How long a request waits before later ones must leave room for it.
const STARVATION_TIMEOUT: Duration = Duration::from_secs(10);

/// How far into a request's wait a booking must have been made to count as having overtaken it.
/// Earlier bookings count as long-running. It is None while the wait is too short for starvation.
pub fn overtaken_after(waited: Duration) -> Option<Duration> {
    (waited >= STARVATION_TIMEOUT).then(|| waited / 4)
}
